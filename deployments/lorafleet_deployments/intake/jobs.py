"""Intake's jobs, and `run_job`, which runs each in a worker process with limits."""

import asyncio
import hashlib
import logging
import os
import signal
import sys
from asyncio.subprocess import PIPE
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field

from lorafleet.errors import BY_REASON, AdapterRefusedError, LorafleetError, UnavailableError
from lorafleet_deployments.intake import sources
from lorafleet_deployments.intake.sources import MAX_BYTES
from lorafleet_store.blobs.disk import FreeSpaceError, translate_disk_full
from lorafleet_store.records import Base, Content, PushOptions, Record
from lorafleet_store.tensors.merge import MergeRecipe

if TYPE_CHECKING:
    from lorafleet_store.tensors.canonical import CanonicalAdapter


# The work that touches tenants' bytes. Each job imports what it needs once it is in its worker.


INTAKE_VERSION = 2


class JobResult(Record):
    content: Content | None = None  # of the canonical file, if the job wrote one
    format: str = ""
    modules: dict[str, int] = Field({})  # the rank of each that it changes; 0 if it has no factors
    warnings: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # the paths under the job's folder that were read
    uri: str | None = None  # with its revision resolved to a commit
    size_bytes: int = 0  # of the files there, if they were only measured
    relative_error: float = 0
    other_base: str = ""


class DownloadJob(Record):
    kind: Literal["download"] = "download"
    uri: str
    token: str | None = Field(None, repr=False)
    folder: Path
    only_measures: bool = False

    def run(self) -> JobResult:
        from lorafleet_deployments.intake import hub

        if self.only_measures:
            uri, size_bytes = hub.measure(self.uri, self.token)
            return JobResult(uri=uri, size_bytes=size_bytes)
        return JobResult(uri=hub.download(self.uri, self.folder, self.token))


class AdapterJob(Record):
    base: Base
    base_folder: Path | None = None  # a job that turns out to need it says so
    adapter: Path  # the canonical file
    tokenizer: Path  # a tokenizer.json: the base's, until an adapter's own replaces it

    def with_weights(self, base_folder: Path) -> Self:
        return self.model_copy(update={"base_folder": base_folder})

    def _describe(self, adapter: "CanonicalAdapter") -> JobResult:
        with self.adapter.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        vocab_size = adapter.vocab_size(self.base)
        content = Content(
            tenant=adapter.header.tenant,
            base=self.base.id,
            digest=digest,
            size_bytes=self.adapter.stat().st_size,
            rank=adapter.rank,
            features=adapter.features(self.base),
            text=adapter.header.text,
            vocab_size=vocab_size if vocab_size > self.base.vocab_size else None,
        )
        ranks = {module: parts.get("a", (0, 0))[-2] for module, parts in adapter.shapes.items()}
        return JobResult(content=content, modules=ranks)


class ConvertJob(AdapterJob):
    kind: Literal["convert"] = "convert"
    tenant: str
    folder: Path
    base_config: Path | None = None  # as with `base_folder`
    base_names: tuple[str, ...] = ()
    options: PushOptions = PushOptions()

    def with_config(self, base_config: Path) -> Self:
        return self.model_copy(update={"base_config": base_config})

    def run(self) -> JobResult:
        from lorafleet_deployments.intake.archives import unpack
        from lorafleet_deployments.intake.convert import ConversionTarget, convert_adapter
        from lorafleet_deployments.models.weights import BaseWeights

        unpack(self.folder, sources.MAX_BYTES, sources.MAX_FILES)
        weights = BaseWeights(self.base, self.base_folder)
        asked = (self.base_config, self.base_names, self.options)
        target = ConversionTarget(self.tenant, self.base, self.tokenizer, weights, *asked)
        reading = convert_adapter(self.folder, target, self.adapter)
        if reading.tokenizer:
            self.tokenizer.write_bytes(reading.tokenizer)
        kept = ("format", "warnings", "files", "other_base")
        found = {name: getattr(reading, name) for name in kept}
        return self._describe(reading.adapter).model_copy(update=found)


class MergeJob(AdapterJob):
    kind: Literal["merge"] = "merge"
    parts: tuple[tuple[Path, float], ...]  # the first gives its text format
    recipe: MergeRecipe

    def run(self) -> JobResult:
        from lorafleet_store.tensors.canonical import CanonicalAdapter
        from lorafleet_store.tensors.merge import write_merge

        parts = [(CanonicalAdapter(file), scale) for file, scale in self.parts]
        counted = [(adapter, scale) for adapter, scale in parts if scale]
        error = write_merge(counted, self.recipe, parts[0][0].header, self.adapter)
        return self._describe(CanonicalAdapter(self.adapter)).model_copy(
            update={"relative_error": error}
        )


class ExportJob(AdapterJob):
    kind: Literal["export"] = "export"
    format: Literal["peft", "gguf", "litert"]
    folder: Path

    def run(self) -> JobResult:
        from lorafleet_deployments.intake.export import export
        from lorafleet_deployments.models.weights import BaseWeights
        from lorafleet_store.tensors.canonical import CanonicalAdapter

        weights = BaseWeights(self.base, self.base_folder)
        export(
            self.format,
            CanonicalAdapter(self.adapter),
            self.base,
            weights,
            self.tokenizer,
            self.folder,
        )
        return JobResult(files=tuple(sorted(file.name for file in self.folder.iterdir())))


IntakeJob = DownloadJob | ConvertJob | MergeJob | ExportJob


# Runs a job in a process of its own, so that a bad file can harm nothing else.


NO_ROOM_STATUS = os.EX_CANTCREAT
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


class JobReply(Record):
    """What the worker prints: a result, or why there is none."""

    result: JobResult | None = None
    needs_config: bool = False
    needs_weights: bool = False
    error: str = ""
    reason: str = ""


async def run_job(
    job: IntakeJob, base_folder: Fetch | None = None, base_config: Fetch | None = None
) -> JobResult:
    """Few jobs need the base's weights or its config.json, so each is fetched only for those."""
    reply = await _run_worker(job)
    if reply.needs_config and base_config and isinstance(job, ConvertJob):
        job = job.with_config(await base_config())
        reply = await _run_worker(job)
    if reply.needs_weights and base_folder and isinstance(job, ConvertJob | ExportJob):
        reply = await _run_worker(job.with_weights(await base_folder()))
    if reply.result is None:
        raise BY_REASON.get(reply.reason, LorafleetError)(reply.error)
    return reply.result


async def _run_worker(job: IntakeJob) -> JobReply:
    """The worker is gone by the time this ends, however it ends."""
    time_limit_s = MERGE_TIME_LIMIT_S if isinstance(job, MergeJob) else TIME_LIMIT_S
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
        if isinstance(job, DownloadJob):  # the hub's client waits out a rate limit, and any silence
            raise UnavailableError(
                f"The hub did not give the files within {time_limit_s} s. Try again, or download "
                "them yourself and push the folder."
            )
        raise AdapterRefusedError(
            f"The {job.kind} step ran past the limit of {time_limit_s} s. Try a smaller adapter."
        )
    if worker.returncode == NO_ROOM_STATUS:
        with translate_disk_full(f"the {job.kind} step"):
            raise FreeSpaceError
    if worker.returncode != 0:
        logger.error("Intake exited with %s:\n%s", worker.returncode, log.decode(errors="replace"))
        raise LorafleetError("Intake failed unexpectedly. The fleet's log has the cause.")
    return JobReply.model_validate_json(output)
