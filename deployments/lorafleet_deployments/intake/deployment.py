"""Intake: turns a push or a merge into a version's blobs, and a version back into files."""

import asyncio
import logging
import textwrap
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lorafleet.errors import AdapterRefusedError, LorafleetError
from lorafleet_deployments import identity
from lorafleet_deployments.intake import bucket, capped
from lorafleet_deployments.intake.base_folders import BaseFolders
from lorafleet_deployments.intake.jobs import (
    INTAKE_VERSION,
    Convert,
    Download,
    Export,
    Merge,
    Result,
)
from lorafleet_deployments.intake.orders import Destination, Remote, Uploaded
from lorafleet_deployments.observing import logs
from lorafleet_deployments.settings import BaseSource, Storage
from lorafleet_deployments.sharing.shares import Share
from lorafleet_deployments.sharing.turns import Turns
from lorafleet_store import database
from lorafleet_store.blobs import BASES, digest_of, tenant_area
from lorafleet_store.capabilities import why_none
from lorafleet_store.catalog import Catalog
from lorafleet_store.garbage import Garbage, unnamed
from lorafleet_store.mixing import plan
from lorafleet_store.mixing.recipe import Recipe
from lorafleet_store.records import Base, Content, Origin, Version
from lorafleet_store.reservations import Reservations
from lorafleet_store.scratch import clear_abandoned, needing_room, scratch_folder
from lorafleet_store.versions import Staged, Versions

JOBS_AT_ONCE = 3  # each is a process that may use a core and gigabytes
JOBS_FOR_A_TENANT = 2
MAX_INHERITED_LENGTH = 1000


class Intake:
    async def __init__(  # type: ignore[misc]
        self, storage: Storage, sources: Sequence[tuple[BaseSource, str | None]]
    ) -> None:
        logs.start("intake", identity.replica_id())
        self._redis = redis = await database.connect(storage.redis_url)
        self._blobs = storage.open_blobs()
        self._garbage = Garbage(redis)
        self._reservations = Reservations(redis)
        self._renewing = asyncio.create_task(self._garbage.keep_renewing())
        self._buckets = bucket.Buckets(storage.blob_store, storage.blob_options)
        self._bases = BaseFolders(sources, Catalog(redis), self._blobs)
        self._turns = Turns(JOBS_AT_ONCE, JOBS_FOR_A_TENANT)
        clear_abandoned()
        logging.getLogger("ray.serve").addFilter(_concerns_the_operator)

    async def push(self, to: Destination, source: Uploaded | Remote) -> Staged:
        try:
            async with self._scratch(to.share) as scratch:
                return await self._take_in(to, source, scratch)
        finally:
            if isinstance(source, Uploaded):
                await self._blobs.discard(source.area, source.files.values())

    async def merge(
        self, to: Destination, terms: Sequence[plan.Term], recipe: Recipe
    ) -> tuple[Staged, float]:
        async with self._scratch(to.share) as scratch:
            parts = tuple((scratch / version.content.digest, scale) for version, scale in terms)
            for file, _ in parts:
                await self._blobs.fetch(tenant_area(to.tenant), file.name, file)
            job = Merge(**self._on(to.base, scratch), parts=parts, recipe=recipe)
            result = await capped.run(job)

            content, other_base = _servable(to, result), _other_bases(terms)
            blobs = await self._store(to, content, other_base, {content.digest: job.adapter})
        # An adapter's own tokenizer must outlive the version that it came with.
        for digest in _own_tokenizer(content, to.base):
            blobs[digest] = terms[0].version.blobs[digest]
        made = f"{plan.label(terms)}: {recipe}"
        origin = Origin(files={}, intake_version=INTAKE_VERSION, recipe=made)
        return Staged(content, origin, blobs, other_base=other_base), result.relative_error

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
            job = Export(**self._on(base, scratch), format=format, folder=scratch / "files")
            await self._blobs.fetch(tenant_area(content.tenant), content.digest, job.adapter)
            tokenizer = (content.text or base.text).tokenizer
            owner = BASES if tokenizer == base.text.tokenizer else tenant_area(content.tenant)
            await self._blobs.fetch(owner, tokenizer, job.tokenizer)
            result = await capped.run(job, partial(self._bases.folder, base.id))
            return {path: await self._blobs.put(area, job.folder / path) for path in result.files}

    async def _take_in(self, to: Destination, source: Uploaded | Remote, scratch: Path) -> Staged:
        job = Convert(
            **self._on(to.base, scratch),
            tenant=to.tenant,
            folder=scratch / "files",
            base_config=self._bases.config_at_hand(to.base.id),
            base_names=to.base_names,
            options=to.options,
        )
        uri = await self._gather(to, source, job.folder)
        await self._blobs.fetch(BASES, to.base.text.tokenizer, job.tokenizer)
        result = await capped.run(
            job, partial(self._bases.folder, to.base.id), partial(self._bases.config, to.base)
        )

        content = _servable(to, result)
        originals = {p: await asyncio.to_thread(digest_of, job.folder / p) for p in result.files}
        files = {content.digest: job.adapter}
        files |= dict.fromkeys(_own_tokenizer(content, to.base), job.tokenizer)
        files |= {digest: job.folder / path for path, digest in originals.items()}
        origin = Origin(files=originals, intake_version=INTAKE_VERSION, uri=uri)
        blobs = await self._store(to, content, result.other_base, files)
        return Staged(content, origin, blobs, result.warnings, result.other_base)

    async def _store(
        self, to: Destination, content: Content, other_base: str, files: Mapping[str, Path]
    ) -> dict[str, int]:
        """Returns each digest's size. The blobs go again unless the gateway takes over the hold."""
        tenant, sizes = to.tenant, {digest: file.stat().st_size for digest, file in files.items()}
        if to.reservation:
            new = await unnamed(self._redis, tenant, sizes)
            if await Versions(self._redis).has_content(to.reservation.name, content, other_base):
                files, new = {d: f for d, f in files.items() if d not in new}, []  # it only mends
            await self._reservations.settle(to.reservation, sum(sizes[digest] for digest in new))
        with self._garbage.holding(tenant, files):
            await self._garbage.reserve(tenant, files)
            for digest, file in files.items():
                await self._blobs.put(tenant_area(tenant), file, digest)
        return sizes

    async def _gather(self, to: Destination, source: Uploaded | Remote, folder: Path) -> str | None:
        """Returns where the files came from, if not from an upload."""
        if isinstance(source, Uploaded):
            for path, digest in source.files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                await self._blobs.fetch(source.area, digest, folder / path)
            return None
        declare = partial(self._reservations.declare, to.reservation) if to.reservation else None
        if source.uri.startswith(bucket.SCHEMES):
            return await self._buckets.download(source.uri, source.allowed, folder, declare)
        job = Download(uri=source.uri, token=source.hub_token, folder=folder)
        if declare:
            measured = await capped.run(job.model_copy(update={"only_measures": True}))
            await declare(measured.size_bytes)
            job = job.model_copy(update={"uri": measured.uri})
        return (await capped.run(job)).uri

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
        async with self._turns.take(share):
            with needing_room("intake's work"), scratch_folder() as scratch:
                (scratch / "files").mkdir()
                yield scratch


def _concerns_the_operator(record: logging.LogRecord) -> bool:
    """Serve logs a traceback for every exception, though a refusal is an ordinary answer."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, LorafleetError) and error.http_status < 500)


def _other_bases(terms: Sequence[plan.Term]) -> str:
    """What a merge inherits. It is cut short, since merges of merges would let it grow."""
    found = sorted({version.other_base for version, scale in terms if scale} - {""})
    return textwrap.shorten("; ".join(found), MAX_INHERITED_LENGTH, placeholder=" ...")


def _own_tokenizer(content: Content, base: Base) -> set[str]:
    """Its digest, if it has one."""
    return {(content.text or base.text).tokenizer} - {base.text.tokenizer}


def _servable(to: Destination, result: Result) -> Content:
    assert result.content
    if reasons := why_none(to.pools, result.content):
        raise AdapterRefusedError(
            f"No pool of {to.base.id} can serve this adapter, until the fleet's operator "
            f"changes one. {reasons}"
        )
    return result.content
