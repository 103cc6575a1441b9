"""Ends a worker that nears its disk's floor. Libraries write its files, so it cannot ask first."""

import os
import resource
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from pydantic import TypeAdapter

from lorafleet.errors import AdapterRefusedError, LorafleetError
from lorafleet_deployments.intake.jobs import NO_ROOM_STATUS, AdapterJob, IntakeJob, JobReply
from lorafleet_deployments.models.weights import ConfigNeededError, WeightsNeededError
from lorafleet_store.blobs.disk import spare_bytes, translate_disk_full

PERIOD_S = 0.002  # of its own CPU time, so that as little is written between checks at any load
MARGIN_BYTES = 16 << 20  # what may be written between them


@contextmanager
def capped_by_the_floor(folder: Path) -> Iterator[None]:
    def check(*_: object) -> None:
        if spare_bytes(folder) < MARGIN_BYTES:
            os._exit(NO_ROOM_STATUS)  # a reader would take an exception for damage to its file

    check()
    # No check can come inside one large write, so the kernel caps that.
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    if soft == resource.RLIM_INFINITY or soft > spare_bytes(folder):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max(spare_bytes(folder), MARGIN_BYTES), hard))
    signal.signal(signal.SIGPROF, check)
    signal.siginterrupt(signal.SIGPROF, False)
    signal.setitimer(signal.ITIMER_PROF, PERIOD_S, PERIOD_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        check()  # so that a write which the kernel refused is put down to the floor


# The process behind `capped.run`: a job on standard input, a reply on standard output.


def answer(job: IntakeJob, memory_limit_bytes: int) -> JobReply:
    try:
        with redirect_stdout(sys.stderr), translate_disk_full(f"the {job.kind} step"):
            return JobReply(result=job.run())
    except ConfigNeededError:
        return JobReply(needs_config=True, error="The base's config.json is needed.")
    except WeightsNeededError:
        return JobReply(needs_weights=True, error="The base's weights are needed.")
    except LorafleetError as error:
        return JobReply(error=str(error), reason=error.reason)
    except MemoryError:
        return JobReply(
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
    job = TypeAdapter[IntakeJob](IntakeJob).validate_json(sys.stdin.buffer.read())
    if isinstance(job, AdapterJob):  # its parent clears that folder, even if this process is killed
        tempfile.tempdir = str(job.adapter.parent)
    with capped_by_the_floor(_folder_of(job)):
        reply = answer(job, memory_limit_bytes)
    sys.stdout.buffer.write(reply.model_dump_json().encode())


def _folder_of(job: IntakeJob) -> Path:
    """The nearest that exists to where it writes."""
    wanted = job.adapter if isinstance(job, AdapterJob) else job.folder
    return next(folder for folder in (wanted, *wanted.parents) if folder.is_dir())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
