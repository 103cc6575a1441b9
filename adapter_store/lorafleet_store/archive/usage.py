"""Moves days of the ledger from Redis to the blob store, and lists usage from both."""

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
    redis_key,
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
)
CELLS = pl.Schema(
    {"hour": pl.String(), "tenant": pl.String(), "part": pl.Int64()}
    | {"field": pl.String(), "count": pl.Int64()}
)
ACCOUNT = TypeAdapter(UsageKey)

# Both go through an index from ARGV[1] to ARGV[2], and return the last position that they reached.
EACH_HOUR = f"""{LOCATE}
local positions = redis.call('ZRANGEBYLEX', KEYS[1], ARGV[1], ARGV[2], 'LIMIT', 0, {HOURS_AT_ONCE})
local function parse(position) return position:match('^(%S+) (%S+) ?(%d*)$') end
"""
# Gives CELLS as lines of text, which is many times quicker to read than Redis's own protocol.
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
        self._files = ArchiveFiles("usage", SCHEMA, database, store)
        self._listings = ScanPaginator(_position)

    async def page(
        self, tenant: str | None, start: datetime | None, end: datetime | None, wanted: PageRequest
    ) -> Page[tuple[UsageKey, UsageCounts]]:
        """The hours that overlap that time. With no tenant, everybody's."""
        first = hour_of(start) if start else ""
        last = hour_of(end - timedelta(microseconds=1)) if end else LAST
        scan = partial(self._scan, tenant, first, last)
        page = await self._listings.page((tenant, first, last), wanted, scan)
        rows = [
            (UsageKey(*row[:5]), +Counter(dict(zip(COUNTERS, row[5:], strict=True))))
            for row in page.items
        ]
        return Page(rows, page.next_token)

    async def oldest_day(self) -> str | None:
        """The first that Redis has anything of."""
        return await self._day_from(INDEX, "")

    async def move_day(self, day: str) -> None:
        """Moves all of a day. Many gateways may do this at once, and die at any step."""
        await self._drop_archived(day)
        while await self._day_from(INDEX, day) == day:
            part = await self._files.next_part(day)
            await self._move(part)

    async def adopt(self) -> None:
        """Takes in the files that Redis does not know of, with what it has of the same parts."""
        for part in await self._files.unlisted():
            await self._move(part)

    async def _move(self, part: DayPart) -> None:
        await self._database.eval(SEAL, 1, SEALED, *part)
        rows = await self._in_redis(INDEX, part.day, part.day + LAST)
        rows = rows.filter(part=part.number).select(SCHEMA.names())
        shards = await self._files.write(part, rows, _highest_counts)
        await self._database.eval(COMMIT, 1, manifest_key("usage"), *manifest_entry(part, shards))
        await self._drop_archived(part.day)

    async def _drop_archived(self, day: str) -> None:
        keys, low = (INDEX, manifest_key("usage")), f"[{day}"
        while last := await self._database.eval(DROP_ARCHIVED, 2, *keys, low, f"({day}{LAST}"):
            low = f"({last}"

    async def _scan(self, tenant: str | None, first: str, last: str, position: str) -> Scan:
        after = _account(position) if position else UsageKey("", "", "", "", 0)
        first, index = (
            max(first, after.hour),
            redis_key("tenant", tenant, "usage") if tenant else INDEX,
        )
        days, low = set(), first
        while (day := await self._day_from(index, low)) and day <= last:
            days.add(day)
            low = day + LAST
        # Second, since a day leaves Redis only after it is listed here.
        days |= {day for day, _ in await self._files.manifest() if first[:10] <= day <= last}
        in_order, at_once = sorted(days), NUM_SHARDS if tenant else 1
        for start in range(0, len(days), at_once):
            some = in_order[start : start + at_once]
            hours = max(first, some[0]), min(last, some[-1] + LAST)
            rows = await self._in_both(index, tenant, *hours)
            yield await asyncio.to_thread(_listed, rows, after, *hours)

    async def _in_both(self, index: str, tenant: str | None, first: str, last: str) -> pl.DataFrame:
        """Those hours from Redis, and their whole days from the files, with nothing twice."""
        live = await self._in_redis(index, first, last)
        # Second, so it lists any part that left Redis as that was being read.
        manifest = await self._files.manifest()
        parts = {
            part: shards for part, shards in manifest.items() if first[:10] <= part.day <= last
        }
        if len(live):
            name = pl.format("{} {}", pl.col("hour").dt.date(), "part")
            live = live.filter(~name.is_in([f"{day} {number}" for day, number in parts]))
        return pl.concat([live.select(SCHEMA.names()), await self._files.read(parts, tenant)])

    async def _in_redis(self, index: str, first: str, last: str) -> pl.DataFrame:
        """Rows with their parts' numbers."""
        texts: list[str] = []
        low = f"[{first}"
        while True:
            reached, text = await self._database.eval_ro(READ, 1, index, low, f"({last}!")
            if not reached:
                return await asyncio.to_thread(_rows_of, texts)
            texts.append(text)
            low = f"({reached}"

    async def _day_from(self, index: str, low: str) -> str | None:
        found = await self._database.zrangebylex(index, f"[{low}", "+", 0, 1)
        return str(found[0][:10]) if found else None


def _rows_of(texts: list[str]) -> pl.DataFrame:
    if not (text := "".join(texts).encode()):
        return SCHEMA.to_frame().with_columns(part=pl.lit(0, pl.Int64))
    cells = pl.read_csv(text, has_header=False, separator="\t", quote_char=None, schema=CELLS)
    meanings = pl.DataFrame(
        [(field, *json.loads(field)) for field in cells["field"].unique()],
        {"field": pl.String()} | NAMES | {"counter": pl.String()},
        orient="row",
    )
    return (
        cells.join(meanings, on="field")
        .group_by(*UsageKey._fields, "part")
        .agg(**{name: (pl.col("count") * (pl.col("counter") == name)).sum() for name in COUNTERS})
        .with_columns((pl.col("hour") + ":00").str.strptime(pl.Datetime("ms", "UTC"), "%FT%R"))
    )


def _highest_counts(rows: pl.DataFrame) -> pl.DataFrame:
    """Two copies of a row are the same counts at two moments, and counts only grow."""
    return rows.group_by(UsageKey._fields).max().sort(UsageKey._fields)


def _listed(rows: pl.DataFrame, after: UsageKey, first: str, last: str) -> pl.DataFrame:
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


def _position(row: Row) -> str:
    return base64.urlsafe_b64encode(ACCOUNT.dump_json(UsageKey(*row[:5]))).decode()


def _account(position: str) -> UsageKey:
    try:
        account = ACCOUNT.validate_json(base64.urlsafe_b64decode(position))
    except ValueError:
        raise invalid_page_token() from None
    if not 0 <= account.version < 2**63:
        raise invalid_page_token()
    return account
