"""Runs a job in a process of its own, so that a bad file can harm nothing else."""

import asyncio
import logging
import os
import signal
import sys
from asyncio.subprocess import PIPE
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from lorafleet.errors import BY_REASON, AdapterRefusedError, LorafleetError, UnavailableError
from lorafleet_deployments.intake.disk_cap import NO_ROOM_STATUS
from lorafleet_deployments.intake.jobs import Convert, Download, Export, Job, Merge, Result
from lorafleet_deployments.intake.listing import MAX_BYTES
from lorafleet_store.free_space import FloorError
from lorafleet_store.records import Record
from lorafleet_store.scratch import needing_room

TIME_LIMIT_S = 600
MERGE_TIME_LIMIT_S = 3600  # TIES and DARE go through every weight that an adapter changes
MEMORY_LIMIT_BYTES = 3 * MAX_BYTES  # 16-bit tensors double in float32

WORKER_ENVIRONMENT = {
    # Each thread reserves memory that counts against the cap.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",  # it keeps a cache outside the job's folder
}

Fetch = Callable[[], Awaitable[Path]]

logger = logging.getLogger(__name__)


class Reply(Record):
    """What the worker prints: a result, or why there is none."""

    result: Result | None = None
    needs_config: bool = False
    needs_weights: bool = False
    error: str = ""
    reason: str = ""


async def run(
    job: Job, base_folder: Fetch | None = None, base_config: Fetch | None = None
) -> Result:
    """Few jobs need the base's weights or its config.json, so each is fetched only for those."""
    reply = await _run_worker(job)
    if reply.needs_config and base_config and isinstance(job, Convert):
        job = job.with_config(await base_config())
        reply = await _run_worker(job)
    if reply.needs_weights and base_folder and isinstance(job, Convert | Export):
        reply = await _run_worker(job.with_weights(await base_folder()))
    if reply.result is None:
        raise BY_REASON.get(reply.reason, LorafleetError)(reply.error)
    return reply.result


async def _run_worker(job: Job) -> Reply:
    """The worker is gone by the time this ends, however it ends."""
    time_limit_s = MERGE_TIME_LIMIT_S if isinstance(job, Merge) else TIME_LIMIT_S
    worker = await asyncio.create_subprocess_exec(
        # -P keeps the working directory, which may hold anything, off the import path.
        *(sys.executable, "-P", "-m", "lorafleet_deployments.intake.worker"),
        *(str(time_limit_s), str(MEMORY_LIMIT_BYTES)),
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        env=os.environ | WORKER_ENVIRONMENT,
    )
    try:
        output, log = await worker.communicate(job.model_dump_json().encode())
    finally:
        with suppress(ProcessLookupError):
            worker.kill()
        await worker.wait()

    if worker.returncode == -signal.SIGALRM:
        if isinstance(job, Download):  # the hub's client waits out a rate limit, and any silence
            raise UnavailableError(
                f"The hub did not give the files within {time_limit_s} s. Try again, or download "
                "them yourself and push the folder."
            )
        raise AdapterRefusedError(
            f"The {job.kind} step ran past the limit of {time_limit_s} s. Try a smaller adapter."
        )
    if worker.returncode == NO_ROOM_STATUS:
        with needing_room(f"the {job.kind} step"):
            raise FloorError
    if worker.returncode != 0:
        logger.error("Intake exited with %s:\n%s", worker.returncode, log.decode(errors="replace"))
        raise LorafleetError("Intake failed unexpectedly. The fleet's log has the cause.")
    return Reply.model_validate_json(output)
