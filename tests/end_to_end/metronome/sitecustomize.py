"""On a replica's path, this makes each step of its engine last as a larger model's would.

A model that really took so long would take the cores from the other tests. It also counts the
steps in a mapped file, which is exact at any moment. A replica's counters are up to a second old.
"""

import mmap
import os
import runpy
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path

# A module, its class, the method that runs a step, and whether a call has any work.
STEPS = {
    "lorafleet_deployments.engines.builtin.core": ("EngineCore", "step", lambda *_: True),
    "lorafleet_vllm_cpu.worker": (
        "TorchWorker",
        "execute_model",
        lambda scheduled: scheduled.total_num_scheduled_tokens,
    ),
}


def paced(step, has_work):
    least_s = float(os.environ["METRONOME_STEP_S"])
    with Path(os.environ["METRONOME_FILE"]).open("r+b") as file:
        count = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")

    def paced_step(self, *arguments, **options):
        end = time.monotonic() + least_s
        result = step(self, *arguments, **options)
        if has_work(*arguments):
            time.sleep(max(end - time.monotonic(), 0))
            count[0] += 1
        return result

    return paced_step


class Finder:
    """Waits for the import, since most processes have no engine and torch takes seconds."""

    def find_spec(self, name, path, target=None):
        if name not in STEPS:
            return None
        spec = PathFinder.find_spec(name, path)
        execute, (kind, method, has_work) = spec.loader.exec_module, STEPS[name]

        def execute_and_pace(module):
            execute(module)
            owner = getattr(module, kind)
            setattr(owner, method, paced(getattr(owner, method), has_work))

        spec.loader.exec_module = execute_and_pace
        return spec


if "METRONOME_FILE" in os.environ:
    sys.meta_path.insert(0, Finder())
    runpy.run_path(str(Path(__file__).parents[2] / "startup/sitecustomize.py"))  # which this hides
