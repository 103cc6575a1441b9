"""Copies the audit log to the blob store as it grows, so that a restore knows what came later.

A segment is `journal/FIRST_LAST.json`, named by its events' positions. Segments may overlap, and
each is deleted once the archive has its events.
"""

import asyncio
import logging
import re
from contextlib import suppress

import redis
from pydantic import TypeAdapter, ValidationError

from lorafleet.errors import CorruptDataError, LorafleetError
from lorafleet_store.audit import CURSORS, START, STREAM, StreamEntry, StreamId
from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.database import EVEN_IF_FULL, Database

logger = logging.getLogger(__name__)

JOURNAL = "journal"
FIRST_FORMAT = 3  # the first that has a journal
SEGMENT_EVENTS = 1000
PERIOD_S = 1
SYNC_TIMEOUT_S = 5
SEGMENT = TypeAdapter(list[StreamEntry])
SEGMENT_NAME = re.compile(r"[0-9]+-[0-9]+_([0-9]+-[0-9]+)\.json")

ADVANCE_CURSOR = f"{EVEN_IF_FULL} redis.call('HSET', '{CURSORS}', 'journal', ARGV[1])"


class AuditJournal:
    """One gateway's writer. It copies every new event, whichever gateway made the change."""

    def __init__(self, database: Database, store: BlobStore) -> None:
        self.is_behind = False
        self._database = database
        self._store = store
        self._writing = asyncio.Lock()

    async def write(self) -> None:
        """Stores every event that the journal lacks."""
        async with self._writing:
            while True:
                cursor = await self._database.hget(CURSORS, "journal") or START
                entries = await self._database.xrange(STREAM, f"({cursor}", count=SEGMENT_EVENTS)
                if not entries:
                    return
                if not await ownership.is_owner(self._database, self._store):
                    raise ownership.OwnershipError("the blob store belongs to another fleet")
                first, last = entries[0][0], entries[-1][0]
                content = SEGMENT.dump_json(entries)
                await self._store.write(f"{JOURNAL}/{first}_{last}.json", content)
                await self._database.eval(ADVANCE_CURSOR, 0, last)
                if len(entries) < SEGMENT_EVENTS:
                    return

    async def sync(self) -> None:
        """Writes the journal before a change is acknowledged. A failure does not undo it."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._try_to_write(), SYNC_TIMEOUT_S)

    async def write_forever(self) -> None:
        while True:
            await self._try_to_write()
            await asyncio.sleep(PERIOD_S)

    async def _try_to_write(self) -> None:
        try:
            await self.write()
            self.is_behind = False
        except redis.RedisError:
            pass  # which has its own warnings and metrics
        except (ownership.OwnershipError, LorafleetError) as error:
            if not self.is_behind:
                logger.warning("A restore would not know of the latest changes. %s", error)
            self.is_behind = True


async def segments(store: BlobStore) -> dict[str, StreamId]:
    """Returns the position of each segment's last event, by the segment's name."""
    matches = map(SEGMENT_NAME.fullmatch, await store.sizes(JOURNAL))
    return {match[0]: StreamId.parse(match[1]) for match in matches if match}


async def entries_after(store: BlobStore, start: StreamId) -> dict[StreamId, dict[str, str]]:
    """Returns the fields of the journal's events after `start`, by position."""
    found: dict[StreamId, dict[str, str]] = {}
    for name, last in (await segments(store)).items():
        # One that has gone meanwhile is in the archive.
        if last > start and (content := await store.read(f"{JOURNAL}/{name}")) is not None:
            try:
                found |= {
                    StreamId.parse(at): fields for at, fields in SEGMENT.validate_json(content)
                }
            except ValidationError:
                raise CorruptDataError(
                    f"{JOURNAL}/{name} in the blob store is damaged. Put back a copy of it, or "
                    "delete it to go on without the changes that it held."
                ) from None
    return {position: fields for position, fields in found.items() if position > start}


async def trim(store: BlobStore, archived: StreamId) -> None:
    """Deletes the segments that end at or before that position."""
    old = [name for name, last in (await segments(store)).items() if last <= archived]
    await store.delete(JOURNAL, old)
