"""`lorafleet backup`, `restore` and `blobs`. They go straight to Redis and the blob store."""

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
from lorafleet_store.backup.repository import BackupRepository
from lorafleet_store.backup.restore import (
    RestoreResult,
    RestoreSources,
    absolute_location,
    find_sources,
    is_bucket,
)
from lorafleet_store.backup.restore import restore as restore_backup
from lorafleet_store.backup.snapshot import take_snapshot, write_snapshot
from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.garbage_collection import GarbageCollector
from lorafleet_store.database import Database
from lorafleet_store.inventory import Inventory, take_inventory

Echo = Callable[[str], None]

TIMEOUT_S = 120  # a large adapter's versions come in one reply


def back_up(config: FleetConfig, destination: str, echo: Echo, keep: int | None = None) -> None:
    """Take a full backup into a folder or a bucket, or write only Redis's records to a file."""
    path = Path(destination).expanduser()
    is_folder = path.is_dir() or destination.endswith("/")
    is_file = path.is_file() or (path.suffix in (".jsonl", ".json") and not is_folder)
    is_full = is_bucket(destination) or not is_file
    if keep and not is_full:
        raise ConfigurationError(f"--keep is for a folder or a bucket, and {path} names a file.")

    async def snapshot_to_file(store: Database, storage: Storage) -> None:
        write_snapshot(await take_snapshot(store, storage.blob_store), path)
        echo(
            f"Wrote {path}. Adapters' files and the archive are not in it: copy "
            f"{storage.blob_store} next, or name a folder or a bucket for a whole backup."
        )

    async def full_backup(store: Database, storage: Storage) -> None:
        await database.fleet_id(store)
        if not is_bucket(destination):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        repository = BackupRepository(
            absolute_location(destination), _bucket_options(config, destination)
        )
        backup, copied, lost = await repository.back_up(
            store, storage.open_blobs(), storage.blob_store
        )
        echo(
            f"Backed up the fleet as of {_utc(backup.header.created)} to {repository.location}. "
            f"New files: {copied.num_files:,}, of {copied.num_bytes:,} bytes."
        )
        if lost:
            echo("\n".join(f"  {each}" for each in lost))
            raise CorruptDataError(
                "The backup lacks the files above, which the blob store has lost or damaged. "
                "`lorafleet blobs` names the versions that lack a file."
            )
        if keep:
            echo(f"Older backups deleted: {await repository.prune(keep):,}.")

    _run_with_store(_existing_folder(config), full_backup if is_full else snapshot_to_file)


def restore(
    config: FleetConfig,
    source: str,
    echo: Echo,
    old_store: str | None = None,
    is_rehearsal: bool = False,
    undeletes: bool = False,
) -> None:
    """Restore a backup, and report what it could not bring back.

    `old_store` is where the fleet's blob store is now, if not where the backup says.
    """
    sources = asyncio.run(find_sources(source, old_store, partial(_bucket_options, config)))

    async def work(store: Database, storage: Storage) -> None:
        blobs, location = storage.open_blobs(), absolute_location(storage.blob_store)
        marker = await ownership.read_marker(blobs)
        is_own = (
            not marker or location in sources.stores or marker.descends_from(sources.backup.lineage)
        )
        if (marker and is_rehearsal) or (sources.copy and not is_own):
            raise ConfigurationError(
                f"The blob store {location} belongs to another fleet. Nothing was changed. Restore "
                "into a new one."
            )
        result = await restore_backup(
            store, sources, blobs if is_own else None, is_rehearsal, undeletes
        )
        has_journal = bool(is_own and marker and marker.format_version >= journal.FIRST_FORMAT)
        _report_changes(sources, result, [location] * has_journal, echo)
        if is_own and not is_rehearsal and location not in sources.stores:
            await sources.record_successor(location)
        _report_inventory(await take_inventory(store, blobs), echo)
        if sources.copy and not marker:  # so no other fleet uses it
            await ownership.take_ownership(store, blobs)
        else:
            echo("Deleting unused blobs and archiving are paused until `lorafleet blobs --resume`.")

    _run_with_store(DataFolder(config), work)


def check_blobs(config: FleetConfig, resume: bool, delete_unnamed: bool, echo: Echo) -> None:
    """Compare the blob store with the catalog, and optionally resume garbage collection."""

    async def work(store: Database, storage: Storage) -> None:
        await database.fleet_id(store)
        blobs = storage.open_blobs()
        _report_inventory(inventory := await take_inventory(store, blobs), echo)
        try:
            await ownership.confirm_ownership(store, blobs)
        except ownership.OwnershipError as pause:
            if not resume:
                raise ConfigurationError(str(pause)) from None
            await ownership.take_ownership(store, blobs)
            await Archiver(store, blobs).adopt()
        echo("Deleting unused blobs is on.")
        if delete_unnamed:
            await GarbageCollector(store, blobs).mark_as_garbage(list(inventory.unreferenced))
            echo("The running fleet will delete the blobs that no version names.")
        if inventory.broken or inventory.bases_without_tokenizer or inventory.missing_from_archive:
            raise CorruptDataError("The blob store lacks what is listed above.")

    _run_with_store(_existing_folder(config), work)


def _report_changes(
    sources: RestoreSources, result: RestoreResult, own: list[str], echo: Echo
) -> None:
    journals = [
        each for each in dict.fromkeys([*sources.stores, *own]) if each not in sources.not_found
    ]
    echo(
        f"Restored the backup of {_utc(sources.backup.header.created)}. Changes after the backup: "
        f"{result.num_later_events:,}. Revocations, suspensions, deletions and version numbers are "
        f"known up to {_utc(result.known_until)}."
    )
    if journals:
        echo(f"No later change is recorded in {' or '.join(journals)}.")
    if sources.not_found or not journals:
        places = " or ".join(sources.not_found) or "an old blob store"
        echo(
            f"No record of changes was found in {places}. "
            "If that has moved, restore again with --old-store. If the fleet ran on after that "
            "time, repeat those changes before you let clients in."
        )
    if result.losses.aliases:
        echo("These names are gone, as their versions had been pruned. Promote or push again:")
        echo("\n".join(f"  {alias}" for alias in result.losses.aliases))
    if result.losses.tenants:
        echo(
            "These tenants were made after the backup. They are suspended, with no keys or quotas:"
        )
        echo("\n".join(f"  {tenant}" for tenant in result.losses.tenants))


def _report_inventory(inventory: Inventory, echo: Echo) -> None:
    total, broken = inventory.num_versions, inventory.broken
    echo(f"{total - len(broken):,} of {total:,} versions have all their blobs.")
    if broken:
        echo("These lack some. Copy the blobs back, or push the same files again:")
        echo("\n".join(f"  {name}" for name in broken))
    for base in inventory.bases_without_tokenizer:
        echo(f"The tokenizer of {base} is missing. Its next replica to start stores it again.")
    if inventory.missing_from_archive:
        echo("The archive lacks these files. Listing their days fails until they are copied back:")
        echo("\n".join(f"  {path}" for path in inventory.missing_from_archive))
    if unnamed := inventory.unreferenced:
        echo(f"Blobs that no version names: {len(unnamed):,}, of {sum(unnamed.values()):,} bytes.")


def _bucket_options(config: FleetConfig, location: str) -> dict[str, str]:
    """Return `blob_options` for `location`, unless they are for the other kind of bucket."""
    own = config.blob_store or ""
    return {} if "://" in own and own[:5] != location[:5] else config.blob_options


def _utc(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def _existing_folder(config: FleetConfig) -> DataFolder:
    folder = DataFolder(config)
    if not (config.redis_url or folder.has_data):
        raise ConfigurationError(f"{folder.path} holds no fleet. Give its --data-dir or --config.")
    return folder


def _run_with_store(
    folder: DataFolder, work: Callable[[Database, Storage], Awaitable[None]]
) -> None:
    """Run `work` on the fleet's Redis and storage, whether or not the fleet is running."""

    async def connected(storage: Storage) -> None:
        async with database.open_unchecked(storage.redis_url, TIMEOUT_S) as store:
            await work(store, storage)

    with folder.attached() as storage:
        try:
            asyncio.run(connected(storage))
        except redis.RedisError as error:  # the operator may see all of its message
            raise UnavailableError(
                f"Redis failed: {str(error)[:200].rstrip('.')}. Mend that, and run this again."
            ) from None
