"""How long a fleet takes to start, and what each of its processes then takes of memory and CPU.

Run it from the repository's root: .venv/bin/python -m benchmarks.footprint [FLAGS OF `serve`]
"""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import psutil

import lorafleet
from benchmarks.fleet import Fleet, serving
from benchmarks.resource_usage import MIB, kind_of
from benchmarks.speed.report import table

IDLE_S, STREAMED_TOKENS = 20, 400


def by_kind(fleet: Fleet, measure: Callable[[psutil.Process], float]) -> dict[str, float]:
    root = psutil.Process(fleet.pid)
    totals: dict[str, float] = defaultdict(float)
    for process in [root, *root.children(recursive=True)]:
        totals[kind_of(process)] += measure(process)
    return totals


def cpu_percent(fleet: Fleet, work: Callable[[], object]) -> dict[str, float]:
    """Return the percentage of one core that each kind of process takes during `work`."""

    def cpu_s(process: psutil.Process) -> float:
        return sum(process.cpu_times()[:2])

    before, start = by_kind(fleet, cpu_s), time.perf_counter()
    work()
    after, elapsed = by_kind(fleet, cpu_s), time.perf_counter() - start
    return {kind: 100 * (after[kind] - before[kind]) / elapsed for kind in after}


def footprint(fleet: Fleet) -> str:
    with lorafleet.Client(fleet.address, fleet.key) as client:
        model = client.model(client.bases()[0].id)
        model.complete([100], max_tokens=1)
        parts = model.stream_complete([100], max_tokens=STREAMED_TOKENS, ignore_eos=True)
        streaming = cpu_percent(fleet, lambda: list(parts))
    idle = cpu_percent(fleet, lambda: time.sleep(IDLE_S))
    memory = by_kind(fleet, lambda process: process.memory_full_info().pss / MIB)
    for column in (memory, idle, streaming):
        column["All"] = sum(column.values())
    rows = [[k, f"{memory[k]:,.0f}", f"{idle[k]:.1f}", f"{streaming[k]:.1f}"] for k in memory]
    return table(["Process", "PSS, MiB", "Idle, % of a core", "With one stream"], rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for is_first in (True, False):  # the first start fills the caches
            start = time.perf_counter()
            with serving(Path(scratch), sys.argv[1:]) as fleet:
                print(f"Ready in {time.perf_counter() - start:.1f} s")
                if not is_first:
                    print(footprint(fleet))


if __name__ == "__main__":
    main()
