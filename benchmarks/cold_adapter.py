"""What loading an adapter from a replica's disk costs its request, and the streams beside it.

Run it from the repository's root: .venv/bin/python -m benchmarks.cold_adapter
"""

import argparse
import asyncio
import os
import random
from collections import defaultdict
from dataclasses import dataclass
from itertools import cycle, pairwise
from pathlib import Path
from statistics import median

from benchmarks.fleet import NO_DRAFTS
from benchmarks.speed import ours
from benchmarks.speed.assets import FULL, WEIGHTS, WORK, Assets
from benchmarks.speed.report import table
from lorafleet.errors import LorafleetError
from lorafleet_cluster.bench.client import BenchClient, TimedCompletion
from lorafleet_cluster.bench.metrics import format_spread
from lorafleet_cluster.bench.workloads import BenchRequest
from lorafleet_cluster.config import DEFAULT_MODEL

NUM_COLD = 8  # adapters, which take turns in the one place that the streams leave in memory
LOADED, CACHED, UNCACHED = "Loaded", "On disk, in the page cache", "On disk alone"


@dataclass(frozen=True)
class LoadTiming:
    first_token_s: float
    usual_gap_s: float  # in the other streams
    longest_gap_s: float  # of theirs, from the request to its first token

    @classmethod
    def of(cls, probe: TimedCompletion, streams: list[TimedCompletion]) -> "LoadTiming":
        start, end = probe.sent, probe.times[0]
        if any(stream.times[0] > start or stream.times[-1] < end for stream in streams):
            raise LorafleetError("The other streams did not span the load. Raise --stream-tokens.")
        gaps = [pair for stream in streams for pair in pairwise(stream.times)]
        during = [b - a for a, b in gaps if b > start and a < end]
        usual = [b - a for a, b in gaps if b <= start or a >= end]
        return cls(probe.first_token_s, median(usual or [0]), max(during, default=0))


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def measure(
    target: BenchClient, token_ids: range, cache: Path, length: int, flags: argparse.Namespace
) -> dict[str, list[LoadTiming]]:
    def make_request(adapter: int, prompt_tokens: int, new_tokens: int) -> BenchRequest:
        return BenchRequest(adapter, rng.choices(token_ids, k=prompt_tokens), new_tokens)

    async def stream() -> list[TimedCompletion]:
        requests = [
            make_request(NUM_COLD + n, 4, flags.stream_tokens) for n in range(flags.streams)
        ]
        return await target.run(requests, flags.streams)

    async def trial(adapter: int, tier: str) -> LoadTiming:
        streaming = asyncio.create_task(stream())
        await asyncio.sleep(lead_s * rng.uniform(1, 1.2))  # at any point of a step
        (probe,) = await target.run([make_request(adapter, length, 1)], 1)
        if probe.tier != tier:
            raise LorafleetError(f"An adapter was found in the tier {probe.tier}, not {tier}.")
        return LoadTiming.of(probe, await streaming)

    rng, trials, turns = random.Random(0), defaultdict(list), cycle(range(NUM_COLD))
    await target.run([make_request(n, 4, 1) for n in range(NUM_COLD)], 1)  # brings them to the disk
    await stream()
    lead_s = max((s.times[len(s.times) // 3] - s.sent for s in await stream()), default=0)
    for _ in range(flags.trials):
        for case in (UNCACHED, CACHED):
            adapter = next(turns)
            if case == UNCACHED:
                drop_from_page_cache(cache)
            else:
                read_into_page_cache(cache)
            trials[case].append(await trial(adapter, "disk"))
        trials[LOADED].append(await trial(adapter, "slot"))
    return trials


def read_into_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.safetensors"):
        path.read_bytes()


def report(trials: dict[str, list[LoadTiming]]) -> str:
    rows, loaded_s = [], median(trial.first_token_s for trial in trials[LOADED])
    for case in (LOADED, CACHED, UNCACHED):
        firsts = [trial.first_token_s for trial in trials[case]]
        row = [case, format_spread([1000 * first for first in firsts])]
        row.append("" if case == LOADED else f"{1000 * (median(firsts) - loaded_s):.1f}")
        if beside := [trial for trial in trials[case] if trial.usual_gap_s]:
            row.append(format_spread([1000 * trial.usual_gap_s for trial in beside]))
            row.append(format_spread([trial.longest_gap_s / trial.usual_gap_s for trial in beside]))
        rows.append([*row, "", ""])
    headings = ["First token, ms", "Added, ms", "Others' usual gap, ms", "Longest over usual"]
    return table(["The adapter is", *headings], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--work", type=Path, default=WORK, help="where adapters are kept between runs")
    add("--trials", type=int, default=9)
    add("--streams", type=int, default=8, help="beside the request, each with its own adapter")
    add("--stream-tokens", type=int, default=48)
    add("--prompt-tokens", type=int, nargs="+", default=[8, 64], help="a table for each")
    flags = parser.parse_args()
    assets = Assets(flags.model, flags.work)
    adapters = assets.adapters(FULL, NUM_COLD + flags.streams)
    size = (adapters[0] / WEIGHTS).stat().st_size
    pool = NO_DRAFTS | {"host_cache": (flags.streams + 1) * size}
    with ours.lorafleet(assets, adapters, pool) as (server, data_dir):
        for length in flags.prompt_tokens:
            trials = measure(server.target, assets.token_ids, data_dir / "cache", length, flags)
            print(
                f"\nAn adapter of {size / 1e6:.1f} MB and a prompt of {length} "
                f"tokens, beside {flags.streams} streams.\n\n{report(asyncio.run(trials))}",
                flush=True,
            )


if __name__ == "__main__":
    main()
