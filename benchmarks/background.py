"""One replica's time to first token and throughput, with and without background work.

It has no gateway, so a first token is quicker than a fleet's and the ratios are harder to meet.
Run it from the repository's root: .venv/bin/python -m benchmarks.background [--model tiny]
"""

import argparse
import asyncio
import itertools
import json
import random
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import fmean, median

from benchmarks import tiny_model
from benchmarks.fleet import NO_DRAFTS
from benchmarks.speed.assets import FULL, WEIGHTS, Assets
from benchmarks.speed.report import table
from lorafleet_cluster.bench.metrics import percentile
from lorafleet_cluster.config import DEFAULT_MODEL, validate_config
from lorafleet_cluster.local.fleet import share_cores
from lorafleet_cluster.scheduling.view import background_depth
from lorafleet_deployments.engines.registry import ENGINES
from lorafleet_deployments.protocol import EngineRequest
from lorafleet_deployments.replica.adapter_cache import AdapterCache
from lorafleet_deployments.replica.reporting import LoadTracker
from lorafleet_deployments.replica.requests import RequestRunner
from lorafleet_deployments.runtime.tracing import Tracing
from lorafleet_store.blobs.store import BlobStore, tenant_area
from lorafleet_store.names import DEFAULT_TENANT
from lorafleet_store.records import Content

NUM_ADAPTERS, ROWS_PER_ADAPTER, ROW_PROMPT, ROW_ANSWER = 4, 100, 32, 32
PROBE_PROMPT, PROBE_ANSWER = 16, 4


class Traffic:
    """Sends one tenant's requests to a replica."""

    def __init__(self, runner: RequestRunner, contents: list[Content], token_ids: range) -> None:
        self._runner, self._contents, self._token_ids = runner, contents, token_ids
        self._rng, self._ids = random.Random(0), itertools.count()

    async def answer(self, adapter: int, prompt: int, length: int, is_background: bool) -> float:
        """Run a request to its end, and return the seconds until its first message."""
        content = self._contents[adapter]
        ids = tuple(self._rng.choices(self._token_ids, k=prompt))
        name = str(next(self._ids))
        request = EngineRequest(
            name, DEFAULT_TENANT, content.digest, ids, length, is_background=is_background
        )
        start = time.perf_counter()
        times = [time.perf_counter() async for _ in self._runner.generate(request, content, "")]
        return times[0] - start

    async def job(self, num_rows: int, concurrency: int, is_background: bool) -> float:
        """Answer rows in order of adapter, and return their output tokens a second."""
        rows, start = iter(range(num_rows)), time.perf_counter()

        async def work() -> None:
            for row in rows:
                adapter = 1 + row // ROWS_PER_ADAPTER % (NUM_ADAPTERS - 1)
                await self.answer(adapter, ROW_PROMPT, ROW_ANSWER, is_background)

        await asyncio.gather(*(work() for _ in range(concurrency)))
        return num_rows * ROW_ANSWER / (time.perf_counter() - start)

    @asynccontextmanager
    async def probing(self, gap_s: float) -> AsyncIterator[list[float]]:
        """Send short interactive requests during the block, and yield their first tokens' ms."""

        async def probe() -> None:
            while True:
                await asyncio.sleep(self._rng.uniform(0, 2 * gap_s))
                waits.append(1000 * await self.answer(0, PROBE_PROMPT, PROBE_ANSWER, False))

        waits: list[float] = []
        probing = asyncio.create_task(probe())
        yield waits
        probing.cancel()
        await asyncio.wait([probing])


async def compare(traffic: Traffic, depth: int, flags: argparse.Namespace) -> str:
    await asyncio.gather(*(traffic.answer(n, 8, 2, False) for n in range(NUM_ADAPTERS)))
    loads = {
        "None": None,
        "Interactive rows, with no probes": (False, 1e9),
        "Background rows, with no probes": (True, 1e9),
        "Background rows": (True, flags.gap),
    }
    waits: dict[str, list[float]] = {name: [] for name in loads}
    rates: dict[str, list[float]] = {name: [] for name in loads}
    for _, (name, load) in itertools.product(range(flags.rounds), loads.items()):
        async with traffic.probing(load[1] if load else 0.05) as found:
            if load:
                rates[name].append(await traffic.job(flags.rows, depth, is_background=load[0]))
            else:
                await asyncio.sleep(1.5)
        waits[name] += found
    rows = [
        [
            name,
            f"{fmean(rates[name]):,.0f}" if rates[name] else "",
            *(f"{f(ms):.1f}" if ms else "" for f in (median, lambda ms: percentile(ms, 90))),
            str(len(ms)),
        ]
        for name, ms in waits.items()
    ]
    return table(["Load", "Its tokens/s", "First token, ms", "p90", "Probes"], rows)


async def measure(assets: Assets, scratch: Path, flags: argparse.Namespace) -> str:
    base = {"model": str(assets.model), "pools": [NO_DRAFTS | flags.pool]}
    (pool,) = share_cores(validate_config({"bases": [base]})).pools
    blobs, contents = BlobStore(str(scratch / "blobs")), []
    for file in (folder / WEIGHTS for folder in assets.adapters(FULL, NUM_ADAPTERS)):
        digest, size = await blobs.put(tenant_area(DEFAULT_TENANT), file), file.stat().st_size
        contents.append(
            Content(tenant=DEFAULT_TENANT, base="", digest=digest, size_bytes=size, rank=FULL.rank)
        )
    settings = pool.engine_settings(assets.model, pool.context_for(assets.base))
    engine = await asyncio.to_thread(ENGINES[pool.engine].start, settings)
    try:
        cache = AdapterCache(
            engine,
            blobs,
            scratch,
            host_bytes=pool.host_bytes,
            disk_bytes=pool.disk_cache,
            on_change=lambda: None,
        )
        load, tracing = LoadTracker(lambda: None), Tracing("replica", "")
        runner = RequestRunner("", engine, cache, load, tracing, quantization="")
        traffic = Traffic(runner, contents, assets.token_ids)
        return await compare(traffic, background_depth(engine.limits), flags)
    finally:
        await engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a base, or tiny")
    parser.add_argument("--rows", type=int, default=192, help="of each load, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gap", type=float, default=0.5, help="mean seconds between probes")
    parser.add_argument("--pool", type=json.loads, default={}, help="the pool's settings, as JSON")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        model = tiny_model.make_model(scratch / "tiny") if flags.model == "tiny" else flags.model
        print(asyncio.run(measure(Assets(str(model), scratch), scratch, flags)))


if __name__ == "__main__":
    main()
