"""Pauses garbage collection and archiving unless this Redis is the blob store's current catalog.

The store's marker file names a fleet and a recent event in its audit log. A Redis that is empty or
another fleet's lacks the id, and an older copy lacks the event, whatever it has added since.
"""

import uuid
from collections.abc import Mapping
from contextlib import suppress

from pydantic import Field, ValidationError

from lorafleet.errors import UnavailableError
from lorafleet_store import audit
from lorafleet_store.audit import CURSORS, START, STREAM, StreamId
from lorafleet_store.blobs.store import TENANTS, BlobStore
from lorafleet_store.database import FLEET_KEY, FORMAT_VERSION, Database, check_format, lineage_of
from lorafleet_store.names import DEFAULT_TENANT
from lorafleet_store.records import Record

MARKER_PATH = "fleet"
CLI_ACTOR = "command-line"  # which needs no key, as it can reach Redis

# A script, since a full Redis refuses even to read in a transaction.
READ_FLEET = f"""
return {{
    redis.call('HGETALL', KEYS[1]),
    redis.call('XRANGE', '{STREAM}', ARGV[1], ARGV[1]),
    redis.call('XREVRANGE', '{STREAM}', '+', '-', 'COUNT', 1),
    redis.call('HGET', '{CURSORS}', 'archive'),
}}
"""


class _Format(Record):
    """All that a marker of any format is sure to have."""

    format_version: int


class OwnerMarker(Record):
    """The file in a blob store that says which catalog owns it."""

    format_version: int = FORMAT_VERSION
    id: str
    event: str = Field("", pattern=r"^([0-9]{1,18}-[0-9]{1,18})?$")  # empty: there was none yet
    earlier: tuple[str, ...] = ()  # ids of the catalogs that this one has come from or replaced

    def descends_from(self, lineage: str) -> bool:
        return lineage in (self.id, *self.earlier)


class OwnershipError(Exception):
    """Nothing may be deleted or archived until an operator has looked."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(
            f"Deleting unused blobs is paused: {cause}. So is archiving. {remedy}If this catalog "
            "is the one to keep, and no other fleet uses the blob store, run "
            "`lorafleet blobs --resume`."
        )


async def confirm_ownership(database: Database, store: BlobStore) -> OwnerMarker:
    """Brings the store's marker up to date and returns it, or raises OwnershipError."""
    stored = await read_marker(store)  # first, so that Redis is read at a later moment
    event = (stored and stored.event) or "0-1"
    fields, has_event, newest, archived = await database.eval_ro(READ_FLEET, 1, FLEET_KEY, event)
    fleet = dict(zip(fields[::2], fields[1::2], strict=True))
    is_archived = StreamId.parse(event) <= StreamId.parse(archived or START)

    if "id" not in fleet:
        raise OwnershipError("Redis has lost the catalog", "Stop the fleet and restore a backup. ")
    if "restored" in fleet:
        raise OwnershipError(f"the catalog was restored from a backup of {fleet['restored']}")
    if stored is None and await store.has_any(TENANTS):
        raise OwnershipError("the blob store has adapters, and does not say which fleet's they are")
    if stored and stored.id != fleet["id"]:
        raise OwnershipError(
            f"the blob store belongs to the fleet {stored.id}, and Redis to {fleet['id']}",
            "Check `redis_url` and `blob_store`, or restore a backup if Redis has been emptied. ",
        )
    if stored and stored.event and not (has_event or is_archived):
        raise OwnershipError(
            "Redis is an older copy, which lacks changes that the blob store has seen",
            "Go back to a newer copy if there is one. ",
        )
    marker = OwnerMarker(
        format_version=int(fleet["format_version"]),
        id=fleet["id"],
        event=newest[0][0] if newest else archived or "",
        earlier=_earlier_ids(stored, fleet, fleet["id"]),
    )
    if stored is None:
        await _write_marker(store, marker)
    elif stored != marker:
        with suppress(UnavailableError):  # a store that is full needs deletions most
            await _write_marker(store, marker)
    return marker


async def is_owner(database: Database, store: BlobStore) -> bool:
    """Whether the store belongs to this catalog's lineage, even if deleting is paused."""
    marker = await read_marker(store)
    return marker is None or marker.descends_from(lineage_of(await database.hgetall(FLEET_KEY)))


async def take_ownership(database: Database, store: BlobStore) -> None:
    """Makes this Redis the owner, under a new id so that every other copy stops deleting."""
    stored, fleet = await read_marker(store), await database.hgetall(FLEET_KEY)
    new = uuid.uuid4().hex
    await _write_marker(store, OwnerMarker(id=new, earlier=_earlier_ids(stored, fleet, new)))
    async with database.pipeline() as pipe:
        pipe.hset(FLEET_KEY, mapping={"id": new, "lineage": lineage_of(fleet)})
        pipe.hdel(FLEET_KEY, "restored")
        audit.append_event(pipe, DEFAULT_TENANT, CLI_ACTOR, "blobs.resume", new)
        await pipe.execute()


async def read_marker(store: BlobStore) -> OwnerMarker | None:
    """Returns the store's marker, or None if it is missing or damaged."""
    stored = await store.read(MARKER_PATH) or b""
    try:
        check_format("The blob store", _Format.model_validate_json(stored).format_version)
        return OwnerMarker.model_validate_json(stored)
    except ValidationError:
        return None


async def _write_marker(store: BlobStore, marker: OwnerMarker) -> None:
    await store.write(MARKER_PATH, marker.model_dump_json().encode())


def _earlier_ids(
    stored: OwnerMarker | None, fleet: Mapping[str, str], current: str
) -> tuple[str, ...]:
    known = {stored.id, *stored.earlier} if stored else set()
    return tuple(sorted({*known, lineage_of(fleet)} - {current}))
