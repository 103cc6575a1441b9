"""An operator's work on a fleet's data, which goes straight to Redis and the blob store."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from pathlib import Path

import redis

from lorafleet.errors import ConfigurationError, CorruptDataError, UnavailableError
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.local.data_folder import DataFolder
from lorafleet_deployments.config import Storage
from lorafleet_store import database
from lorafleet_store.archive import journal
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.backup import restore as restoring
from lorafleet_store.backup import snapshot
from lorafleet_store.backup import snapshot as backup_file
from lorafleet_store.backup.repository import BackupRepository
from lorafleet_store.backup.restore import (
    RestoreSources,
    absolute_location,
    find_sources,
    is_bucket,
)
from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.garbage_collection import GarbageCollector
from lorafleet_store.database import Database
from lorafleet_store.inventory import Inventory, take_inventory

Say = Callable[[str], None]

TIMEOUT_S = 120  # a large adapter's versions come in one reply


def back_up(config: FleetConfig, destination: str, say: Say, keep: int | None = None) -> None:
    """Takes a whole backup into a folder or a bucket, or writes Redis's records to a file."""
    path = Path(destination).expanduser()
    is_folder = path.is_dir() or destination.endswith("/")
    is_file = path.is_file() or (path.suffix in (".jsonl", ".json") and not is_folder)
    is_whole = is_bucket(destination) or not is_file
    if keep and not is_whole:
        raise ConfigurationError(f"--keep is for a folder or a bucket, and {path} names a file.")

    async def to_a_file(store: Database, storage: Storage) -> None:
        backup_file.write_snapshot(await snapshot.take_snapshot(store, storage.blob_store), path)
        say(
            f"Wrote {path}. Adapters' files and the archive are not in it: copy "
            f"{storage.blob_store} next, or name a folder or a bucket for a whole backup."
        )

    async def whole(store: Database, storage: Storage) -> None:
        await database.fleet_id(store)
        if not is_bucket(destination):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        repository = BackupRepository(absolute_location(destination), _options(config, destination))
        backup, copied, lost = await repository.back_up(
            store, storage.open_blobs(), storage.blob_store
        )
        say(
            f"Backed up the fleet as of {_utc(backup.header.created)} to {repository.location}. "
            f"New files: {copied.num_files:,}, of {copied.num_bytes:,} bytes."
        )
        if lost:
            say("\n".join(f"  {each}" for each in lost))
            raise CorruptDataError(
                "The backup lacks the files above, which the blob store has lost or damaged. "
                "`lorafleet blobs` names the versions that lack a file."
            )
        if keep:
            say(f"Older backups deleted: {await repository.prune(keep):,}.")

    _visit(_existing(config), whole if is_whole else to_a_file)


def restore(
    config: FleetConfig,
    source: str,
    say: Say,
    old_store: str | None = None,
    is_rehearsal: bool = False,
    undeletes: bool = False,
) -> None:
    """`old_store` is where the fleet's blob store is now, if not where the backup says."""
    sources = asyncio.run(find_sources(source, old_store, partial(_options, config)))

    async def work(store: Database, storage: Storage) -> None:
        blobs, location = storage.open_blobs(), absolute_location(storage.blob_store)
        mark = await ownership.read_marker(blobs)
        is_own = (
            not mark or location in sources.stores or mark.descends_from(sources.backup.lineage)
        )
        if (mark and is_rehearsal) or (sources.copy and not is_own):
            raise ConfigurationError(
                f"The blob store {location} belongs to another fleet. Nothing was changed. Restore "
                "into a new one."
            )
        done = await restoring.restore(
            store, sources, blobs if is_own else None, is_rehearsal, undeletes
        )
        has_journal = bool(is_own and mark and mark.format_version >= journal.FIRST_FORMAT)
        _report_changes(sources, done, [location] * has_journal, say)
        if is_own and not is_rehearsal and location not in sources.stores:
            await sources.record_successor(location)
        _report(await take_inventory(store, blobs), say)
        if sources.copy and not mark:  # so no other fleet uses it
            await ownership.take_ownership(store, blobs)
        else:
            say("Deleting unused blobs and archiving are paused until `lorafleet blobs --resume`.")

    _visit(DataFolder(config), work)


def _report_changes(
    sources: RestoreSources, done: restoring.RestoreResult, own: list[str], say: Say
) -> None:
    journals = [
        each for each in dict.fromkeys([*sources.stores, *own]) if each not in sources.not_found
    ]
    say(
        f"Restored the backup of {_utc(sources.backup.header.created)}. Changes after the backup: "
        f"{done.num_later_events:,}. Revocations, suspensions, deletions and version numbers are "
        f"known up to {_utc(done.known_until)}."
    )
    if journals:
        say(f"No later change is recorded in {' or '.join(journals)}.")
    if sources.not_found or not journals:
        places = " or ".join(sources.not_found) or "an old blob store"
        say(
            f"No record of changes was found in {places}. "
            "If that has moved, restore again with --old-store. If the fleet ran on after that "
            "time, repeat those changes before you let clients in."
        )
    if done.losses.aliases:
        say("These names are gone, as their versions had been pruned. Promote or push again:")
        say("\n".join(f"  {alias}" for alias in done.losses.aliases))
    if done.losses.tenants:
        say("These tenants were made after the backup. They are suspended, with no keys or quotas:")
        say("\n".join(f"  {tenant}" for tenant in done.losses.tenants))


def _options(config: FleetConfig, location: str) -> dict[str, str]:
    """`blob_options`, unless they are for the other kind of bucket."""
    own = config.blob_store or ""
    return {} if "://" in own and own[:5] != location[:5] else config.blob_options


def _utc(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def check_blobs(config: FleetConfig, resume: bool, delete_unnamed: bool, say: Say) -> None:
    async def work(store: Database, storage: Storage) -> None:
        await database.fleet_id(store)
        blobs = storage.open_blobs()
        _report(inventory := await take_inventory(store, blobs), say)
        try:
            await ownership.confirm_ownership(store, blobs)
        except ownership.OwnershipError as pause:
            if not resume:
                raise ConfigurationError(str(pause)) from None
            await ownership.take_ownership(store, blobs)
            await Archiver(store, blobs).adopt()
        say("Deleting unused blobs is on.")
        if delete_unnamed:
            await GarbageCollector(store, blobs).list_as_garbage(list(inventory.unnamed))
            say("The running fleet will delete the blobs that no version names.")
        if inventory.broken or inventory.bases_without_tokenizer or inventory.missing_from_archive:
            raise CorruptDataError("The blob store lacks what is listed above.")

    _visit(_existing(config), work)


def _report(inventory: Inventory, say: Say) -> None:
    total, broken = inventory.num_versions, inventory.broken
    say(f"{total - len(broken):,} of {total:,} versions have all their blobs.")
    if broken:
        say("These lack some. Copy the blobs back, or push the same files again:")
        say("\n".join(f"  {name}" for name in broken))
    for base in inventory.bases_without_tokenizer:
        say(f"The tokenizer of {base} is missing. Its next replica to start stores it again.")
    if inventory.missing_from_archive:
        say("The archive lacks these files. Listing their days fails until they are copied back:")
        say("\n".join(f"  {path}" for path in inventory.missing_from_archive))
    if unnamed := inventory.unnamed:
        say(f"Blobs that no version names: {len(unnamed):,}, of {sum(unnamed.values()):,} bytes.")


def _existing(config: FleetConfig) -> DataFolder:
    folder = DataFolder(config)
    if not (config.redis_url or folder.has_data):
        raise ConfigurationError(f"{folder.path} holds no fleet. Give its --data-dir or --config.")
    return folder


def _visit(folder: DataFolder, work: Callable[[Database, Storage], Awaitable[None]]) -> None:
    async def connected(storage: Storage) -> None:
        async with database.open_unchecked(storage.redis_url, TIMEOUT_S) as store:
            await work(store, storage)

    with folder.visited() as storage:
        try:
            asyncio.run(connected(storage))
        except redis.RedisError as error:  # the operator may see all of its message
            raise UnavailableError(
                f"Redis failed: {str(error)[:200].rstrip('.')}. Mend that, and run this again."
            ) from None
