"""The process behind `capped.run`: a job on standard input, a reply on standard output."""

import resource
import signal
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from pydantic import TypeAdapter

from lorafleet.errors import AdapterRefusedError, LorafleetError
from lorafleet_deployments.intake.capped import Reply
from lorafleet_deployments.intake.disk_cap import capped_by_the_floor
from lorafleet_deployments.intake.jobs import Job, OnBase
from lorafleet_store.base_weights import ConfigNeededError, WeightsNeededError
from lorafleet_store.scratch import needing_room


def answer(job: Job, memory_limit_bytes: int) -> Reply:
    try:
        with redirect_stdout(sys.stderr), needing_room(f"the {job.kind} step"):
            return Reply(result=job.run())
    except ConfigNeededError:
        return Reply(needs_config=True, error="The base's config.json is needed.")
    except WeightsNeededError:
        return Reply(needs_weights=True, error="The base's weights are needed.")
    except LorafleetError as error:
        return Reply(error=str(error), reason=error.reason)
    except MemoryError:
        return Reply(
            error=f"The {job.kind} step takes over {memory_limit_bytes // 2**20} MiB of memory, "
            "which is the limit. Try a smaller adapter.",
            reason=AdapterRefusedError.reason,
        )


def main(time_limit_s: int, memory_limit_bytes: int) -> None:
    # The kernel enforces both caps, so they hold in native code and after the parent's death.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(time_limit_s)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (memory_limit_bytes, memory_limit_bytes))
    job = TypeAdapter[Job](Job).validate_json(sys.stdin.buffer.read())
    if isinstance(job, OnBase):  # its parent clears that folder, even if this process is killed
        tempfile.tempdir = str(job.adapter.parent)
    with capped_by_the_floor(_folder_of(job)):
        reply = answer(job, memory_limit_bytes)
    sys.stdout.buffer.write(reply.model_dump_json().encode())


def _folder_of(job: Job) -> Path:
    """The nearest that exists to where it writes."""
    wanted = job.adapter if isinstance(job, OnBase) else job.folder
    return next(folder for folder in (wanted, *wanted.parents) if folder.is_dir())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
