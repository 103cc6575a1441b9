"""An operator's work on a fleet's data, which goes straight to Redis and the blob store."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

import redis

from adapter_store import custody, database
from adapter_store.backup import file as backup_file
from adapter_store.backup import restoring, taking
from adapter_store.collector import Collector
from adapter_store.database import Database
from adapter_store.inventory import Inventory, take_inventory
from cluster.config import FleetConfig
from cluster.local.data_folder import DataFolder
from deployments.settings import Storage
from lorafleet.errors import ConfigurationError, CorruptDataError, LorafleetError, UnavailableError

Say = Callable[[str], None]

TIMEOUT_S = 120  # a large catalog comes in one reply


def back_up(config: FleetConfig, file: Path, say: Say) -> None:
    async def work(store: Database, storage: Storage) -> None:
        await taking.back_up(store, file)
        say(f"Wrote {file}. Adapters' files are not in it: copy {storage.blob_store} next.")

    _visit(_existing(config), work)


def restore(config: FleetConfig, file: Path, say: Say) -> None:
    backup = backup_file.read(file)

    async def work(store: Database, storage: Storage) -> None:
        await restoring.restore(store, backup)
        say(
            f"Restored the backup of {backup.header.created:%Y-%m-%d %H:%M:%S} UTC. Keys that were "
            "revoked since then work again, and later versions' numbers will be given out again."
        )
        try:
            _report(await take_inventory(store, storage.open_blobs()), say)
        except LorafleetError as error:
            say(f"The blobs were not checked; `lorafleet blobs` does that. {error}")
        say("Deleting unused blobs is paused until you run `lorafleet blobs --resume`.")

    _visit(DataFolder(config), work)


def check_blobs(config: FleetConfig, resume: bool, delete_unnamed: bool, say: Say) -> None:
    async def work(store: Database, storage: Storage) -> None:
        await database.fleet_id(store)
        blobs = storage.open_blobs()
        _report(inventory := await take_inventory(store, blobs), say)
        try:
            await custody.confirm(store, blobs)
        except custody.PausedError as pause:
            if not resume:
                raise ConfigurationError(str(pause)) from None
            await custody.take(store, blobs)
        say("Deleting unused blobs is on.")
        if delete_unnamed:
            await Collector(store, blobs).list_as_garbage(list(inventory.unnamed))
            say("The running fleet will delete the blobs that no version names.")
        if inventory.broken or inventory.bases_without_tokenizer:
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
