"""Fills an empty Redis from a backup. Until the last step, nothing else will open that Redis."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from lorafleet.errors import ConfigurationError
from lorafleet_store import audit, journal
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.backup import replay
from lorafleet_store.backup.file import Backup, Entry, Hash, SortedSet, Stream, String, blob_paths
from lorafleet_store.backup.repository import RECORDS, Copied, copy_blobs, copy_records
from lorafleet_store.backup.sources import Sources
from lorafleet_store.blobs import Blobs
from lorafleet_store.catalog import Catalog
from lorafleet_store.custody import ACTOR
from lorafleet_store.database import Database, check_format, key, migrate, transaction
from lorafleet_store.inventory import all_versions
from lorafleet_store.names import DEFAULT_TENANT
from lorafleet_store.usage import SENDER_KEPT_S, SENDERS
from lorafleet_store.usage_spool import SPOOL

BATCH = 1000  # fields, members or events in one transaction, about


@dataclass(frozen=True)
class Restored:
    known_until: datetime  # the time of the last change that it knows of
    num_later_events: int = 0
    losses: replay.Losses = field(default_factory=replay.Losses)


async def restore(
    database: Database,
    sources: Sources,
    store: Blobs | None,
    is_rehearsal: bool = False,
    undeletes: bool = False,
) -> Restored:
    """Under a new id, since the fleet that was backed up may still be running.

    `store` is the restored fleet's, and gets what it lacks. A rehearsal is a fleet of its own.
    `undeletes` keeps the adapters, versions and aliases that were deleted after the backup.
    """
    fleet, backup = uuid.uuid4().hex, sources.backup

    async def write(entries: Sequence[Entry]) -> None:
        for batch in _batches(entries):
            await transaction(database, partial(_write, fleet, batch), key("fleet"))

    names = {"id": fleet, "lineage": fleet if is_rehearsal else backup.lineage}
    await transaction(database, partial(_begin, names, backup), key("fleet"))
    leftovers = {name async for name in database.scan_iter(key("*"), BATCH)} - {key("fleet")}
    if leftovers:
        await transaction(database, partial(_clear, fleet, leftovers), key("fleet"))
    await write(backup.entries)
    await migrate(database)

    restored = Restored(backup.header.created)
    if store:
        for source in sources.all_blobs:
            await copy_records(RECORDS, source, store, Copied())
        for source in list(sources.stores.values())[:1]:  # each has taken over its predecessor's
            await copy_records([SPOOL], source, store, Copied())
        await write(await _later_entries(sources, store))
        restored = await _replay(database, backup, store, undeletes)
        versions = [version async for version in all_versions(database)]
        wanted = blob_paths(versions, await Catalog(database).bases())
        await copy_blobs(wanted, sources.all_blobs, store, Copied())
    await transaction(database, partial(_finish, fleet, backup), key("fleet"))
    return restored


async def _later_entries(sources: Sources, store: Blobs) -> list[Entry]:
    """The audit events that the archive may lack, and the batches of usage that it may have."""
    backup, newest = sources.backup, sources.newest
    start = max(backup.position, backup.archived)
    events = await journal.entries_after(store, start) | (newest.events() if newest else {})
    entries: list[Entry] = [
        Stream(key="audit", type="stream", value=[(str(position), events[position])])
        for position in sorted(events)
        if position > start
    ]
    return entries + [e for e in (newest.entries if newest else ()) if _is_sender(e)]


async def _replay(database: Database, backup: Backup, store: Blobs, undeletes: bool) -> Restored:
    archiver = Archiver(database, store)
    await archiver.adopt()
    changes, known_until, count = replay.Changes(), backup.header.created, 0
    async for event in archiver.audit.back_to(backup.position):
        changes.add_earlier(event)
        known_until, count = max(known_until, event.time), count + 1
    if undeletes:
        changes.deleted_versions.clear()
        changes.deleted_aliases.clear()
    return Restored(known_until, count, await replay.apply(database, changes))


def _is_sender(entry: Entry) -> bool:
    return key(entry.key).startswith(SENDERS)


async def _begin(names: dict[str, str], backup: Backup, pipe: Database) -> None:
    found = await pipe.hgetall(key("fleet"))
    if "restoring" in found:
        check_format("The unfinished restore in this Redis", int(found["format_version"]))
    elif count := await pipe.dbsize():
        raise ConfigurationError(
            f"This Redis is not empty: it has {count:,} keys. Nothing was changed. Restore into a "
            "new --data-dir, or an empty database that no fleet is running on."
        )
    pipe.multi()
    pipe.hset(
        key("fleet"),
        mapping={**names, "format_version": backup.header.lorafleet_backup, "restoring": 1},
    )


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
            pipe.set(key(entry.key), entry.value, ex=SENDER_KEPT_S if _is_sender(entry) else None)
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
