"""The deployment that turns a push or a merge into a version's blobs, and a version into files."""

import asyncio
import logging
import sys
import textwrap
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lorafleet.errors import AdapterRefusedError, LorafleetError
from lorafleet_deployments.config import BaseSource, Storage
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.intake.base_files import BaseFileCache
from lorafleet_deployments.intake.handover import (
    FILES_AT_ONCE,
    KnownDigests,
    PushSource,
    RemoteSource,
    SpooledSource,
    UploadedSource,
    is_own_scratch,
)
from lorafleet_deployments.intake.jobs import (
    INTAKE_VERSION,
    ConvertJob,
    DownloadJob,
    ExportJob,
    JobResult,
    MergeJob,
    run_job,
    start_fork_server,
)
from lorafleet_deployments.intake.sources import BUCKET_SCHEMES, BucketReader
from lorafleet_deployments.runtime import identity, logs
from lorafleet_deployments.runtime.streams import run_together
from lorafleet_store import database
from lorafleet_store.blobs.disk import remove_abandoned_scratch, scratch_folder, translate_disk_full
from lorafleet_store.blobs.garbage_collection import BlobLeases, unreferenced_blobs
from lorafleet_store.blobs.store import BASES, tenant_area
from lorafleet_store.blobs.writeback import writing_back
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.storage_quota import StorageQuota, StorageReservation
from lorafleet_store.catalog.versions import StagedVersion, Versions
from lorafleet_store.fleet.capabilities import Capabilities, why_no_pool_serves
from lorafleet_store.records import Base, Content, Origin, PushOptions, Version
from lorafleet_store.tensors import mix
from lorafleet_store.tensors.merge import MergeRecipe

logger = logging.getLogger(__name__)

MAX_CONCURRENT_JOBS = 3  # each is a process that may use a core and gigabytes
MAX_JOBS_PER_TENANT = 2
MAX_INHERITED_LENGTH = 1000  # of the `other_base` that a merge inherits


@dataclass(frozen=True)
class PushDestination:
    """The tenant and the base that a new version is for."""

    share: Share
    base: Base
    pools: dict[str, Capabilities]  # the base's, by name
    base_names: tuple[str, ...]  # its source, and then the hub names that it is known by
    options: PushOptions
    reservation: StorageReservation | None = None  # the gateway's, if the tenant has a quota

    @property
    def tenant(self) -> str:
        return self.share.tenant


class Intake:
    """Converts, merges and exports adapters. Tenants share its few job slots by weight."""

    async def __init__(  # type: ignore[misc]
        self, storage: Storage, sources: Sequence[tuple[BaseSource, str | None]]
    ) -> None:
        logs.configure("intake", identity.replica_id())
        with logs.logging_failed_start():
            self._redis = redis = await database.connect(storage.redis_url)
            self._blobs = storage.open_blobs()
        self._blob_leases = BlobLeases(redis)
        self._storage_quota = StorageQuota(redis)
        self._renewing = asyncio.create_task(self._blob_leases.renew_forever())
        self._buckets = BucketReader(storage.blob_store, storage.blob_options)
        self._bases = BaseFileCache(sources, Catalog(redis), self._blobs, storage.hashes_dir)
        self._job_slots = FairSemaphore(MAX_CONCURRENT_JOBS, MAX_JOBS_PER_TENANT)
        # Elsewhere, system libraries may not survive a fork.
        self._fork_server = start_fork_server() if sys.platform == "linux" else None
        remove_abandoned_scratch()
        logging.getLogger("ray.serve").addFilter(_should_log)

    async def check_health(self) -> None:
        """Serve calls this every few seconds."""
        if self._fork_server:
            self._fork_server.replace_if_dead()

    async def can_take(self, spool: Path) -> bool:
        """Whether a push may come as a `SpooledSource` in this folder of a gateway's."""
        return is_own_scratch(spool)

    async def push(self, to: PushDestination, source: PushSource) -> StagedVersion:
        """Converts an adapter and stores its blobs. Returns a version for the gateway to commit."""
        try:
            async with self._job_folder(to.share) as scratch:
                return await self._convert(to, source, scratch)
        finally:
            if isinstance(source, UploadedSource):
                await self._blobs.discard(source.area, source.files.values())

    async def merge(
        self, to: PushDestination, terms: Sequence[mix.MixTerm], recipe: MergeRecipe
    ) -> tuple[StagedVersion, float]:
        """Merges versions and stores the result. Returns it with the merge's relative error."""
        async with self._job_folder(to.share) as scratch:
            parts = tuple((scratch / version.content.digest, scale) for version, scale in terms)
            for file, _ in parts:
                await self._blobs.fetch(tenant_area(to.tenant), file.name, file)
            job = MergeJob(**self._job_fields(to.base, scratch), parts=parts, recipe=dict(recipe))
            result = await self._run(job)

            content, other_base = _check_servable(to, result), _inherited_other_base(terms)
            blobs = await self._store(to, content, other_base, {content.digest: job.adapter})
        # An adapter's own tokenizer must outlive the version that it came with.
        for digest in _own_tokenizer(content, to.base):
            blobs[digest] = terms[0].version.blobs[digest]
        description = f"{mix.mix_label(terms)}: {recipe}"
        origin = Origin(files={}, intake_version=INTAKE_VERSION, recipe=description)
        staged = StagedVersion(content, origin, blobs, (), other_base, to.options.labels)
        return staged, result.relative_error

    async def export(
        self,
        share: Share,
        version: Version,
        base: Base,
        format: Literal["peft", "gguf", "litert"],
        area: str,
    ) -> dict[str, str]:
        """Writes a version's files to that area of the blob store. Returns each path's digest."""
        content = version.content
        async with self._job_folder(share) as scratch:
            job = ExportJob(
                **self._job_fields(base, scratch), format=format, folder=scratch / "files"
            )
            await self._blobs.fetch(tenant_area(content.tenant), content.digest, job.adapter)
            tokenizer = (content.text or base.text).tokenizer
            owner = BASES if tokenizer == base.text.tokenizer else tenant_area(content.tenant)
            await self._blobs.fetch(owner, tokenizer, job.tokenizer)
            result = await self._run(job)
            return {path: await self._blobs.put(area, job.folder / path) for path in result.files}

    async def _convert(
        self, to: PushDestination, source: PushSource, scratch: Path
    ) -> StagedVersion:
        job = ConvertJob(
            **self._job_fields(to.base, scratch),
            tenant=to.tenant,
            folder=scratch / "files",
            base_config=self._bases.cached_config(to.base.id),
            base_names=to.base_names,
            options=to.options,
        )
        uri = await self._fetch_files(to, source, job.folder)
        received = {} if isinstance(source, RemoteSource) else source.files
        digests = KnownDigests(job.folder, received)
        await self._bases.write_tokenizer(to.base, job.tokenizer)
        is_linked = self._blobs.is_on_disk_of(scratch)
        with writing_back(partial(_likely_blobs, job, received)) if is_linked else nullcontext():
            result = await self._run(job)

        content = _check_servable(to, result)
        from_memory, labels = to.options.from_memory, to.options.labels
        kept = () if from_memory else result.files
        originals = {path: result.unpacked.get(path) or await digests.of(path) for path in kept}
        files = {content.digest: job.adapter}
        files |= dict.fromkeys(_own_tokenizer(content, to.base), job.tokenizer)
        files |= {digest: job.folder / path for path, digest in originals.items()}
        discarded = sum((job.folder / p).stat().st_size for p in result.files if from_memory)
        origin = Origin(
            files=originals,
            intake_version=INTAKE_VERSION,
            uri=uri,
            from_memory=from_memory,
            discarded_bytes=discarded,
        )
        blobs = await self._store(to, content, result.other_base, files, source)
        return StagedVersion(content, origin, blobs, result.warnings, result.other_base, labels)

    async def _store(
        self,
        to: PushDestination,
        content: Content,
        other_base: str,
        files: Mapping[str, Path],
        source: PushSource | None = None,
    ) -> dict[str, int]:
        """Stores files under their digests, within the tenant's quota. Returns each one's size.

        The blobs are garbage collected unless the gateway takes over their lease.
        """

        async def store(digest: str, file: Path) -> None:
            if isinstance(source, UploadedSource) and digest in source.files.values():
                await self._blobs.copy(source.area, tenant_area(tenant), digest, sizes[digest])
            else:
                await self._blobs.adopt(tenant_area(tenant), file, digest)

        tenant, sizes = to.tenant, {digest: file.stat().st_size for digest, file in files.items()}
        if to.reservation:
            new = await unreferenced_blobs(self._redis, tenant, sizes)
            name, labels = to.reservation.name, to.options.labels
            if await Versions(self._redis).find_same(name, content, other_base, labels):
                # The version exists, so this push only repairs the blobs that it already has.
                files, new = {d: f for d, f in files.items() if d not in new}, []
            await self._storage_quota.settle(to.reservation, sum(sizes[digest] for digest in new))
        with self._blob_leases.lease(tenant, files):
            await self._blob_leases.reserve(tenant, files)
            await run_together(FILES_AT_ONCE, (partial(store, *each) for each in files.items()))
        return sizes

    async def _fetch_files(
        self, to: PushDestination, source: PushSource, folder: Path
    ) -> str | None:
        """Fills the folder with the source's files. Returns their URI, if they have one."""
        if isinstance(source, SpooledSource):
            source.move_to(folder)
            return None
        if isinstance(source, UploadedSource):
            await source.fetch_to(folder, self._blobs)
            return None
        declare = partial(self._storage_quota.declare, to.reservation) if to.reservation else None
        if source.uri.startswith(BUCKET_SCHEMES):
            return await self._buckets.download(source.uri, source.allowed, folder, declare)
        job = DownloadJob(uri=source.uri, token=source.hub_token, folder=folder)
        if declare:
            measured = await run_job(job.model_copy(update={"measure_only": True}))
            await declare(measured.size_bytes)
            job = job.model_copy(update={"uri": measured.uri})
        return (await run_job(job)).uri

    async def _run(self, job: ConvertJob | MergeJob | ExportJob) -> JobResult:
        weights = partial(self._bases.folder, job.base.id)
        return await run_job(job, weights, partial(self._bases.config, job.base), self._fork_server)

    def _job_fields(self, base: Base, scratch: Path) -> dict[str, Any]:
        """Returns the fields of an `AdapterJob`."""
        return {
            "base": base,
            "base_folder": self._bases.cached_folder(base.id),
            "adapter": scratch / "canonical",
            "tokenizer": scratch / "tokenizer",
        }

    @asynccontextmanager
    async def _job_folder(self, share: Share) -> AsyncIterator[Path]:
        """Waits for a job slot, and yields a scratch folder that lasts as long as the slot."""
        async with self._job_slots.acquire(share):
            with translate_disk_full("intake's work"), scratch_folder() as scratch:
                (scratch / "files").mkdir()
                yield scratch


def _should_log(record: logging.LogRecord) -> bool:
    """Drops the tracebacks that Serve logs for refusals, which are ordinary answers."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, LorafleetError) and error.http_status < 500)


def _likely_blobs(job: ConvertJob, received: Collection[str]) -> list[Path]:
    """Returns those files of a conversion under way that will probably be stored."""
    canonical = [job.adapter] if job.adapter.exists() else []
    if job.options.from_memory:
        return canonical
    # A lone file may be an archive, which is gone by the time that there is a canonical file.
    archives = {job.folder / path for path in received if len(received) == 1 and not canonical}
    return [f for f in job.folder.rglob("*") if f.is_file() and f not in archives] + canonical


def _inherited_other_base(terms: Sequence[mix.MixTerm]) -> str:
    """Returns a merge's `other_base`, shortened since merges of merges would let it grow."""
    found = sorted({version.other_base for version, scale in terms if scale} - {""})
    return textwrap.shorten("; ".join(found), MAX_INHERITED_LENGTH, placeholder=" ...")


def _own_tokenizer(content: Content, base: Base) -> set[str]:
    """Returns the digest of the adapter's own tokenizer, or nothing if it uses the base's."""
    return {(content.text or base.text).tokenizer} - {base.text.tokenizer}


def _check_servable(to: PushDestination, result: JobResult) -> Content:
    """Returns the job's content, or refuses it if none of the base's pools can serve it."""
    assert result.content
    if reasons := why_no_pool_serves(to.pools, result.content):
        raise AdapterRefusedError(
            f"No pool of {to.base.id} can serve this adapter, until the fleet's operator "
            f"changes one. {reasons}"
        )
    return result.content
