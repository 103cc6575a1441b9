"""Usage and the audit log read the same wherever they are, and however a move ends."""

import asyncio
import itertools
import random
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta, timezone
from functools import partial
from unittest.mock import AsyncMock, Mock

import duckdb
import polars as pl
import pytest
import redis

from lorafleet.errors import CorruptDataError, InvalidRequestError
from lorafleet_store.archive import archiver, audit, files, journal, usage
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.archive.journal import AuditJournal
from lorafleet_store.audit import STREAM, AuditEvent, AuditLog
from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.garbage_collection import GarbageCollector
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.database import PageRequest, iter_pages
from lorafleet_store.tenants.usage import UsageKey, UsageLedger, add_usage, hour_of

DAY, HOUR = timedelta(days=1), timedelta(hours=1)
FIRST = datetime(2026, 1, 1, tzinfo=UTC)
TENANTS = ("t", "t.2", "007", "usage")
ROWS = [("", 0), ("a", 2), ("a", 2, True), ("a", 10), ("a@1*0.5+b@2*1", 0)]
AWKWARD = 'org/"bäse"\t\\ \n=1+1 sha256:'


class Records:
    """A fleet's records, and plain copies of all that it was given."""

    def __init__(self, store, folder):
        self.store, self.root, self.blobs = store, folder, BlobStore(str(folder))
        self.archiver = Archiver(store, self.blobs)
        self.usage, self.events = defaultdict(Counter), []
        self._numbers = itertools.count(1)

    async def use(self, time, tenants=TENANTS, rows=ROWS, base="org/base"):
        number = next(self._numbers)
        counts = Counter(requests=1, output_tokens=number)
        batch = {UsageKey(hour_of(time), t, base, *row): counts for t in tenants for row in rows}
        await UsageLedger(self.store).record("gateway", number, batch)
        for account in batch:
            self.usage[account] += counts

    async def change(self, time, tenants=TENANTS, detail=""):
        for tenant in tenants:
            fields = {"tenant": tenant, "actor": "x", "action": "y", "detail": detail}
            fields["target"] = str(next(self._numbers))
            await self.store.xadd(STREAM, fields, id=f"{int(time.timestamp()) * 1000}-*")
            self.events.append(AuditEvent(time, **fields))

    async def fill(self, days):
        for time in (FIRST + n * DAY + h * HOUR for n in range(days) for h in (0, 23)):
            await self.use(time)
            await self.change(time)

    async def check(self, size=1000, tenants=(None, "t")):
        reader = Archiver(self.store, self.blobs)
        for tenant in tenants:
            rows = [row for row in sorted(self.usage.items()) if tenant in (None, row[0].tenant)]
            assert await paged(partial(reader.usage.page, tenant, None, None), size) == rows
            events = [event for event in reversed(self.events) if tenant in (None, event.tenant)]
            assert await paged(partial(reader.audit.page, tenant), size) == events

    async def hours_in_redis(self):
        return {name.split(":")[4] for name in await self.store.keys("lorafleet:tenant:*:usage:*")}


async def paged(read, size):
    page = await read(PageRequest(size))
    items = page.items
    while page.next_token:
        page = await read(PageRequest(size, page.next_token))
        items = items + page.items
    return items


@pytest.fixture
async def records(store, tmp_path):
    return Records(store, tmp_path)


async def test_closed_days_leave_redis_and_read_the_same(records, store):
    await records.use(FIRST, base=AWKWARD)
    await records.change(FIRST, detail=AWKWARD)
    await records.fill(days=4)
    await AuditJournal(store, records.blobs).write()
    await records.archiver.archive(FIRST + 3 * DAY + HOUR)
    assert await records.hours_in_redis() == {"2026-01-04T00", "2026-01-04T23"}
    assert await store.zcard("lorafleet:usage") == 2 * len(TENANTS)
    assert await store.xlen(STREAM) == 4 * len(TENANTS)
    await records.check(size=7)

    await records.archiver.archive(FIRST + 9 * DAY)
    assert not await store.keys("lorafleet:tenant:*")
    assert (await store.xlen(STREAM), await journal.segments(records.blobs)) == (0, {})
    await records.check(size=7)


async def test_files_from_before_batch_jobs_read_as_interactive(records):
    await records.use(FIRST, rows=[("a", 2)])
    await records.archiver.archive(FIRST + 9 * DAY)
    for path in records.root.glob("usage/*/*.parquet"):
        path.write_bytes(files._encode(pl.read_parquet(path).drop("is_batch")))
    await records.use(FIRST)  # late, and so in a part that has the column
    await records.archiver.archive(FIRST + 9 * DAY)
    await records.check(size=2)


async def test_usage_in_a_transaction_is_billed_only_if_that_commits(records, store):
    await records.fill(days=1)
    await records.archiver.archive(FIRST + 9 * DAY)
    rows = {UsageKey(hour_of(FIRST), "t", "b", "a", 2, is_batch=True): Counter(requests=3)}
    async with store.pipeline() as pipe:
        await pipe.watch("job")
        await store.set("job", "taken over")
        pipe.multi()
        add_usage(pipe, rows)
        with pytest.raises(redis.WatchError):
            await pipe.execute()
        await records.check()
        add_usage(pipe, rows)
        await pipe.execute()
    records.usage |= rows
    await records.check()


async def test_a_time_range_crosses_the_boundary(records):
    await records.fill(days=3)
    await records.archiver.archive(FIRST + 2 * DAY + HOUR)
    start = datetime(2026, 1, 3, 1, 30, tzinfo=timezone(timedelta(hours=2)))
    for end, hours in [(23, ["02T23", "03T00"]), (0, ["02T23"])]:
        read = partial(records.archiver.usage.page, "t", start, FIRST + 2 * DAY + end * HOUR)
        found = [account.hour[-5:] async for account, _ in iter_pages(read)]
        assert found == [hour for hour in hours for _ in ROWS]


async def test_a_billing_tool_reads_the_files(records):
    await records.fill(days=2)
    await records.archiver.archive(FIRST + 9 * DAY)
    await records.use(FIRST)  # late
    await records.archiver.archive(FIRST + 9 * DAY)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as tool:
        query = (
            f"select tenant, sum(output_tokens) from '{records.root}/usage/*/*.parquet' group by 1"
        )
        bills = dict(tool.sql(query).fetchall())
        events = tool.sql(f"select epoch(time) from '{records.root}/audit/*/*.parquet'").fetchall()
    own = sum(counts["output_tokens"] for a, counts in records.usage.items() if a.tenant == "007")
    assert bills == dict.fromkeys(TENANTS, own)
    assert sorted(events) == [(event.time.timestamp(),) for event in records.events]


async def test_a_listing_goes_on_at_another_gateway_after_a_move(records, store):
    await records.fill(days=2)
    for kind, arguments, expected in [
        ("usage", (None, None, None), sorted(records.usage.items())),
        ("audit", (None,), records.events[::-1]),
    ]:
        items, token = [], ""
        for day in itertools.count():
            archive = getattr(Archiver(store, records.blobs), kind)
            page = await archive.page(*arguments, PageRequest(5, token))
            items, token = items + page.items, page.next_token
            await records.archiver.archive(FIRST + day * DAY)
            if not token:
                break
        assert items == expected


async def test_a_busy_hour_is_read_from_redis_once(records, store):
    await records.use(FIRST, ["t"], [("a", number) for number in range(1, 501)])
    await store.config_resetstat()
    assert len(await paged(partial(records.archiver.usage.page, "t", None, None), 10)) == 500
    assert (await store.info("commandstats"))["cmdstat_hgetall"]["calls"] < 5


async def test_a_token_shows_no_other_tenants_rows(records):
    await records.fill(days=1)
    for read in (
        partial(records.archiver.usage.page, start=None, end=None),
        records.archiver.audit.page,
    ):
        token = (await read(None, page_request=PageRequest(1))).next_token
        rest = (await read("t", page_request=PageRequest(99, token))).items
        assert {(row[0] if isinstance(row, tuple) else row).tenant for row in rest} == {"t"}
        for bad in ("é", "0-0", "9" * 18 + "-0", "bm90IGEgcm93"):
            with pytest.raises(InvalidRequestError, match="page_token"):
                await read("t", page_request=PageRequest(1, bad))


class Dying:
    """Redis or the blob store, for a gateway that dies once a budget of calls is spent."""

    def __init__(self, real, budget):
        self._real, self._budget = real, budget

    def __getattr__(self, name):
        if name in ("eval", "write", "delete") and next(self._budget) <= 0:
            raise redis.ConnectionError
        return getattr(self._real, name)


@pytest.mark.slow
async def test_a_move_may_die_at_any_write(store, tmp_path):
    for calls in itertools.count():
        await store.delete(*set(await store.keys()) - {"lorafleet:fleet"}, "none")
        records = Records(store, tmp_path / str(calls))
        await records.use(FIRST, TENANTS[:2])
        await records.change(FIRST, TENANTS[:2])
        budget = itertools.count(calls, -1)
        try:
            await Archiver(Dying(store, budget), Dying(records.blobs, budget)).archive(
                FIRST + 3 * DAY
            )
            break
        except redis.ConnectionError:
            await records.check()
        await records.use(FIRST, TENANTS[:2])  # from a gateway that was cut off
        await records.check()
        await store.delete("lorafleet:archive:lock")
        await records.archiver.archive(FIRST + 3 * DAY)
        await records.check()
        assert (await records.hours_in_redis(), await store.xlen(STREAM)) == (set(), 0)
    assert calls > 10


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
async def test_movers_and_readers_at_once(records, store, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(usage, "READ", usage.READ.replace("0, 100)", "0, 2)"))
    monkeypatch.setattr(audit, "READ", audit.READ.replace("1000)", "3)"))

    async def move(day):
        mover = Archiver(store, records.blobs)
        await asyncio.sleep(rng.random() / 50)
        await mover.usage.move_day(day)
        await mover.audit.move_day(day)

    await records.fill(days=3)
    for day in range(3):
        await records.use(FIRST + rng.randrange(3) * DAY, rng.sample(TENANTS, 2))
        movers = [move((FIRST + day * DAY).date().isoformat()) for _ in range(3)]
        await asyncio.gather(*movers, *(records.check(rng.randrange(3, 40)) for _ in range(2)))
    await records.check()


async def test_a_full_redis_is_emptied(records, store):
    await records.fill(days=2)
    await store.config_set("maxmemory", 1)
    try:
        await records.check()
        await records.archiver.archive(FIRST + 9 * DAY)
        await records.check()
    finally:
        await store.config_set("maxmemory", 0)
    assert await records.hours_in_redis() == set()


async def test_nothing_is_moved_into_another_fleets_store(records, store):
    await records.fill(days=1)
    await records.blobs.write(
        "fleet", ownership.OwnerMarker(id="another").model_dump_json().encode()
    )
    for work in (
        records.archiver.archive(FIRST + 9 * DAY),
        AuditJournal(store, records.blobs).write(),
    ):
        with pytest.raises(ownership.OwnershipError):
            await work
    assert [file.name for file in records.root.rglob("*") if file.is_file()] == ["fleet"]


async def test_an_archived_log_still_proves_ownership(records, store):
    await records.fill(days=1)
    older = {name: await store.dump(name) for name in await store.keys()}
    await records.change(FIRST + DAY)
    end = await AuditLog(store).end()
    await records.archiver.archive(FIRST + 9 * DAY)
    assert (
        (await ownership.confirm_ownership(store, records.blobs)).event
        == end
        == await AuditLog(store).end()
    )
    await records.blobs.write("uploads/x/y", b"left over")
    await store.zadd("lorafleet:garbage", {"/uploads/x": 0})
    await store.set("lorafleet:renewing", 0)
    assert await GarbageCollector(store, records.blobs).collect() == 1

    await store.flushall()
    for name, value in older.items():
        await store.restore(name, 0, value)
    with pytest.raises(ownership.OwnershipError, match="older copy"):
        await records.archiver.archive(FIRST + 9 * DAY)
    await ownership.take_ownership(store, records.blobs)
    await records.archiver.adopt()
    events = await paged(partial(records.archiver.audit.page, None), 1000)
    assert events[1:] == records.events[::-1]


async def test_a_damaged_or_missing_file_is_never_a_smaller_bill(records):
    await records.use(FIRST, ["t"])
    await records.archiver.archive(FIRST + 9 * DAY)
    (file,) = records.root.glob("usage/*/*")
    whole = file.read_bytes()
    for place in range(0, len(whole), 97):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(CorruptDataError, match="is damaged"):
            await records.check()
    file.unlink()
    with pytest.raises(CorruptDataError, match="is missing"):
        await records.check()


@pytest.mark.parametrize(
    ("running_s", "clusters", "is_migrated"),
    [(0, ["new"], False), (3600, ["new", "old"], False), (3600, ["new"], True)],
)
async def test_format_2_stays_while_its_release_may_be_serving(
    records, store, monkeypatch, running_s, clusters, is_migrated
):
    await records.fill(days=1)
    await store.hset("lorafleet:fleet", "format_version", 2)
    for cluster in clusters:
        await store.hset(f"lorafleet:placement:{cluster}:replica", "status", "")
    monkeypatch.setattr(archiver, "UPGRADE_S", archiver.UPGRADE_S - running_s)
    monkeypatch.setattr(archiver, "asyncio", Mock(sleep=AsyncMock(side_effect=InterruptedError)))
    with pytest.raises(InterruptedError):  # after one round
        await records.archiver.archive_forever("new")
    assert await store.hget("lorafleet:fleet", "format_version") == ("3" if is_migrated else "2")
    assert bool(await records.hours_in_redis()) != is_migrated
