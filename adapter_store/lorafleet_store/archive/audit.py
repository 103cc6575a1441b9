"""Moves days of the audit log from Redis to the blob store, and lists events from both."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from functools import partial

import polars as pl

from lorafleet_store.archive import journal
from lorafleet_store.archive.files import (
    NUM_SHARDS,
    ArchiveFiles,
    DayPart,
    Row,
    Scan,
    ScanPaginator,
    manifest_entry,
    manifest_key,
)
from lorafleet_store.audit import CURSORS, START, STREAM, AuditEvent, StreamId
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.database import EVEN_IF_FULL, Database, Page, PageRequest, invalid_page_token

EVENTS_AT_ONCE = 1000  # in one script, during which Redis serves nobody else
FIELDS = ("tenant", "actor", "action", "target", "detail")
ORDER = ("time", "sequence")
SCHEMA = pl.Schema(
    {"time": pl.Datetime("ms", "UTC"), "sequence": pl.Int64()} | dict.fromkeys(FIELDS, pl.String())
)

# Reads backward from ARGV[1]. Returns the last position that it saw, and one tenant's events.
READ = f"""
local entries = redis.call('XREVRANGE', KEYS[1], ARGV[1], '-', 'COUNT', {EVENTS_AT_ONCE})
local found = {{}}
for _, entry in ipairs(entries) do
    local event = {{position = entry[1]}}
    for i = 1, #entry[2], 2 do event[entry[2][i]] = entry[2][i + 1] end
    if ARGV[2] == '' or event.tenant == ARGV[2] then found[#found + 1] = event end
end
return {{#entries > 0 and entries[#entries][1], cjson.encode(found)}}
"""
COMMIT = f"""{EVEN_IF_FULL}
if redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2]) == 1 then
    redis.call('XTRIM', '{STREAM}', 'MINID', ARGV[3])
    redis.call('HSET', '{CURSORS}', 'archive', ARGV[4])
end
"""


class AuditArchive:
    def __init__(self, database: Database, store: BlobStore) -> None:
        self._database = database
        self._store = store
        self._files = ArchiveFiles("audit", SCHEMA, database, store)
        self._paginator = ScanPaginator(lambda row: str(_position(row)))

    async def page(self, tenant: str | None, page_request: PageRequest) -> Page[AuditEvent]:
        """Returns a page of events, newest first. A tenant of None means all tenants."""
        page = await self._paginator.page(tenant, page_request, partial(self._scan, tenant))
        return Page(list(map(_event, page.items)), page.next_token)

    async def back_to(self, start: StreamId) -> AsyncIterator[AuditEvent]:
        """Yields all tenants' events after a position, newest first."""
        async for rows in self._scan(None, "", start):
            for row in rows.iter_rows():
                if _position(row) <= start:
                    return
                yield _event(row)

    async def oldest_day(self) -> str | None:
        """Returns the first day of which Redis has any event."""
        oldest = await self._database.xrange(STREAM, count=1)
        return _day(StreamId.parse(oldest[0][0])) if oldest else None

    async def move_day(self, day: str) -> None:
        """Archives the oldest day. Many gateways may do this at once, and die at any step."""
        await self._move(await self._files.next_part(day))

    async def adopt(self) -> None:
        """Registers the files that the manifest lacks, merged with Redis's rows of those parts."""
        for part in await self._files.unlisted():
            while (day := await self.oldest_day()) and day < part.day:  # streams trim oldest first
                await self.move_day(day)
            await self._move(part)

    async def _move(self, part: DayPart) -> None:
        midnight = datetime.fromisoformat(part.day).replace(tzinfo=UTC) + timedelta(days=1)
        end = StreamId(1000 * int(midnight.timestamp()), 0)
        frames = [rows async for rows, _ in self._read_redis(None, end)]
        rows = pl.concat([SCHEMA.to_frame(), *frames])
        if not (shards := await self._files.write(part, rows, _deduplicate)):
            return  # another gateway has just moved the day
        moved = _position(rows.row(0)) if len(rows) else StreamId(0, 0)
        cursor = max(
            _position(_deduplicate(await self._files.read({part: shards}, None)).row(-1)),
            await self._last_archived(),
        )
        first_kept = StreamId(moved.milliseconds, moved.sequence + 1)
        entry = manifest_entry(part, shards)
        await self._database.eval(
            COMMIT, 1, manifest_key("audit"), *entry, str(first_kept), str(cursor)
        )

    async def trim_journal(self) -> None:
        """Deletes the journal's segments whose events are all archived."""
        await journal.trim(self._store, await self._last_archived())

    async def _last_archived(self) -> StreamId:
        return StreamId.parse(await self._database.hget(CURSORS, "archive") or START)

    async def _scan(self, tenant: str | None, position: str, start: StreamId | None = None) -> Scan:
        """Yields the events before `position`. It reads no file that ends by `start`."""
        if not re.fullmatch(r"([1-9][0-9]{0,13}-[0-9]{1,18})?", position):
            raise invalid_page_token()
        before = StreamId.parse(position) if position else None
        async for rows, reached in self._read_redis(tenant, before):
            before = reached
            yield rows
        if start and await self._last_archived() <= start:
            return
        # Read after Redis, so that it lists any day that was archived meanwhile.
        manifest = await self._files.manifest()
        days = sorted({day for day, _ in manifest if not before or day <= _day(before)})
        days = [day for day in days if not start or day >= _day(start)]
        at_once = NUM_SHARDS if tenant else 1
        while batch := days[-at_once:]:
            del days[-at_once:]
            parts = {part: shards for part, shards in manifest.items() if part.day in batch}
            yield await asyncio.to_thread(
                _rows_before, await self._files.read(parts, tenant), before
            )

    async def _read_redis(
        self, tenant: str | None, before: StreamId | None
    ) -> AsyncIterator[tuple[pl.DataFrame, StreamId]]:
        """Yields batches of events, newest first, each with the position that it reached."""
        while True:
            high = f"({before}" if before else "+"
            reached, text = await self._database.eval_ro(READ, 1, STREAM, high, tenant or "")
            if not reached:
                return
            before = StreamId.parse(reached)
            rows = [
                (*StreamId.parse(event["position"]), *map(event.get, FIELDS))
                for event in json.loads(text)
            ]
            yield pl.DataFrame(rows, SCHEMA, orient="row"), before


def _deduplicate(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.unique(ORDER).sort(ORDER)


def _rows_before(rows: pl.DataFrame, before: StreamId | None) -> pl.DataFrame:
    """Returns the rows before a position, newest first."""
    if before:
        time, (milliseconds, sequence) = pl.col("time").dt.epoch("ms"), before
        is_just_before = (time == milliseconds) & (pl.col("sequence") < sequence)
        rows = rows.filter((time < milliseconds) | is_just_before)
    return rows.sort(ORDER, descending=True)


def _position(row: Row) -> StreamId:
    return StreamId(round(1000 * row[0].timestamp()), row[1])


def _event(row: Row) -> AuditEvent:
    return AuditEvent(row[0].astimezone(UTC), *row[2:])


def _day(position: StreamId) -> str:
    return position.time.date().isoformat()
