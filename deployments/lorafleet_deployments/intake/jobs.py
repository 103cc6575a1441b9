"""Intake's jobs, and `run_job`, which runs each in a new process with limits.

Thus a bad file can harm nothing else. `worker.py` does the work. Every worker imports this module,
so keep its imports light.
"""

import logging
import os
import tempfile
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import IO, Any, Literal, NoReturn

from pydantic import Field

from lorafleet.errors import BY_REASON, AdapterRefusedError, LorafleetError, UnavailableError
from lorafleet_deployments.runtime.fork_server import ForkServer
from lorafleet_deployments.runtime.subprocess import WorkerExitedError, WorkerProcess
from lorafleet_store.blobs.disk import FreeSpaceError, translate_disk_full
from lorafleet_store.records import Base, Content, PushOptions, Record

logger = logging.getLogger(__name__)

INTAKE_VERSION = 2  # recorded with each version that intake makes

MAX_BYTES = 4 * 2**30  # of all the files of a push, also once unpacked
MAX_FILES = 1000
TIME_LIMIT_S = 600
MERGE_TIME_LIMIT_S = 3600  # TIES and DARE go through every weight that an adapter changes
MEMORY_LIMIT_BYTES = 3 * MAX_BYTES  # 16-bit tensors double in float32

DISK_FULL_STATUS = os.EX_CANTCREAT
WORKER_ENVIRONMENT = {
    # Each thread reserves memory that counts against the limit.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",  # it keeps a cache outside the job's folder
}


class DownloadJob(Record):
    """Downloads an adapter from the hub into `folder`, or only finds its commit and size."""

    kind: Literal["download"] = "download"
    uri: str
    token: str | None = Field(None, repr=False)
    folder: Path
    measure_only: bool = False


class AdapterJob(Record):
    """The fields of every job that reads or writes a canonical file."""

    base: Base
    base_folder: Path | None = None  # a job that turns out to need it replies `needs_weights`
    adapter: Path  # the canonical file
    tokenizer: Path  # a tokenizer.json: the base's, until an adapter's own replaces it


class ConvertJob(AdapterJob):
    """Converts the pushed files in `folder` to a canonical file."""

    kind: Literal["convert"] = "convert"
    tenant: str
    folder: Path
    base_config: Path | None = None  # a job that turns out to need it replies `needs_config`
    base_names: tuple[str, ...] = ()
    options: PushOptions = PushOptions()


class MergeJob(AdapterJob):
    """Merges scaled canonical files into one."""

    kind: Literal["merge"] = "merge"
    parts: tuple[tuple[Path, float], ...]  # the first gives the result its text format
    recipe: dict[str, Any]  # the fields of a MergeRecipe, whose module imports NumPy


class ExportJob(AdapterJob):
    """Writes a canonical file into `folder`, in a format that other programs load."""

    kind: Literal["export"] = "export"
    format: Literal["peft", "gguf", "litert"]
    folder: Path


IntakeJob = DownloadJob | ConvertJob | MergeJob | ExportJob


class JobResult(Record):
    """What a job found or made. Each kind of job sets the fields that apply to it."""

    content: Content | None = None  # of the canonical file, if the job wrote one
    format: str = ""  # that the adapter was pushed in
    modules: dict[str, int] = Field({})  # the rank of each that it changes; 0 if it has no factors
    warnings: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # the paths under the job's folder that were read or exported
    unpacked: dict[str, str] = Field({})  # the digest of each file that it took out of an archive
    other_base: str = ""  # how the base that it was trained on differs
    uri: str | None = None  # of a download, with its revision resolved to a commit
    size_bytes: int = 0  # of a download that was only measured
    relative_error: float = 0  # of a merge


class JobReply(Record):
    """A worker's reply: a result, or why there is none."""

    result: JobResult | None = None
    needs_config: bool = False
    needs_weights: bool = False
    is_out_of_memory: bool = False
    error: str = ""
    reason: str = ""


FetchPath = Callable[[], Awaitable[Path]]


def start_fork_server() -> ForkServer:
    """Starts a server from which `run_job` can have its workers without waiting for Python."""
    module = "lorafleet_deployments.intake.forked_worker"
    return ForkServer(module, MEMORY_LIMIT_BYTES, os.environ | WORKER_ENVIRONMENT)


async def run_job(
    job: IntakeJob,
    base_folder: FetchPath | None = None,
    base_config: FetchPath | None = None,
    fork_server: ForkServer | None = None,
) -> JobResult:
    """Runs a job in a worker process, and returns its result or raises its error.

    Few jobs need the base's weights or its config.json. So each is fetched only when a worker
    asks for it, and the job then starts again.
    """
    reply = await _run_worker(job, fork_server)
    if reply.needs_config and base_config:
        job = job.model_copy(update={"base_config": await base_config()})
        reply = await _run_worker(job, fork_server)
    if reply.needs_weights and base_folder:
        job = job.model_copy(update={"base_folder": await base_folder()})
        reply = await _run_worker(job, fork_server)
    if reply.is_out_of_memory:
        raise AdapterRefusedError(
            f"The {job.kind} step takes over {MEMORY_LIMIT_BYTES // 2**20} MiB of memory, "
            "which is the limit. Try a smaller adapter."
        )
    if reply.result is None:
        raise BY_REASON.get(reply.reason, LorafleetError)(reply.error)
    return reply.result


async def _run_worker(job: IntakeJob, fork_server: ForkServer | None) -> JobReply:
    """Returns a new worker's reply. The worker is gone when this ends, even by cancellation."""
    import asyncio  # which the workers need not import

    def call_once() -> bytes:
        with closing(worker):
            return worker.call(job.model_dump_json().encode(), wall_s=_time_limit_s(job))

    module, environment = "lorafleet_deployments.intake.worker", os.environ | WORKER_ENVIRONMENT
    # A job may take an hour, so it holds none of the event loop's few threads.
    with tempfile.TemporaryFile() as log, ThreadPoolExecutor(1, "intake-job") as thread:
        if fork_server:
            worker = fork_server.fork(log)
        else:
            worker = WorkerProcess(module, MEMORY_LIMIT_BYTES, environment, log)
        call = asyncio.wrap_future(thread.submit(call_once))
        try:
            return JobReply.model_validate_json(await asyncio.shield(call))
        except WorkerExitedError as exited:
            _raise_for_exit(job, exited, log)
        finally:
            worker.kill()
            await asyncio.gather(call, return_exceptions=True)


def _time_limit_s(job: IntakeJob) -> int:
    return MERGE_TIME_LIMIT_S if isinstance(job, MergeJob) else TIME_LIMIT_S


def _raise_for_exit(job: IntakeJob, exited: WorkerExitedError, log: IO[bytes]) -> NoReturn:
    if exited.is_over_wall_limit:
        limit = f"{_time_limit_s(job)} s"
        if isinstance(job, DownloadJob):  # the hub's client waits out a rate limit, and any silence
            raise UnavailableError(
                f"The hub did not give the files within {limit}. Try again, or download them "
                "yourself and push the folder."
            )
        raise AdapterRefusedError(
            f"The {job.kind} step ran past the limit of {limit}. Try a smaller adapter."
        )
    if exited.status == DISK_FULL_STATUS:
        with translate_disk_full(f"the {job.kind} step"):
            raise FreeSpaceError
    log.seek(0)
    logger.error("Intake exited with %s:\n%s", exited.status, log.read().decode(errors="replace"))
    raise LorafleetError("Intake failed unexpectedly. The fleet's log has the cause.")
