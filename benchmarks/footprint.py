"""How long a fleet of two replicas takes to start, and how much memory it then holds.

Run it from the repository's root: .venv/bin/python -m benchmarks.footprint
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import lorafleet
from benchmarks.fleet import Fleet, serving

EXAMPLES = sorted(Path("examples/adapters").iterdir())


def memory(fleet: Fleet) -> str:
    root = psutil.Process(fleet.pid)
    processes = [root, *root.children(recursive=True)]
    total = sum(process.memory_full_info().pss for process in processes)
    return f"{total / 2**30:.2f} GiB (PSS) in {len(processes)} processes"


def work(fleet: Fleet) -> None:
    with lorafleet.Client(fleet.address, fleet.key) as client, ThreadPoolExecutor(32) as pool:
        names = [client.model(folder.name).push(folder).name for folder in EXAMPLES]
        models = [client.model(names[index % len(names)]) for index in range(32)]
        list(pool.map(lambda m: m.complete([100] * 64, max_tokens=64, ignore_eos=True), models))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for label in ("First start, which fills the caches", "Second start"):
            start = time.perf_counter()
            with serving(Path(scratch), ["--replicas", "2"]) as fleet:
                print(f"{label}: ready in {time.perf_counter() - start:.0f} s; {memory(fleet)}")
                work(fleet)
                print(f"  after 32 requests at once: {memory(fleet)}")


if __name__ == "__main__":
    main()
