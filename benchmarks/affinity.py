"""Our routing against least-loaded on two real replicas, and what the simulator predicts for each.

Run it from the repository's root: .venv/bin/python -m benchmarks.affinity
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import lorafleet
from benchmarks.fleet import LORAFLEET, NO_DRAFTS, Fleet, serving
from benchmarks.speed.assets import FULL, Assets
from lorafleet_cluster.config import DEFAULT_MODEL
from lorafleet_cluster.simulator.fleet import PoolSpec
from lorafleet_cluster.simulator.fleet import SimulatedFleet as SimulatedFleet
from lorafleet_cluster.simulator.hardware import HardwareModel, StepModel, TransferModel
from lorafleet_cluster.simulator.routers import LEAST_LOADED, OURS, RoutingPolicy
from lorafleet_cluster.simulator.workload import WorkloadRequest
from lorafleet_deployments.engines.builtin.kernels.cpu.backend import CpuKernels
from lorafleet_store.fleet.placement import Tier

NAMES, RANK = [f"a{index}" for index in range(32)], FULL.rank
REPLICAS, SLOTS, CACHED, CLIENTS = 2, 4, 10, 16
CACHE_BYTES = CACHED * 20_000_000
NUM_WARM_UP, NUM_MEASURED = 48, 320
POLICIES = {
    "Ours": (OURS, LORAFLEET),
    "Least loaded": (LEAST_LOADED, (sys.executable, "-m", "benchmarks.least_loaded")),
}
# Requests, and the tokens in each one's prompt and answer. None is like the measured traffic.
STEP_TOKENS = CpuKernels.step_tokens
PROBES = [(REPLICAS, 1, 40), (8 * REPLICAS, 1, 30), (2 * REPLICAS, STEP_TOKENS, 1)]
PROBE_ROUNDS = 4  # one takes a second, in which a shared machine's speed can vary by a third


@dataclass(frozen=True)
class Run:
    tokens_per_s: float
    slot_loads: int
    fetches: int


def traffic(seed: int, count: int) -> list[WorkloadRequest]:
    rng, zipf = random.Random(seed), [1 / n for n in range(1, len(NAMES) + 1)]
    names = rng.choices(NAMES, zipf, k=count)
    return [WorkloadRequest(name, rng.randint(8, 40), rng.randint(8, 32), RANK) for name in names]


def send(
    fleet: Fleet, requests: Sequence[WorkloadRequest], clients: int
) -> tuple[float, dict[str, int]]:
    """Send the requests. Return the seconds taken, and how far the replicas' counters moved."""

    async def client_loop(client: lorafleet.AsyncClient) -> None:
        for each in unsent:
            prompt = random.choices(range(100, 10_000), k=each.prompt_tokens)
            model = client.model(each.adapter or "")
            await model.complete(prompt, max_tokens=each.output_tokens, ignore_eos=True, top_k=1)

    async def totals(client: lorafleet.AsyncClient) -> dict[str, int]:
        while True:
            replicas = (await client.status()).pools[0].replicas
            if not any(replica.requests for replica in replicas):  # their last reports are in
                return {n: sum(r.counters[n] for r in replicas) for n in replicas[0].counters}

    async def measure() -> tuple[float, dict[str, int]]:
        async with lorafleet.AsyncClient(fleet.address, fleet.key) as client:
            before, start = await totals(client), time.perf_counter()
            await asyncio.gather(*(client_loop(client) for _ in range(clients)))
            seconds, after = time.perf_counter() - start, await totals(client)
        return seconds, {name: after[name] - before[name] for name in after}

    unsent = iter(requests)
    return asyncio.run(measure())


def measure_hardware(fleet: Fleet) -> HardwareModel:
    """Fit a hardware model, with both replicas at work since they share cores with the gateway."""
    with lorafleet.Client(fleet.address, fleet.key) as client:
        held = {a.model for replica in client.status().pools[0].replicas for a in replica.adapters}
        cold = [name for name in reversed(NAMES) if f"{name}@1" not in held][:3]
        moves = []
        for name in cold:
            start = time.perf_counter()
            client.model(name).warm()
            moves.append(time.perf_counter() - start)
        for name in NAMES[:SLOTS]:
            client.model(name).warm(REPLICAS)
        size_bytes = client.model(NAMES[0]).get().versions[-1].size_bytes

    amounts, seconds = [], []
    for count, prompt, output in PROBES * PROBE_ROUNDS:
        names = itertools.islice(itertools.cycle(NAMES[:SLOTS]), count)
        elapsed, moved = send(
            fleet, [WorkloadRequest(name, prompt, output) for name in names], count
        )
        amounts.append([moved["steps"], count * (prompt + output - 1), count * (output - 1)])
        seconds.append(REPLICAS * elapsed)
    fixed_s, token_s, decode_s = np.linalg.lstsq(amounts, seconds)[0].clip(min=0).tolist()
    # Fetching and packing have no core to themselves here, so they take the engine's time.
    half = TransferModel(fixed_s=statistics.median(moves) / 2, stalls=True)
    return HardwareModel(
        step=StepModel(tokens=STEP_TOKENS, fixed_s=fixed_s, token_s=token_s, decode_s=decode_s),
        fetch=half,
        prepare=half,
        load=TransferModel(),
        requests=64,
        rank_kv_tokens=0,
        rank_bytes=size_bytes / RANK,
        host_bytes=CACHE_BYTES,
        disk_bytes=CACHE_BYTES,
    )


def compare(fleet: Fleet, policy: RoutingPolicy, seed: int) -> tuple[Run, Run]:
    """A real run, and its prediction from probes that came before it."""
    hardware = measure_hardware(fleet)
    warm_up, measured = traffic(1000 + seed, NUM_WARM_UP), traffic(seed, NUM_MEASURED)
    send(fleet, warm_up, CLIENTS)
    seconds, moved = send(fleet, measured, CLIENTS)
    model = SimulatedFleet(hardware, [PoolSpec(REPLICAS, SLOTS)], policy, gateways=1)
    model.run(warm_up, clients=CLIENTS)
    results = model.run(measured, clients=CLIENTS)
    return (
        Run(moved["output_tokens"] / seconds, moved["slot_loads"], moved["disk_loads"]),
        Run(results.output_tokens_per_s, results.loads[Tier.SLOT], results.loads[Tier.DISK]),
    )


def row(label: str, runs: list[tuple[Run, Run]]) -> str:
    cells = [label]
    for figure in ("tokens_per_s", "slot_loads", "fetches"):
        real, predicted = ([getattr(run[side], figure) for run in runs] for side in (0, 1))
        errors = ", ".join(f"{p / r - 1:+.0%}" for r, p in zip(real, predicted, strict=True))
        cells += [f"{statistics.mean(real):.0f}", f"{statistics.mean(predicted):.0f} ({errors})"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    seeds = range(1, parser.parse_args().runs + 1)
    pool = NO_DRAFTS | {"replicas": REPLICAS, "slots": SLOTS, "host_cache": CACHE_BYTES}
    config = {"bases": [{"model": DEFAULT_MODEL, "pools": [pool | {"disk_cache": CACHE_BYTES}]}]}

    with tempfile.TemporaryDirectory() as scratch:
        folders = Assets(DEFAULT_MODEL, Path(scratch)).adapters(FULL, len(NAMES))
        (file := Path(scratch, "fleet.json")).write_text(json.dumps(config))
        print("| Routing | Tokens/s | Predicted | Slot loads | Predicted | Fetches | Predicted |")
        print("|---|---|---|---|---|---|---|")
        for label, (policy, program) in POLICIES.items():
            with serving(Path(scratch, "data"), ["--config", str(file)], program) as fleet:
                with lorafleet.Client(fleet.address, fleet.key) as client:
                    for name in set(NAMES) - {adapter.name for adapter in client.adapters()}:
                        client.model(name).push(folders[NAMES.index(name)])
                send(fleet, traffic(0, NUM_WARM_UP), CLIENTS)  # memory is slow at its first use
                print(row(label, [compare(fleet, policy, seed) for seed in seeds]), flush=True)


if __name__ == "__main__":
    main()
