"""Intake: turns a push or a merge into a stored version, and a version back into files."""

import asyncio
import logging
import tempfile
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from adapter_store import database
from adapter_store.blobs import BASES, tenant_area, upload_area
from adapter_store.capabilities import why_none
from adapter_store.catalog import Catalog
from adapter_store.mixing import plan
from adapter_store.mixing.recipe import Recipe
from adapter_store.records import Base, Content, Origin, Push, Version
from deployments.intake import bucket, capped
from deployments.intake.base_folders import BaseFolders
from deployments.intake.jobs import INTAKE_VERSION, Convert, Download, Export, Merge, Result
from deployments.intake.orders import Destination, Remote, Uploaded
from deployments.settings import BaseSource, Storage
from deployments.turns import Turns
from lorafleet.errors import AdapterRefusedError, LorafleetError

JOBS_AT_ONCE = 3  # each is a process that may use a core and gigabytes
JOBS_FOR_A_TENANT = 2
RUNNING_KEPT_S = 2 * capped.MERGE_TIME_LIMIT_S  # should this process die, "running" must not stay

Stored = tuple[Version, Result]


class Intake:
    async def __init__(  # type: ignore[misc]
        self, storage: Storage, sources: Sequence[tuple[BaseSource, str | None]]
    ) -> None:
        self._catalog = Catalog(await database.connect(storage.redis_url))
        self._blobs = storage.open_blobs()
        self._buckets = bucket.Buckets(storage.blob_store, storage.blob_options)
        self._bases = BaseFolders(sources, self._catalog, self._blobs)
        self._turns = Turns(JOBS_AT_ONCE, JOBS_FOR_A_TENANT)
        logging.getLogger("ray.serve").addFilter(_concerns_the_operator)

    async def push(self, to: Destination, source: Uploaded | Remote) -> Version:
        """Runs to its end, and records how it ended, even if the caller goes away."""

        async def push() -> Stored:
            try:
                return await self._recorded(to, partial(self._take_in, to, source))
            finally:
                if isinstance(source, Uploaded):
                    await self._blobs.delete(source.area, source.files.values())

        version, _ = await asyncio.shield(push())
        return version

    async def merge(
        self, to: Destination, terms: Sequence[plan.Term], recipe: Recipe
    ) -> tuple[Version, float]:
        merging = self._recorded(to, partial(self._merge, to, terms, recipe))
        version, result = await asyncio.shield(merging)
        return version, result.relative_error

    async def export(
        self, version: Version, base: Base, format: Literal["peft", "gguf", "litert"]
    ) -> Uploaded:
        content, area = version.content, upload_area(uuid.uuid4().hex)
        async with self._scratch(content.tenant) as scratch:
            job = Export(**_on(base, scratch), format=format, folder=scratch / "files")
            await self._blobs.fetch(tenant_area(content.tenant), content.digest, job.adapter)
            tokenizer = (content.text or base.text).tokenizer
            owner = BASES if tokenizer == base.text.tokenizer else tenant_area(content.tenant)
            await self._blobs.fetch(owner, tokenizer, job.tokenizer)
            result = await capped.run(job, partial(self._bases.folder, base.id))
            return Uploaded(area, await self._put(area, job.folder, result.files))

    async def _take_in(self, to: Destination, source: Uploaded | Remote, scratch: Path) -> Stored:
        job = Convert(**_on(to.base, scratch), tenant=to.tenant, folder=scratch / "files")
        uri = await self._gather(source, job.folder)
        await self._blobs.fetch(BASES, to.base.text.tokenizer, job.tokenizer)
        result = await capped.run(job, partial(self._bases.folder, to.base.id))

        area, content = tenant_area(to.tenant), _servable(to, result)
        await self._blobs.put(area, job.adapter)
        if content.text and content.text.tokenizer != to.base.text.tokenizer:
            await self._blobs.put(area, job.tokenizer)
        originals = await self._put(area, job.folder, result.files)
        origin = Origin(files=originals, intake_version=INTAKE_VERSION, uri=uri)
        return await self._catalog.add_version(to.name, content, origin, result.warnings), result

    async def _merge(
        self, to: Destination, terms: Sequence[plan.Term], recipe: Recipe, scratch: Path
    ) -> Stored:
        area = tenant_area(to.tenant)
        parts = tuple((scratch / version.content.digest, scale) for version, scale in terms)
        for file, _ in parts:
            await self._blobs.fetch(area, file.name, file)
        job = Merge(**_on(to.base, scratch), parts=parts, recipe=recipe)
        result = await capped.run(job)

        content = _servable(to, result)
        await self._blobs.put(area, job.adapter)
        made = f"{plan.label(terms)}: {recipe}"
        origin = Origin(files={}, intake_version=INTAKE_VERSION, recipe=made)
        return await self._catalog.add_version(to.name, content, origin), result

    async def _gather(self, source: Uploaded | Remote, folder: Path) -> str | None:
        """Returns where the files came from, if not from an upload."""
        if isinstance(source, Uploaded):
            for path, digest in source.files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                await self._blobs.fetch(source.area, digest, folder / path)
            return None
        if source.uri.startswith(bucket.SCHEMES):
            return await self._buckets.download(source.uri, source.allowed, folder)
        job = Download(uri=source.uri, token=source.hub_token, folder=folder)
        return (await capped.run(job)).uri

    async def _recorded(self, to: Destination, work: Callable[[Path], Awaitable[Stored]]) -> Stored:
        ending = Push(name=to.name, state="failed", error="Intake failed. Push it again.")
        try:
            running = Push(name=to.name, state="running")
            await self._catalog.note_push(to.tenant, running, keep_s=RUNNING_KEPT_S)
            async with self._scratch(to.tenant) as scratch:
                version, result = await work(scratch)
            ending = Push(name=to.name, state="succeeded", version=version.number)
            return version, result
        except LorafleetError as error:
            ending = Push(name=to.name, state="failed", error=str(error))
            raise
        finally:
            await self._catalog.note_push(to.tenant, ending)

    @asynccontextmanager
    async def _scratch(self, tenant: str) -> AsyncIterator[Path]:
        async with self._turns.take(tenant):
            with tempfile.TemporaryDirectory(prefix="lorafleet-intake-") as scratch:
                await asyncio.to_thread(Path(scratch, "files").mkdir)
                yield Path(scratch)

    async def _put(self, area: str, folder: Path, paths: Sequence[str]) -> dict[str, str]:
        return {path: await self._blobs.put(area, folder / path) for path in paths}


def _concerns_the_operator(record: logging.LogRecord) -> bool:
    """Serve logs a traceback for every exception, though a refusal is an ordinary answer."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, LorafleetError) and error.http_status < 500)


def _on(base: Base, scratch: Path) -> dict[str, Any]:
    return {"base": base, "adapter": scratch / "canonical", "tokenizer": scratch / "tokenizer"}


def _servable(to: Destination, result: Result) -> Content:
    assert result.content
    if reasons := why_none(to.pools, result.content):
        raise AdapterRefusedError(
            f"No pool of {to.base.id} can serve this adapter, until the fleet's operator "
            f"changes one. {reasons}"
        )
    return result.content
