"""Redis's memory over a year of usage and audit events, and the time to read them back.

The clock is simulated. Redis, the ledger, the journal, the archiver and the blob store are real.
Run it from the repository's root: .venv/bin/python -m benchmarks.archive
"""

import asyncio
import random
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from lorafleet_cluster.local.redis_server import find_redis, running_redis
from lorafleet_store import database
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.archive.journal import AuditJournal
from lorafleet_store.audit import STREAM
from lorafleet_store.backup.snapshot import take_snapshot
from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.catalog.versions import StagedVersion, Versions
from lorafleet_store.database import Page, PageRequest, iter_pages
from lorafleet_store.records import Content, Origin
from lorafleet_store.tenants.tenants import Tenant, Tenants
from lorafleet_store.tenants.usage import UsageCounts, UsageKey, UsageLedger, hour_of

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = ("customer-support", "summaries", "sql-assistant")
EVENTS_A_DAY = 10  # of each tenant
HOUR, MONTH = timedelta(hours=1), timedelta(days=30)


class UsageGenerator:
    def __init__(self, store: database.Database, blobs: BlobStore, num_tenants: int) -> None:
        self.store, self.blobs = store, blobs
        self.tenants = [f"tenant-{number:05}" for number in range(num_tenants)]
        self.billed: Counter[str] = Counter()  # the first tenant's output tokens, by hour
        self._rng = random.Random(0)
        self._counts = [self._some_counts() for _ in range(100_000)]
        self._num_batches = 0

    async def open(self) -> None:
        for tenant in self.tenants:
            await Tenants(self.store).create(Tenant(name=tenant), "benchmark")
            for name in ADAPTERS:
                digest = self._rng.randbytes(32).hex()
                content = Content(tenant=tenant, base=BASE, digest=digest, size_bytes=1, rank=16)
                staged = StagedVersion(content, Origin(files={}, intake_version=1), blobs={})
                await Versions(self.store).add(name, staged, "benchmark")
        await ownership.confirm_ownership(self.store, self.blobs)

    async def work(self, now: datetime) -> None:
        """An hour in which every adapter is used."""
        hour = hour_of(now)
        accounts = [UsageKey(hour, t, BASE, name, 1) for t in self.tenants for name in ADAPTERS]
        counts = self._rng.choices(self._counts, k=len(accounts))
        await self.record(dict(zip(accounts, counts, strict=True)))
        self.billed[hour] = sum(each["output_tokens"] for each in counts[: len(ADAPTERS)])

        event = {"action": "alias.set", "target": ADAPTERS[0], "detail": "1 -> 1 (90%) + 2 (10%)"}
        async with self.store.pipeline(transaction=False) as pipe:
            tenants = self._rng.choices(self.tenants, k=len(self.tenants) * EVENTS_A_DAY // 24)
            for number, tenant in enumerate(tenants):
                fields = event | {"tenant": tenant, "actor": f"{tenant}/0123456789ab"}
                pipe.xadd(STREAM, fields, id=f"{int(now.timestamp()) * 1000 + number}-0")
            await pipe.execute()

    async def record(self, batch: dict[UsageKey, UsageCounts]) -> None:
        self._num_batches += 1
        await UsageLedger(self.store).record("gateway", self._num_batches, batch)

    def _some_counts(self) -> UsageCounts:
        requests = int(self._rng.lognormvariate(3, 2)) + 1
        prompt, output = (int(requests * self._rng.uniform(20, most)) for most in (2000, 500))
        return Counter(requests=requests, prompt_tokens=prompt, output_tokens=output)


async def listed(name: str, read: Callable[[PageRequest], Awaitable[Page[Any]]]) -> list[Any]:
    start = time.perf_counter()
    rows = [row async for row in iter_pages(read)]
    print(f"| {name} | {len(rows):,} | {time.perf_counter() - start:.2f} |")
    return rows


async def longest_command_ms(store: database.Database, work: Awaitable[object]) -> float:
    await store.slowlog_reset()
    await work
    return float(max((each["duration"] for each in await store.slowlog_get(-1)), default=0) / 1000)


async def measure(generator: UsageGenerator, days: int) -> None:
    store, blobs = generator.store, generator.blobs
    archiver, journal = Archiver(store, blobs), AuditJournal(store, blobs)
    now = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=1)
    empty, peak = (await store.info("memory"))["used_memory"], 0
    print("| Day | Redis's peak, MB | With no archive (extrapolated), MB |\n|---|---|---|")
    for day in range(1, days + 1):
        for _ in range(24):
            await generator.work(now)
            await journal.write()
            await archiver.archive(now)
            now += HOUR
        memory = await store.info("memory")
        peak = memory["used_memory_peak"]
        if day == 1:
            daily = memory["used_memory"] - empty
        if day in (1, 7, days) or day % 60 == 0:
            print(f"| {day} | {peak / 1e6:,.0f} | {(empty + day * daily) / 1e6:,.0f} |", flush=True)

    print("\n| Listing, by a gateway that has read nothing | Rows | Seconds |\n|---|---|---|")
    first, fresh = generator.tenants[0], partial(Archiver, store, blobs)
    for name, start in [("month", now - MONTH), ("whole usage", None)]:
        rows = await listed(f"One tenant's {name}", partial(fresh().usage.page, first, start, None))
        expected = sum(
            n for hour, n in generator.billed.items() if not start or hour >= hour_of(start)
        )
        assert sum(counts["output_tokens"] for _, counts in rows) == expected
    await listed("One tenant's whole audit log", partial(fresh().audit.page, first))
    for name, start in [("in Redis", now - 24 * HOUR), ("archived", now - 48 * HOUR)]:
        read = partial(fresh().usage.page, None, start, start + 24 * HOUR)
        await listed(f"Everybody's day, {name}", read)

    backup_ms = await longest_command_ms(store, take_snapshot(store))
    move_ms = await longest_command_ms(store, archiver.archive(now + 2 * HOUR))
    for size in (2000, 20_000):
        tenant, counts = f"busy-{size}", Counter(requests=1, prompt_tokens=1, output_tokens=1)
        await generator.record(
            {UsageKey(hour_of(now), tenant, BASE, "a", n): counts for n in range(size)}
        )
        await listed("One tenant's one hour", partial(fresh().usage.page, tenant, now, None))

    print(f"\nRedis's longest command: {backup_ms:.0f} ms in a backup, {move_ms:.0f} ms in a move.")
    sizes = [size for kind in ("usage", "audit") for size in (await blobs.sizes(kind)).values()]
    print(f"The archive: {len(sizes):,} files, {sum(sizes) / 1e6:,.0f} MB.")


async def run(folder: Path, tenants: int, days: int) -> None:
    with running_redis(find_redis(), folder / "redis", folder / "redis.sock") as url:
        async with await database.connect(url) as store:
            await store.config_set("appendonly", "no")  # a year's log would only slow the run
            await store.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", 10_000)
            generator = UsageGenerator(store, BlobStore(str(folder / "blobs")), tenants)
            await generator.open()
            await measure(generator, days)


def main(
    tenants: Annotated[int, typer.Option(min=1)] = 2000,
    days: Annotated[int, typer.Option(min=3)] = 365,
) -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        asyncio.run(run(Path(folder), tenants, days))


if __name__ == "__main__":
    typer.run(main)
