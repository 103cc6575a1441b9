"""Moves days of usage from Redis to the blob store, and lists usage from both."""

import asyncio
import base64
import json
from collections import Counter
from datetime import datetime, timedelta
from functools import partial

import polars as pl
from pydantic import TypeAdapter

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
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.database import (
    EVEN_IF_FULL,
    Database,
    Page,
    PageRequest,
    invalid_page_token,
    tenant_key,
)
from lorafleet_store.tenants.usage import (
    COUNTERS,
    INDEX,
    LOCATE,
    SEALED,
    UsageCounts,
    UsageKey,
    hour_of,
)

HOURS_AT_ONCE = 100  # tenants' hours in one script, during which Redis serves nobody else
FIELDS_AT_ONCE = 5000  # after which a script reads no further hour
LAST = "~"  # sorts after any hour

NAMES = {"base": pl.String(), "adapter": pl.String(), "version": pl.Int64()}
SCHEMA = pl.Schema(
    {"hour": pl.Datetime("ms", "UTC"), "tenant": pl.String()}
    | NAMES
    | dict.fromkeys(COUNTERS, pl.Int64())
    | {"is_batch": pl.Boolean()}
)
KEY_LENGTH = len(UsageKey._fields)
CELLS = pl.Schema(
    {"hour": pl.String(), "tenant": pl.String(), "part": pl.Int64()}
    | {"field": pl.String(), "count": pl.Int64()}
)
USAGE_KEY = TypeAdapter(UsageKey)

# Begins a script that walks an index from ARGV[1] to ARGV[2], and returns the last position.
EACH_HOUR = f"""{LOCATE}
local positions = redis.call('ZRANGEBYLEX', KEYS[1], ARGV[1], ARGV[2], 'LIMIT', 0, {HOURS_AT_ONCE})
local function parse(position) return position:match('^(%S+) (%S+) ?(%d*)$') end
"""
# Returns CELLS as lines of text, which is many times quicker to parse than Redis's own protocol.
READ = f"""{EACH_HOUR}
local lines, last = {{}}, false
for _, position in ipairs(positions) do
    local hour, tenant, part = parse(position)
    local _, counts = locate(hour, tenant, part)
    local fields = redis.call('HGETALL', counts)
    local opening = hour .. '\\t' .. tenant .. '\\t' .. (tonumber(part) or 0) .. '\\t'
    for i = 1, #fields, 2 do
        lines[#lines + 1] = opening .. fields[i] .. '\\t' .. fields[i + 1] .. '\\n'
    end
    last = position
    if #lines >= {FIELDS_AT_ONCE} then break end
end
return {{last, table.concat(lines)}}
"""
DROP_ARCHIVED = f"""{EVEN_IF_FULL}{EACH_HOUR}
for _, position in ipairs(positions) do
    local hour, tenant, part = parse(position)
    if redis.call('HEXISTS', KEYS[2], hour:sub(1, 10) .. ' ' .. (tonumber(part) or 0)) == 1 then
        local index, counts = locate(hour, tenant, part)
        redis.call('UNLINK', counts)
        redis.call('ZREM', index, position)
        redis.call('ZREM', KEYS[1], position)
    end
end
return positions[#positions]
"""
SEAL = f"""{EVEN_IF_FULL}
if tonumber(redis.call('HGET', KEYS[1], ARGV[1]) or 0) <= tonumber(ARGV[2]) then
    redis.call('HSET', KEYS[1], ARGV[1], ARGV[2] + 1)
end
"""
COMMIT = f"{EVEN_IF_FULL} redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2])"


class UsageArchive:
    def __init__(self, database: Database, store: BlobStore) -> None:
        self._database = database
        self._files = ArchiveFiles("usage", SCHEMA, database, store, {"is_batch": False})
        self._paginator = ScanPaginator(_encode_position)

    async def page(
        self,
        tenant: str | None,
        start: datetime | None,
        end: datetime | None,
        page_request: PageRequest,
    ) -> Page[tuple[UsageKey, UsageCounts]]:
        """Returns a page of the hours that overlap a range. A tenant of None means all tenants."""
        first = hour_of(start) if start else ""
        last = hour_of(end - timedelta(microseconds=1)) if end else LAST
        scan = partial(self._scan, tenant, first, last)
        page = await self._paginator.page((tenant, first, last), page_request, scan)
        rows = [
            (_key_of(row), +Counter(dict(zip(COUNTERS, row[KEY_LENGTH:], strict=True))))
            for row in page.items
        ]
        return Page(rows, page.next_token)

    async def oldest_day(self) -> str | None:
        """Returns the first day of which Redis has any usage."""
        return await self._first_day(INDEX, "")

    async def move_day(self, day: str) -> None:
        """Archives all of a day. Many gateways may do this at once, and die at any step."""
        await self._drop_archived(day)
        while await self._first_day(INDEX, day) == day:
            part = await self._files.next_part(day)
            await self._move(part)

    async def adopt(self) -> None:
        """Registers the files that the manifest lacks, merged with Redis's rows of those parts."""
        for part in await self._files.unlisted():
            await self._move(part)

    async def _move(self, part: DayPart) -> None:
        """Seals a part, writes its files, adds it to the manifest, and then deletes its rows."""
        await self._database.eval(SEAL, 1, SEALED, *part)
        rows = await self._read_redis(INDEX, part.day, part.day + LAST)
        rows = rows.filter(part=part.number).select(SCHEMA.names())
        shards = await self._files.write(part, rows, _highest_counts)
        await self._database.eval(COMMIT, 1, manifest_key("usage"), *manifest_entry(part, shards))
        await self._drop_archived(part.day)

    async def _drop_archived(self, day: str) -> None:
        keys, low = (INDEX, manifest_key("usage")), f"[{day}"
        while last := await self._database.eval(DROP_ARCHIVED, 2, *keys, low, f"({day}{LAST}"):
            low = f"({last}"

    async def _scan(self, tenant: str | None, first: str, last: str, position: str) -> Scan:
        after = _decode_position(position) if position else UsageKey("", "", "", "", 0)
        first, index = (max(first, after.hour), tenant_key(tenant, "usage") if tenant else INDEX)
        days, low = set(), first
        while (day := await self._first_day(index, low)) and day <= last:
            days.add(day)
            low = day + LAST
        # Read after Redis, since a day leaves Redis only once the manifest lists it.
        days |= {day for day, _ in await self._files.manifest() if first[:10] <= day <= last}
        in_order, at_once = sorted(days), NUM_SHARDS if tenant else 1
        for start in range(0, len(days), at_once):
            batch = in_order[start : start + at_once]
            hours = max(first, batch[0]), min(last, batch[-1] + LAST)
            rows = await self._read_both(index, tenant, *hours)
            yield await asyncio.to_thread(_rows_after, rows, after, *hours)

    async def _read_both(
        self, index: str, tenant: str | None, first: str, last: str
    ) -> pl.DataFrame:
        """Returns those hours from Redis and their whole days from the files, nothing twice."""
        live = await self._read_redis(index, first, last)
        # Read after Redis, so that it lists any part that was archived meanwhile.
        manifest = await self._files.manifest()
        parts = {
            part: shards for part, shards in manifest.items() if first[:10] <= part.day <= last
        }
        if len(live):
            name = pl.format("{} {}", pl.col("hour").dt.date(), "part")
            live = live.filter(~name.is_in([f"{day} {number}" for day, number in parts]))
        return pl.concat([live.select(SCHEMA.names()), await self._files.read(parts, tenant)])

    async def _read_redis(self, index: str, first: str, last: str) -> pl.DataFrame:
        """Returns the rows of those hours, each with its part's number."""
        texts: list[str] = []
        low = f"[{first}"
        while True:
            reached, text = await self._database.eval_ro(READ, 1, index, low, f"({last}!")
            if not reached:
                return await asyncio.to_thread(_parse_cells, texts)
            texts.append(text)
            low = f"({reached}"

    async def _first_day(self, index: str, low: str) -> str | None:
        """Returns the first day in an index, from the position `low` on."""
        found = await self._database.zrangebylex(index, f"[{low}", "+", 0, 1)
        return str(found[0][:10]) if found else None


def _parse_cells(texts: list[str]) -> pl.DataFrame:
    """Turns the output of the READ script into rows."""
    if not (text := "".join(texts).encode()):
        return SCHEMA.to_frame().with_columns(part=pl.lit(0, pl.Int64))
    cells = pl.read_csv(text, has_header=False, separator="\t", quote_char=None, schema=CELLS)
    fields = pl.DataFrame(
        [(field, *_parse_field(*json.loads(field))) for field in cells["field"].unique()],
        {"field": pl.String()} | NAMES | {"counter": pl.String(), "is_batch": pl.Boolean()},
        orient="row",
    )
    return (
        cells.join(fields, on="field")
        .group_by(*UsageKey._fields, "part")
        .agg(**{name: (pl.col("count") * (pl.col("counter") == name)).sum() for name in COUNTERS})
        .with_columns((pl.col("hour") + ":00").str.strptime(pl.Datetime("ms", "UTC"), "%FT%R"))
    )


def _parse_field(
    base: str, adapter: str, version: int, counter: str, is_batch: bool = False
) -> Row:
    return base, adapter, version, counter, is_batch


def _highest_counts(rows: pl.DataFrame) -> pl.DataFrame:
    """Merges copies of a row. They are its counts at different times, and counts only grow."""
    return rows.group_by(UsageKey._fields).max().sort(UsageKey._fields).select(SCHEMA.names())


def _rows_after(rows: pl.DataFrame, after: UsageKey, first: str, last: str) -> pl.DataFrame:
    """Returns the sorted rows of those hours that follow `after`, with their parts summed."""
    is_later = pl.lit(False)
    for name, value in reversed(after._asdict().items()):
        is_later = (pl.col(name) > value) | ((pl.col(name) == value) & is_later)
    return (
        rows.with_columns(pl.col("hour").dt.strftime("%FT%H"))
        .filter(pl.col("hour").is_between(pl.lit(first), pl.lit(last)), is_later)
        .group_by(UsageKey._fields)
        .sum()
        .sort(UsageKey._fields)
    )


def _key_of(row: Row) -> UsageKey:
    return UsageKey(*row[:KEY_LENGTH])


def _encode_position(row: Row) -> str:
    return base64.urlsafe_b64encode(USAGE_KEY.dump_json(_key_of(row))).decode()


def _decode_position(position: str) -> UsageKey:
    try:
        key = USAGE_KEY.validate_json(base64.urlsafe_b64decode(position))
    except ValueError:
        raise invalid_page_token() from None
    if not 0 <= key.version < 2**63:
        raise invalid_page_token()
    return key
