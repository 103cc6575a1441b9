"""One conversion, run in a process of its own so that a bad file can harm nothing else."""

import asyncio
import logging
import os
import signal
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress
from pathlib import Path

from adapter_store.records import Base, Feature, Record
from lorafleet.errors import AdapterRefusedError, LorafleetError, UnavailableError

INTAKE_VERSION = 1

MAX_UPLOAD_BYTES = 4 * 2**30
MAX_FILES = 1000
TIME_LIMIT_S = 600  # a download included
MEMORY_LIMIT_BYTES = 3 * MAX_UPLOAD_BYTES  # 16-bit tensors double in float32

WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # each thread reserves memory that counts against the cap
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",  # it keeps a cache outside the job's folder
}

logger = logging.getLogger(__name__)


class Job(Record):
    tenant: str
    base: Base
    base_tokenizer: Path  # the base's tokenizer.json
    folder: Path  # the uploaded files, or an empty folder to download `uri` into
    uri: str | None = None
    output: Path  # where the canonical file goes


class Result(Record):
    rank: int
    features: frozenset[Feature]
    warnings: tuple[str, ...]
    files: tuple[str, ...]  # the paths under the job's folder that were read
    uri: str | None  # with its revision resolved to a commit


class Reply(Record):
    """What the worker prints: a result, or why there is none."""

    result: Result | None = None
    error: str = ""
    retryable: bool = False


async def convert(job: Job) -> Result:
    """Writes the canonical file. The worker is gone by the time this ends, however it ends."""
    worker = await asyncio.create_subprocess_exec(
        # -P keeps the working directory, which may hold anything, off the import path.
        *(sys.executable, "-P", "-m", "deployments.intake.worker"),
        *(str(TIME_LIMIT_S), str(MEMORY_LIMIT_BYTES)),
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
        raise AdapterRefusedError(
            f"Taking in the adapter ran past the limit of {TIME_LIMIT_S} s. Push only the "
            "adapter's own folder, without checkpoints."
        )
    if worker.returncode != 0:
        logger.error("Intake exited with %s:\n%s", worker.returncode, log.decode(errors="replace"))
        raise LorafleetError("Intake failed unexpectedly. The fleet's log has the cause.")
    reply = Reply.model_validate_json(output)
    if reply.result is None:
        raise (UnavailableError if reply.retryable else AdapterRefusedError)(reply.error)
    return reply.result
