"""Makes each step of a replica's engine last as a larger model's would.

A model that really took so long would take the cores from the other tests. It also counts the
steps in a mapped file, which is exact at any moment. A replica's counters are up to a second old.
"""

import mmap
import os
import time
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


def environment(file, step_s):
    """Return the `env` of a pool whose steps take `step_s` at least, and are counted in `file`."""
    file.write_bytes(bytes(8))
    path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "METRONOME_FILE": str(file),
        "METRONOME_STEP_S": str(step_s),
    }


def step_counter(file):
    """Return a sequence whose only item is the number of steps so far."""
    with file.open("r+b") as opened:
        return memoryview(mmap.mmap(opened.fileno(), 0)).cast("Q")


def pace_engine(module):
    """`sitecustomize.py` calls this in a process that has that environment."""
    class_name, method, has_work = STEPS[module.__name__]
    owner = getattr(module, class_name)
    step = getattr(owner, method)
    least_s = float(os.environ["METRONOME_STEP_S"])
    count = step_counter(Path(os.environ["METRONOME_FILE"]))

    def paced_step(self, *arguments, **options):
        end = time.monotonic() + least_s
        result = step(self, *arguments, **options)
        if has_work(*arguments):
            time.sleep(max(end - time.monotonic(), 0))
            count[0] += 1
        return result

    setattr(owner, method, paced_step)
