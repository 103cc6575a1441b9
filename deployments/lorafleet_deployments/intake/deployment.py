"""The deployment that turns a push or a merge into a version's blobs, and a version into files."""

import asyncio
import logging
import textwrap
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lorafleet.adapter_files import MODEL_CONFIG
from lorafleet.errors import AdapterRefusedError, LorafleetError
from lorafleet_deployments.config import BaseSource, Storage
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.intake import jobs
from lorafleet_deployments.intake import sources as bucket
from lorafleet_deployments.intake.jobs import (
    INTAKE_VERSION,
    ConvertJob,
    DownloadJob,
    ExportJob,
    JobResult,
    MergeJob,
)
from lorafleet_deployments.models.files import locate_model
from lorafleet_deployments.pinning import open_base
from lorafleet_deployments.runtime import identity, logs
from lorafleet_store import database
from lorafleet_store.blobs.disk import remove_abandoned_scratch, scratch_folder, translate_disk_full
from lorafleet_store.blobs.garbage_collection import BlobLeases, unreferenced_blobs
from lorafleet_store.blobs.store import BASES, BlobStore, digest_of, tenant_area
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.storage_quota import StorageQuota, StorageReservation
from lorafleet_store.catalog.versions import StagedVersion, Versions
from lorafleet_store.fleet.capabilities import Capabilities, why_no_pool_serves
from lorafleet_store.records import Base, Content, Origin, PushOptions, Version
from lorafleet_store.tensors import mix
from lorafleet_store.tensors.merge import MergeRecipe

# What gateways ask of intake.


@dataclass(frozen=True)
class PushDestination:
    """Whom and what a new version is for."""

    share: Share
    base: Base
    pools: dict[str, Capabilities]  # the base's, by name
    base_names: tuple[str, ...]  # its source, and then the hub names that it is known by
    options: PushOptions
    reservation: StorageReservation | None = None  # the gateway's, if the tenant has a quota

    @property
    def tenant(self) -> str:
        return self.share.tenant


@dataclass(frozen=True)
class UploadedSource:
    """Files that wait in the blob store, held by the gateway. Intake deletes them."""

    area: str
    files: dict[str, str]  # checked path -> digest


@dataclass(frozen=True)
class RemoteSource:
    uri: str
    allowed: tuple[str, ...]  # the tenant's prefixes in buckets
    hub_token: str | None = field(repr=False)


# The bases' files on intake's own node, fetched when an adapter first needs them.


logger = logging.getLogger(__name__)


class BaseFileCache:
    def __init__(
        self, sources: Sequence[tuple[BaseSource, str | None]], catalog: Catalog, blobs: BlobStore
    ) -> None:
        """Each source comes with the operator's token for it."""
        self._sources = {source.id: (source, token) for source, token in sources}
        self._catalog = catalog
        self._blobs = blobs
        self._folders: dict[str, Path] = {}
        self._configs: dict[str, Path] = {}
        self._opening: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def at_hand(self, base_id: str) -> Path | None:
        return self._folders.get(base_id)

    async def folder(self, base_id: str) -> Path:
        async with self._opening[base_id]:
            if base_id not in self._folders:
                self._folders[base_id] = await self._open(base_id)
            return self._folders[base_id]

    def config_at_hand(self, base_id: str) -> Path | None:
        return self._configs.get(base_id)

    async def config(self, base: Base) -> Path:
        """Its config.json at the pinned commit, with no download of weights."""
        source, token = self._sources[base.id]
        with _hiding_the_cause(base.id, MODEL_CONFIG):
            folder, _ = await asyncio.to_thread(
                locate_model, source.model, base.commit, token, with_weights=False
            )
        return self._configs.setdefault(base.id, folder / MODEL_CONFIG)

    async def _open(self, base_id: str) -> Path:
        with _hiding_the_cause(base_id, "weights"):
            _, folder = await open_base(*self._sources[base_id], self._catalog, self._blobs)
        return folder


@contextmanager
def _hiding_the_cause(base_id: str, wanted: str) -> Iterator[None]:
    try:
        yield
    except LorafleetError as error:
        logger.error("Intake could not open %s: %s", base_id, error)  # it names our paths
        raise type(error)(
            f"This adapter has to be set against the {wanted} of {base_id}, which intake could "
            "not get. The fleet's log tells its operator why."
        ) from None


# Intake: turns a push or a merge into a version's blobs, and a version back into files.


MAX_CONCURRENT_JOBS = 3  # each is a process that may use a core and gigabytes
MAX_JOBS_PER_TENANT = 2
MAX_INHERITED_LENGTH = 1000


class Intake:
    async def __init__(  # type: ignore[misc]
        self, storage: Storage, sources: Sequence[tuple[BaseSource, str | None]]
    ) -> None:
        logs.configure("intake", identity.replica_id())
        self._redis = redis = await database.connect(storage.redis_url)
        self._blobs = storage.open_blobs()
        self._blob_leases = BlobLeases(redis)
        self._reservations = StorageQuota(redis)
        self._renewing = asyncio.create_task(self._blob_leases.renew_forever())
        self._buckets = bucket.BucketReader(storage.blob_store, storage.blob_options)
        self._bases = BaseFileCache(sources, Catalog(redis), self._blobs)
        self._turns = FairSemaphore(MAX_CONCURRENT_JOBS, MAX_JOBS_PER_TENANT)
        remove_abandoned_scratch()
        logging.getLogger("ray.serve").addFilter(_concerns_the_operator)

    async def push(
        self, to: PushDestination, source: UploadedSource | RemoteSource
    ) -> StagedVersion:
        try:
            async with self._scratch(to.share) as scratch:
                return await self._take_in(to, source, scratch)
        finally:
            if isinstance(source, UploadedSource):
                await self._blobs.discard(source.area, source.files.values())

    async def merge(
        self, to: PushDestination, terms: Sequence[mix.MixTerm], recipe: MergeRecipe
    ) -> tuple[StagedVersion, float]:
        async with self._scratch(to.share) as scratch:
            parts = tuple((scratch / version.content.digest, scale) for version, scale in terms)
            for file, _ in parts:
                await self._blobs.fetch(tenant_area(to.tenant), file.name, file)
            job = MergeJob(**self._on(to.base, scratch), parts=parts, recipe=recipe)
            result = await jobs.run_job(job)

            content, other_base = _servable(to, result), _other_bases(terms)
            blobs = await self._store(to, content, other_base, {content.digest: job.adapter})
        # An adapter's own tokenizer must outlive the version that it came with.
        for digest in _own_tokenizer(content, to.base):
            blobs[digest] = terms[0].version.blobs[digest]
        made = f"{mix.mix_label(terms)}: {recipe}"
        origin = Origin(files={}, intake_version=INTAKE_VERSION, recipe=made)
        return StagedVersion(content, origin, blobs, other_base=other_base), result.relative_error

    async def export(
        self,
        share: Share,
        version: Version,
        base: Base,
        format: Literal["peft", "gguf", "litert"],
        area: str,
    ) -> dict[str, str]:
        """Leaves the files in that area of the blob store. Returns each path's digest."""
        content = version.content
        async with self._scratch(share) as scratch:
            job = ExportJob(**self._on(base, scratch), format=format, folder=scratch / "files")
            await self._blobs.fetch(tenant_area(content.tenant), content.digest, job.adapter)
            tokenizer = (content.text or base.text).tokenizer
            owner = BASES if tokenizer == base.text.tokenizer else tenant_area(content.tenant)
            await self._blobs.fetch(owner, tokenizer, job.tokenizer)
            result = await jobs.run_job(job, partial(self._bases.folder, base.id))
            return {path: await self._blobs.put(area, job.folder / path) for path in result.files}

    async def _take_in(
        self, to: PushDestination, source: UploadedSource | RemoteSource, scratch: Path
    ) -> StagedVersion:
        job = ConvertJob(
            **self._on(to.base, scratch),
            tenant=to.tenant,
            folder=scratch / "files",
            base_config=self._bases.config_at_hand(to.base.id),
            base_names=to.base_names,
            options=to.options,
        )
        uri = await self._gather(to, source, job.folder)
        await self._blobs.fetch(BASES, to.base.text.tokenizer, job.tokenizer)
        result = await jobs.run_job(
            job, partial(self._bases.folder, to.base.id), partial(self._bases.config, to.base)
        )

        content = _servable(to, result)
        originals = {p: await asyncio.to_thread(digest_of, job.folder / p) for p in result.files}
        files = {content.digest: job.adapter}
        files |= dict.fromkeys(_own_tokenizer(content, to.base), job.tokenizer)
        files |= {digest: job.folder / path for path, digest in originals.items()}
        origin = Origin(files=originals, intake_version=INTAKE_VERSION, uri=uri)
        blobs = await self._store(to, content, result.other_base, files)
        return StagedVersion(content, origin, blobs, result.warnings, result.other_base)

    async def _store(
        self, to: PushDestination, content: Content, other_base: str, files: Mapping[str, Path]
    ) -> dict[str, int]:
        """Returns each digest's size. The blobs go again unless the gateway takes over the hold."""
        tenant, sizes = to.tenant, {digest: file.stat().st_size for digest, file in files.items()}
        if to.reservation:
            new = await unreferenced_blobs(self._redis, tenant, sizes)
            if await Versions(self._redis).has_content(to.reservation.name, content, other_base):
                files, new = {d: f for d, f in files.items() if d not in new}, []  # it only mends
            await self._reservations.settle(to.reservation, sum(sizes[digest] for digest in new))
        with self._blob_leases.lease(tenant, files):
            await self._blob_leases.reserve(tenant, files)
            for digest, file in files.items():
                await self._blobs.put(tenant_area(tenant), file, digest)
        return sizes

    async def _gather(
        self, to: PushDestination, source: UploadedSource | RemoteSource, folder: Path
    ) -> str | None:
        """Returns where the files came from, if not from an upload."""
        if isinstance(source, UploadedSource):
            for path, digest in source.files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                await self._blobs.fetch(source.area, digest, folder / path)
            return None
        declare = partial(self._reservations.declare, to.reservation) if to.reservation else None
        if source.uri.startswith(bucket.BUCKET_SCHEMES):
            return await self._buckets.download(source.uri, source.allowed, folder, declare)
        job = DownloadJob(uri=source.uri, token=source.hub_token, folder=folder)
        if declare:
            measured = await jobs.run_job(job.model_copy(update={"only_measures": True}))
            await declare(measured.size_bytes)
            job = job.model_copy(update={"uri": measured.uri})
        return (await jobs.run_job(job)).uri

    def _on(self, base: Base, scratch: Path) -> dict[str, Any]:
        """What all jobs on a base are given."""
        return {
            "base": base,
            "base_folder": self._bases.at_hand(base.id),
            "adapter": scratch / "canonical",
            "tokenizer": scratch / "tokenizer",
        }

    @asynccontextmanager
    async def _scratch(self, share: Share) -> AsyncIterator[Path]:
        async with self._turns.acquire(share):
            with translate_disk_full("intake's work"), scratch_folder() as scratch:
                (scratch / "files").mkdir()
                yield scratch


def _concerns_the_operator(record: logging.LogRecord) -> bool:
    """Serve logs a traceback for every exception, though a refusal is an ordinary answer."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, LorafleetError) and error.http_status < 500)


def _other_bases(terms: Sequence[mix.MixTerm]) -> str:
    """What a merge inherits. It is cut short, since merges of merges would let it grow."""
    found = sorted({version.other_base for version, scale in terms if scale} - {""})
    return textwrap.shorten("; ".join(found), MAX_INHERITED_LENGTH, placeholder=" ...")


def _own_tokenizer(content: Content, base: Base) -> set[str]:
    """Its digest, if it has one."""
    return {(content.text or base.text).tokenizer} - {base.text.tokenizer}


def _servable(to: PushDestination, result: JobResult) -> Content:
    assert result.content
    if reasons := why_no_pool_serves(to.pools, result.content):
        raise AdapterRefusedError(
            f"No pool of {to.base.id} can serve this adapter, until the fleet's operator "
            f"changes one. {reasons}"
        )
    return result.content
