"""How much a burst of adapter loads stalls vLLM's decoding, with and without pacing.

Run it from the repository's root: .venv/bin/python -m benchmarks.load_stall
"""

import argparse
import asyncio
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lorafleet_cluster.config import DEFAULT_MODEL
from lorafleet_cluster.environment import NO_TELEMETRY
from lorafleet_deployments.engines.vllm.engine import VllmEngine
from lorafleet_deployments.engines.vllm.load_throttle import LoadThrottle
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_deployments.models import files
from lorafleet_deployments.models.describe import linear_modules
from lorafleet_deployments.protocol import EngineRequest, EngineSettings
from lorafleet_store.tensors import canonical
from lorafleet_store.tensors.module_update import ModuleUpdate

NUM_STREAMS, NUM_LOADS, RANK, QUIET_STEPS, CONTEXT_LENGTH = 4, 16, 16, 12, 2048
PROMPT = tuple(range(100, 132))
RUNNING = "running"


class Unpaced(LoadThrottle):
    """Every load goes to vLLM as soon as it is asked for."""

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[None]:
        yield


@dataclass(frozen=True)
class Burst:
    """In seconds."""

    quiet_gap: float  # between a stream's tokens, just before the burst
    gaps: list[float]  # the same, during it
    duration: float


def write_adapter(model: Path, file: Path) -> None:
    random = np.random.default_rng(0)
    updates = {
        path: ModuleUpdate(
            a=random.normal(0, 0.01, (RANK, module.shape[1])).astype(np.float32),
            b=random.normal(0, 0.01, (module.shape[0], RANK)).astype(np.float32),
        )
        for path, module in linear_modules(model).items()
    }
    header = canonical.CanonicalHeader(tenant="default", base_fingerprint="")
    canonical.write_canonical(header, updates.items(), file)


async def measure(engine: VllmEngine, folders: dict[str, Path]) -> Burst:
    async def decode(times: list[float]) -> None:
        request = EngineRequest("stream", "default", RUNNING, PROMPT, CONTEXT_LENGTH - len(PROMPT))
        async with aclosing(engine.generate(request)) as outputs:
            async for output in outputs:
                times += [time.perf_counter()] * len(output.tokens)
                arrived.set()
        raise RuntimeError("A stream filled its context before the loads had ended.")

    async def wait_for_tokens(count: int) -> None:
        target = len(times) + count
        while len(times) < target:
            arrived.clear()
            await arrived.wait()

    arrived = asyncio.Event()
    times: list[float] = []  # of one stream, since all advance in the same steps
    async with asyncio.TaskGroup() as group:
        streams = [group.create_task(decode([] if n else times)) for n in range(NUM_STREAMS)]
        await wait_for_tokens(QUIET_STEPS)
        num_quiet, start = len(times), time.perf_counter()
        await asyncio.gather(*itertools.starmap(engine.load, folders.items()))
        duration = time.perf_counter() - start
        await wait_for_tokens(1)  # which ends the last gap
        for stream in streams:
            stream.cancel()
    for digest in folders:
        await engine.unload(digest)
    gaps = np.diff(times).tolist()
    return Burst(statistics.median(gaps[: num_quiet - 1]), gaps[num_quiet - 1 :], duration)


def summary(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def report(bursts: dict[str, list[Burst]]) -> None:
    quiet_gap = statistics.median(burst.quiet_gap for runs in bursts.values() for burst in runs)
    unpaced = statistics.median(burst.duration for burst in bursts["Unpaced"])
    print(f"A quiet gap is {quiet_gap * 1000:.0f} ms. Unpaced, the loads take {unpaced:.2f} s.")
    print("| Loads | Longest gap / quiet gap | Token rate / quiet rate | Time to load / unpaced |")
    print("|---|---|---|---|")
    for label, runs in bursts.items():
        longest = summary([max(run.gaps) / run.quiet_gap for run in runs])
        rate = summary([run.quiet_gap / statistics.mean(run.gaps) for run in runs])
        duration = summary([run.duration / unpaced for run in runs])
        print(f"| {label} | {longest} | {rate} | {duration} |")


async def compare(settings: EngineSettings, file: Path, num_runs: int) -> dict[str, list[Burst]]:
    engine = await asyncio.to_thread(VllmEngine, settings)
    try:
        await engine.load(RUNNING, await engine.prepare(RUNNING, file))
        folders = {f"a{n}": await engine.prepare(f"a{n}", file) for n in range(NUM_LOADS)}
        await measure(engine, folders)  # warms up
        pacers = {"Unpaced": Unpaced(lambda: True), "Paced": engine._load_throttle}
        bursts: dict[str, list[Burst]] = {label: [] for label in pacers}
        for _, label in itertools.product(range(num_runs), pacers):
            engine._load_throttle = pacers[label]
            bursts[label].append(await measure(engine, folders))
        return bursts
    finally:
        await engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", choices=HARDWARE, default="cpu")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    os.environ.update(NO_TELEMETRY)
    if arguments.device == "cpu":
        os.environ["LORAFLEET_VLLM_CPU"] = "1"  # the tests' platform plugin

    settings = EngineSettings(
        model=files.locate_model(arguments.model)[0],
        device=arguments.device,
        dtype=HARDWARE[arguments.device].dtypes[0],
        slots=NUM_LOADS + 1,
        max_rank=RANK,
        context_length=CONTEXT_LENGTH,
        threads=1,  # which leaves a core for reading the streams
    )
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "adapter_model.safetensors")
        write_adapter(settings.model, file)
        report(asyncio.run(compare(settings, file, arguments.runs)))


if __name__ == "__main__":
    main()
