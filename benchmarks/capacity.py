"""Simulated capacity of 16 replicas: our scheduler beside other systems' routing, each tuned.

Run it from the repository's root, with the Azure conversation trace:
.venv/bin/python -m benchmarks.capacity AzureLLMInferenceTrace_conv.csv results.json
"""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.capacity_search import TUNING_SEED, Setting, WarmedFleet, retune, tune
from benchmarks.peers import PEERS
from lorafleet_cluster.simulator.fleet import PoolSpec
from lorafleet_cluster.simulator.routers import OURS, RoutingPolicy
from lorafleet_cluster.simulator.workload import SyntheticWorkload, read_lengths

REPLICAS = 16
WORKLOADS = {
    "zipf": SyntheticWorkload(),
    "zipf, bursts": SyntheticWorkload(burstiness=4),
    "shift": SyntheticWorkload(shift_every=8000),
    "shift, bursts": SyntheticWorkload(shift_every=8000, burstiness=4),
    "uniform": SyntheticWorkload(skew=0),
    "uniform, bursts": SyntheticWorkload(skew=0, burstiness=4),
}
FEWER = ("zipf", "shift, bursts", "uniform")
CELLS = [(16, name) for name in WORKLOADS] + [(n, name) for n in (8, 32, 64) for name in FEWER]
AT_EVERY_SIZE = ("llm-d residency", "Dynamo", "Ray with host")  # the rest run at 16 slots
# Replicas, by their largest rank. Each has the adapter memory of 16 slots of rank 64.
SPLITS = [{16: 6, 64: 10}, {32: 9, 64: 7}, {16: 4, 32: 5, 64: 7}, {16: 5, 32: 4, 64: 7}]


class Benchmark:
    """It keeps each result in a file, so a run that is stopped can go on."""

    def __init__(self, trace: Path, file: Path, seeds: Sequence[int]) -> None:
        self._lengths, self._file, self._seeds = read_lengths(trace), file, seeds
        self._known: dict[str, Any] = json.loads(file.read_text()) if file.exists() else {}
        self._last: dict[str, tuple[Setting, float]] = {}  # where a peer's next search starts

    def ours(self, slots: int, workload: str) -> list[float]:
        key, pools = f"{slots} {workload}: ours", [PoolSpec(REPLICAS, slots)]
        return self._measure(key, workload, pools, lambda: OURS, self._guess(slots, workload))

    def peer(self, name: str, slots: int, workload: str) -> list[float]:
        key, pools, peer = f"{slots} {workload}: {name}", [PoolSpec(REPLICAS, slots)], PEERS[name]
        guess = self._guess(slots, workload)
        start, ratio = self._last.get(name, (peer.start, 0.8))
        trial = partial(self._trial, workload, pools, TUNING_SEED)
        setting, rate = self._once(f"{key}, tuned", lambda: tune(peer, start, ratio * guess, trial))
        self._last[name] = tuple(setting), rate / guess or ratio
        again = partial(retune, peer, tuple(setting), rate or guess, trial)
        setting, rate = self._once(f"{key}, retuned", again)
        key = f"{key} {list(setting)}"
        return self._measure(key, workload, pools, lambda: peer.policy(setting), rate or guess)

    def rank_classes(self, workload: str) -> tuple[dict[int, int], list[float]]:
        """The split that is best on the tuning seed, and its capacity."""

        def pools(split: dict[int, int]) -> list[PoolSpec]:
            return [PoolSpec(count, 16 * 64 // rank, rank) for rank, count in split.items()]

        def tuned(split: dict[int, int]) -> Any:
            trial = partial(self._trial, workload, pools(split), TUNING_SEED, OURS, guess)
            return self._once(f"{split} {workload}, tuned", lambda: trial().capacity())

        guess = self._guess(32, workload)
        best = max(SPLITS, key=tuned)
        key = f"{best} {workload}"
        return best, self._measure(key, workload, pools(best), lambda: OURS, tuned(best))

    def _guess(self, slots: int, workload: str) -> Any:
        trial = partial(self._trial, workload, [PoolSpec(REPLICAS, slots)], TUNING_SEED, OURS)
        rough = 30 * slots**0.55 * (1 if WORKLOADS[workload].skew else 0.7)
        return self._once(f"{slots} {workload}: guess", lambda: trial(rough).capacity())

    def _measure(
        self,
        key: str,
        workload: str,
        pools: list[PoolSpec],
        policy: Callable[[], RoutingPolicy],
        rate: float,
    ) -> list[float]:
        def capacity(seed: int) -> float:
            return self._trial(workload, pools, seed, policy(), rate).capacity()

        return [self._once(f"{key}, seed {seed}", partial(capacity, seed)) for seed in self._seeds]

    def _trial(
        self, name: str, pools: list[PoolSpec], seed: int, policy: RoutingPolicy, rate: float
    ) -> WarmedFleet:
        return WarmedFleet(
            replace(WORKLOADS[name], lengths=self._lengths), pools, policy, seed, rate
        )

    def _once(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
            self._file.write_text(json.dumps(self._known, indent=1))
        return self._known[key]


def say_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("results", type=Path, help="delete it after a change to the code")
    parser.add_argument("--seeds", type=int, default=2, help="how many held-out seeds")
    parser.add_argument("--all", action="store_true", help="run every peer at every size")
    arguments = parser.parse_args()
    seeds = [TUNING_SEED + 1 + number for number in range(arguments.seeds)]
    benchmark = Benchmark(arguments.trace, arguments.results, seeds)

    print("Simulated requests a second.\n")
    say_row("Slots", "Workload", "Ours", *PEERS, "Ours / best")
    say_row(*["---"] * (len(PEERS) + 4))
    for slots, workload in CELLS:
        ours = fmean(benchmark.ours(slots, workload))
        names = PEERS if arguments.all or slots == 16 else AT_EVERY_SIZE
        peers = {name: fmean(benchmark.peer(name, slots, workload)) for name in names}
        cells = [round(peers[name]) if name in peers else "" for name in PEERS]
        say_row(slots, workload, round(ours), *cells, f"{ours / max(peers.values()):.2f}")

    print()
    say_row("Workload", "Replicas by largest rank", "Capacity", "Gain on one pool")
    say_row(*["---"] * 4)
    for workload in FEWER:
        split, rates = benchmark.rank_classes(workload)
        gain = fmean(rates) / fmean(benchmark.ours(16, workload)) - 1
        say_row(workload, split, round(fmean(rates)), f"{gain:+.0%}")


if __name__ == "__main__":
    main()
