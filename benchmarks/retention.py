"""Whether a training run of 10,000 steps leaves the catalog and the blob store any larger.

Each step stores a small blob, commits its version as a push does, and is billed for one request.
Run it from the repository's root: .venv/bin/python -m benchmarks.retention
"""

import asyncio
import statistics
import tempfile
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

from lorafleet_cluster.local.redis_server import find_redis, running_redis
from lorafleet_store import database
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.garbage_collection import (
    GRACE_S,
    PERIOD_S,
    BlobLeases,
    GarbageCollector,
)
from lorafleet_store.blobs.hashing import digest_of
from lorafleet_store.blobs.store import BlobStore, tenant_area
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.versions import StagedVersion, Versions
from lorafleet_store.records import Content, Origin, Retention
from lorafleet_store.tenants.tenants import Tenant, Tenants
from lorafleet_store.tenants.usage import UsageKey, UsageLedger, hour_of

STEPS, ROWS_AT, TIMED = 10_000, (100, 1_000, 10_000), 50
RULE = Retention(keep_last=5)


class Run:
    def __init__(self, store: database.Database, folder: Path) -> None:
        self.store, self.blobs = store, BlobStore(str(folder / "blobs"))
        self.leases, self.file = BlobLeases(store), folder / "weights"
        self.commit_s: list[float] = []

    async def step(self, number: int) -> None:
        self.file.write_text(f"{number:1000}")
        digest = digest_of(self.file)
        await self.leases.reserve("t", [digest])
        await self.blobs.put(tenant_area("t"), self.file, digest)
        content = Content(tenant="t", base="b", digest=digest, size_bytes=1000, rank=16)
        origin = Origin(files={}, intake_version=1, from_memory=True)
        staged = StagedVersion(content, origin, {digest: 1000}, labels={"step": str(number)})
        start = time.perf_counter()
        await Versions(self.store).add("policy", staged, "benchmark", retention=RULE)
        self.commit_s.append(time.perf_counter() - start)
        row = UsageKey(hour_of(datetime.now(UTC)), "t", "b", "policy", number)
        counts = Counter(requests=1, prompt_tokens=1, output_tokens=1)
        await UsageLedger(self.store).record("gateway", number, {row: counts})

    async def report(self, when: str) -> None:
        start = time.perf_counter()
        adapter = await Catalog(self.store).adapter("t", "policy")
        listing_s = time.perf_counter() - start
        assert adapter
        sizes: Counter[bool] = Counter()
        async for key in self.store.scan_iter():
            is_record = "usage" in key or "audit" in key
            sizes[is_record] += await self.store.memory_usage(key, samples=0) or 0
        cells = (
            when,
            len(adapter.versions),
            f"{1e3 * statistics.median(self.commit_s[-TIMED:]):.1f}",
            f"{1e3 * listing_s:.1f}",
            f"{len(await self.blobs.sizes(tenant_area('t'))):,}",
            f"{sizes[False] / 1e3:,.0f}",
            f"{sizes[True] / 1e3:,.0f}",
        )
        print("|", " | ".join(map(str, cells)), "|")


async def measure(store: database.Database, folder: Path) -> None:
    await store.config_set("appendfsync", "no")  # the disk's speed is not the question
    await Tenants(store).create(Tenant(name="t"), "benchmark")
    run = Run(store, folder)
    await ownership.confirm_ownership(store, run.blobs)
    loops = run.leases.renew_forever(), GarbageCollector(store, run.blobs).collect_forever()
    background = [asyncio.create_task(loop) for loop in loops]

    print("| After | Versions | Commit, ms | Listing, ms | Blobs | Catalog, kB | Records, kB |")
    print("|---|---|---|---|---|---|---|")
    for number in range(1, STEPS + 1):
        await run.step(number)
        if number in ROWS_AT:
            await run.report(f"{number:,} steps")
    await asyncio.sleep(GRACE_S + 5 * PERIOD_S)
    await Archiver(store, run.blobs).archive(datetime.now(UTC) + timedelta(days=3))
    await run.report("Collecting and archiving")
    for task in background:
        task.cancel()


async def main() -> None:
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as name,
        running_redis(find_redis(), folder := Path(name), folder / "redis.sock") as url,
    ):
        async with await database.connect(url) as store:
            await measure(store, folder)


if __name__ == "__main__":
    asyncio.run(main())
