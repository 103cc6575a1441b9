"""Fills an empty Redis from a backup. Until the last step, nothing else will open that Redis."""

import uuid
from collections.abc import Iterator, Sequence
from functools import partial

from adapter_store import audit
from adapter_store.backup.file import Backup, Entry, Hash, SortedSet, String
from adapter_store.custody import ACTOR
from adapter_store.database import FORMAT_VERSION, Database, check_format, key, transaction
from adapter_store.names import DEFAULT_TENANT
from lorafleet.errors import ConfigurationError

BATCH = 1000  # fields, members or events in one transaction, about


async def restore(database: Database, backup: Backup) -> None:
    """Under a new id, since the fleet that was backed up may still be running."""
    fleet = uuid.uuid4().hex
    await transaction(database, partial(_begin, fleet), key("fleet"))
    leftovers = {name async for name in database.scan_iter(key("*"), BATCH)} - {key("fleet")}
    if leftovers:
        await transaction(database, partial(_clear, fleet, leftovers), key("fleet"))
    for batch in _batches(backup.entries):
        await transaction(database, partial(_write, fleet, batch), key("fleet"))
    await transaction(database, partial(_finish, fleet, backup), key("fleet"))


async def _begin(fleet: str, pipe: Database) -> None:
    found = await pipe.hgetall(key("fleet"))
    if "restoring" in found:
        check_format("The unfinished restore in this Redis", int(found["format_version"]))
    elif count := await pipe.dbsize():
        raise ConfigurationError(
            f"This Redis is not empty: it has {count:,} keys. Nothing was changed. Restore into a "
            "new --data-dir, or an empty database that no fleet is running on."
        )
    pipe.multi()
    pipe.hset(key("fleet"), mapping={"format_version": FORMAT_VERSION, "id": fleet, "restoring": 1})


async def _go_on(fleet: str, pipe: Database) -> None:
    if await pipe.hget(key("fleet"), "id") != fleet:
        raise ConfigurationError(
            "Redis was emptied, or another restore began, so this one has stopped. Run it again."
        )
    pipe.multi()


async def _clear(fleet: str, names: set[str], pipe: Database) -> None:
    await _go_on(fleet, pipe)
    pipe.unlink(*names)


async def _write(fleet: str, entries: Sequence[Entry], pipe: Database) -> None:
    await _go_on(fleet, pipe)
    for entry in entries:
        if isinstance(entry, String):
            pipe.set(key(entry.key), entry.value)
        elif isinstance(entry, Hash):
            pipe.hset(key(entry.key), mapping=entry.value)
        elif isinstance(entry, SortedSet):
            pipe.zadd(key(entry.key), entry.value)
        else:
            for position, fields in entry.value:
                pipe.xadd(key(entry.key), fields, id=position)


async def _finish(fleet: str, backup: Backup, pipe: Database) -> None:
    await _go_on(fleet, pipe)
    created = f"{backup.header.created:%Y-%m-%d %H:%M:%S} UTC"
    audit.note(pipe, DEFAULT_TENANT, ACTOR, "fleet.restore", fleet, f"a backup of {created}")
    pipe.hset(key("fleet"), "restored", created)
    pipe.hdel(key("fleet"), "restoring")


def _batches(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += 1 if isinstance(entry, String) else len(entry.value)
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    yield batch
