"""What the gateway and routing add to a first token, and how many tokens a gateway's core streams.

Run it from the repository's root: .venv/bin/python -m benchmarks.gateway
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks import tiny_model
from benchmarks.fleet import NO_DRAFTS
from benchmarks.speed import ours
from benchmarks.speed.assets import FULL, WEIGHTS, Assets
from benchmarks.speed.report import table
from benchmarks.speed.server import Server
from lorafleet_cluster.bench.client import BenchClient
from lorafleet_cluster.bench.metrics import RunMetrics, format_spread, percentile
from lorafleet_cluster.bench.workloads import BenchRequest
from lorafleet_cluster.config import validate_config
from lorafleet_cluster.local.fleet import share_cores
from lorafleet_deployments.engines.registry import ENGINES
from lorafleet_deployments.protocol import Engine, EngineRequest
from lorafleet_store.names import DEFAULT_TENANT

PROMPT_TOKENS, NEW_TOKENS, STREAMS = 16, 512, (1, 8, 32)
PAUSE_S = 0.01  # so that a request's aftermath is not in the next one's way


def make_request(rng: random.Random, adapter: int, new_tokens: int) -> BenchRequest:
    return BenchRequest(
        adapter, rng.choices(range(tiny_model.VOCAB_SIZE), k=PROMPT_TOKENS), new_tokens
    )


async def first_tokens(engine: Engine[Any], adapter: Path, target: BenchClient, count: int) -> str:
    """One request at a time, to the same engine with and without the fleet, in turn."""
    await engine.load("a", await engine.prepare("a", adapter / WEIGHTS))
    rng, alone, through = random.Random(0), [], []
    for number in range(count):
        each = make_request(rng, 0, 1)
        request = EngineRequest(
            str(number), DEFAULT_TENANT, "a", tuple(each.prompt), each.new_tokens
        )
        start = time.perf_counter()
        async for _ in engine.generate(request):
            alone.append(1000 * (time.perf_counter() - start))
        await asyncio.sleep(PAUSE_S)
        through.append(1000 * (await target.run([each], 1))[0].first_token_s)
        await asyncio.sleep(PAUSE_S)
    await engine.close()
    rows = [
        [name, f"{median(times):.2f}", f"{percentile(times, 90):.2f}"]
        for name, times in [("The engine alone", alone), ("Through the gateway", through)]
    ]
    rows.append(["Added", f"{median(through) - median(alone):.2f}", ""])
    return table(["First token, ms", "Median", "p90"], rows)


async def streaming(server: Server, runs: int) -> str:
    """A gateway that falls behind sends several tokens in a chunk, so chunks are counted too."""

    def cpu_s() -> float:
        return sum(gateway.cpu_times()[:2])

    gateway, rng, rows = find_gateway(server), random.Random(1), []
    for streams in STREAMS:
        rates, tokens, chunks = [], [], []
        for _ in range(runs):
            requests = [make_request(rng, n % streams, NEW_TOKENS) for n in range(max(streams, 8))]
            before = cpu_s()
            answers = await server.target.run(requests, streams)
            spent = cpu_s() - before
            rates.append(RunMetrics.of(answers).tokens_per_s)
            tokens.append(sum(answer.num_tokens for answer in answers) / spent)
            chunks.append(sum(len(answer.times) for answer in answers) / spent)
        rows.append(
            [str(streams), format_spread(rates), format_spread(tokens), format_spread(chunks)]
        )
    return table(["Streams", "Tokens/s", "For each second of the gateway's CPU", "Chunks"], rows)


def find_gateway(server: Server) -> psutil.Process:
    name = "ServeReplica:lorafleet:gateway"
    return next(each for each in server.processes() if name in " ".join(each.cmdline()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=300, help="for the first token")
    parser.add_argument("--runs", type=int, default=3, help="for streaming")
    parser.add_argument("--pool", type=json.loads, default={}, help="the pool's settings, as JSON")
    flags = parser.parse_args()
    flags.pool = NO_DRAFTS | flags.pool
    with tempfile.TemporaryDirectory() as scratch:
        assets = Assets(str(tiny_model.make_model(Path(scratch, "tiny"))), Path(scratch))
        adapters = assets.adapters(FULL, max(STREAMS))
        config = validate_config({"bases": [{"model": str(assets.model), "pools": [flags.pool]}]})
        (pool,) = share_cores(config).pools
        settings = pool.engine_settings(assets.model, pool.context_for(assets.base))
        with ours.lorafleet(assets, adapters, flags.pool) as (server, _):
            loads = [make_request(random.Random(n), n, 2) for n in range(len(adapters))]
            asyncio.run(server.target.run(loads, len(loads)))
            engine = ENGINES[pool.engine].start(settings)
            print(asyncio.run(first_tokens(engine, adapters[0], server.target, flags.requests)))
            print(f"\n{asyncio.run(streaming(server, flags.runs))}")


if __name__ == "__main__":
    main()
