"""The process behind `run_job`: all of intake's work that touches a tenant's bytes.

Each job has a new one, which imports only what its kind of job needs, unless it is a fork.
"""

import os
import resource
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from lorafleet.errors import LorafleetError
from lorafleet_deployments.intake.jobs import (
    DISK_FULL_STATUS,
    MAX_BYTES,
    MAX_FILES,
    AdapterJob,
    ConvertJob,
    DownloadJob,
    ExportJob,
    IntakeJob,
    JobReply,
    JobResult,
    MergeJob,
)
from lorafleet_deployments.models.files import ConfigNeededError, WeightsNeededError
from lorafleet_deployments.runtime.subprocess import serve
from lorafleet_store.blobs.disk import spare_bytes, translate_disk_full
from lorafleet_store.blobs.hashing import digest_of
from lorafleet_store.records import Content

if TYPE_CHECKING:
    from lorafleet_store.tensors.canonical import CanonicalAdapter

# In CPU time, so that as little is written between two checks at any load.
DISK_CHECK_INTERVAL_S = 0.002
DISK_MARGIN_BYTES = 16 << 20  # what may be written between them

JOB = TypeAdapter[IntakeJob](IntakeJob)


def handle(request: bytes) -> bytes:
    """Runs a job, and returns its `JobReply` as JSON."""
    job = JOB.validate_json(request)
    if isinstance(job, AdapterJob):  # intake clears that folder, even if this process is killed
        tempfile.tempdir = str(job.adapter.parent)
    output = job.adapter if isinstance(job, AdapterJob) else job.folder
    with exit_if_disk_fills(next(path for path in (output, *output.parents) if path.is_dir())):
        reply = _reply_to(job)
    return reply.model_dump_json().encode()


def _reply_to(job: IntakeJob) -> JobReply:
    try:
        with translate_disk_full(f"the {job.kind} step"):
            return JobReply(result=_run(job))
    except ConfigNeededError:
        return JobReply(needs_config=True, error="The base's config.json is needed.")
    except WeightsNeededError:
        return JobReply(needs_weights=True, error="The base's weights are needed.")
    except LorafleetError as error:
        return JobReply(error=str(error), reason=error.reason)
    except MemoryError:
        return JobReply(is_out_of_memory=True)


def _run(job: IntakeJob) -> JobResult:
    match job:
        case DownloadJob():
            return _download(job)
        case ConvertJob():
            return _convert(job)
        case MergeJob():
            return _merge(job)
        case ExportJob():
            return _export(job)


def _download(job: DownloadJob) -> JobResult:
    from lorafleet_deployments.intake import hub

    if job.measure_only:
        uri, size_bytes = hub.measure(job.uri, job.token)
        return JobResult(uri=uri, size_bytes=size_bytes)
    return JobResult(uri=hub.download(job.uri, job.folder, job.token))


def _convert(job: ConvertJob) -> JobResult:
    from lorafleet_deployments.intake.archives import unpack
    from lorafleet_deployments.intake.convert import ConversionTarget, convert_adapter
    from lorafleet_deployments.models.weights import BaseWeights

    unpacked = unpack(job.folder, MAX_BYTES, MAX_FILES)
    target = ConversionTarget(
        tenant=job.tenant,
        base=job.base,
        tokenizer=job.tokenizer,
        weights=BaseWeights(job.base, job.base_folder),
        config=job.base_config,
        names=job.base_names,
        options=job.options,
    )
    converted = convert_adapter(job.folder, target, job.adapter)
    if converted.tokenizer:
        job.tokenizer.write_bytes(converted.tokenizer)
    shapes = converted.adapter.shapes
    return JobResult(
        content=_describe(job, converted.adapter, converted.digest),
        format=converted.format,
        modules={module: parts.get("a", (0, 0))[-2] for module, parts in shapes.items()},
        warnings=converted.warnings,
        files=converted.files,
        unpacked=unpacked,
        other_base=converted.other_base,
    )


def _merge(job: MergeJob) -> JobResult:
    from lorafleet_store.tensors.canonical import CanonicalAdapter
    from lorafleet_store.tensors.merge import MergeRecipe, write_merge

    parts = [(CanonicalAdapter(file), scale) for file, scale in job.parts]
    nonzero = [(adapter, scale) for adapter, scale in parts if scale]
    recipe = MergeRecipe.model_validate(job.recipe)
    error = write_merge(nonzero, recipe, parts[0][0].header, job.adapter)
    content = _describe(job, CanonicalAdapter(job.adapter), digest_of(job.adapter))
    return JobResult(content=content, relative_error=error)


def _export(job: ExportJob) -> JobResult:
    from lorafleet_deployments.intake.export import export
    from lorafleet_deployments.models.weights import BaseWeights
    from lorafleet_store.tensors.canonical import CanonicalAdapter

    adapter, weights = CanonicalAdapter(job.adapter), BaseWeights(job.base, job.base_folder)
    export(job.format, adapter, job.base, weights, job.tokenizer, job.folder)
    return JobResult(files=tuple(sorted(file.name for file in job.folder.iterdir())))


def _describe(job: AdapterJob, adapter: "CanonicalAdapter", digest: str) -> Content:
    """Returns the catalog's record of the canonical file that the job wrote."""
    vocab_size = adapter.vocab_size(job.base)
    return Content(
        tenant=adapter.header.tenant,
        base=job.base.id,
        digest=digest,
        size_bytes=job.adapter.stat().st_size,
        rank=adapter.rank,
        features=adapter.features(job.base),
        text=adapter.header.text,
        vocab_size=vocab_size if vocab_size > job.base.vocab_size else None,
    )


@contextmanager
def exit_if_disk_fills(folder: Path) -> Iterator[None]:
    """Ends the process with DISK_FULL_STATUS if the folder's disk nears its floor of free space.

    Libraries write a job's files, so it cannot check before each write. This takes the SIGPROF
    timer, so a job can have no limit on its CPU time.
    """

    def check(*_: object) -> None:
        if spare_bytes(folder) < DISK_MARGIN_BYTES:
            os._exit(DISK_FULL_STATUS)  # a reader would take an exception for damage to its file

    check()
    # No check can come inside one large write, so the kernel caps that.
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    if soft == resource.RLIM_INFINITY or soft > spare_bytes(folder):
        max_file_bytes = max(spare_bytes(folder), DISK_MARGIN_BYTES)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, hard))
    signal.signal(signal.SIGPROF, check)
    signal.siginterrupt(signal.SIGPROF, False)
    signal.setitimer(signal.ITIMER_PROF, DISK_CHECK_INTERVAL_S, DISK_CHECK_INTERVAL_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        check()  # so that a write which the kernel refused is reported as a full disk


if __name__ == "__main__":
    serve(handle)
