"""The gateway's part in pushes, merges and pulls: it checks them, and hands them to intake."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from ray.serve.handle import DeploymentHandle

from adapter_store.blobs import Blobs, tenant_area, upload_area
from adapter_store.catalog import Catalog
from adapter_store.mixing import plan
from adapter_store.mixing.recipe import Recipe
from adapter_store.names import Reference, check_name, quoted
from adapter_store.records import Version
from adapter_store.tenants import Tenants
from cluster.gateway import upload
from cluster.gateway.directory import Directory
from cluster.gateway.mixer import Mixer
from cluster.gateway.request import ScaledAdapter
from deployments.intake import listing
from deployments.intake.orders import Destination, Remote, Uploaded
from deployments.settings import BaseSource
from deployments.turns import Turns
from lorafleet.errors import InvalidRequestError, NotFoundError
from lorafleet.types import PullFormat
from lorafleet.v1.adapters_pb2 import PushAdapterRequest, PushHeader

CHUNK_BYTES = 1 << 20

T = TypeVar("T")


class Pushes:
    def __init__(
        self,
        directory: Directory,
        mixer: Mixer,
        catalog: Catalog,
        tenants: Tenants,
        blobs: Blobs,
        intake: DeploymentHandle[Any],
    ) -> None:
        self._directory = directory
        self._mixer = mixer
        self._catalog = catalog
        self._tenants = tenants
        self._blobs = blobs
        self._intake: Any = intake
        self._uploads = Turns(in_all=32, for_each=4)  # each is spooled on this disk

    async def push(
        self, tenant: str, header: PushHeader, chunks: AsyncIterator[PushAdapterRequest]
    ) -> Version:
        if bool(header.files) == bool(header.uri):
            raise InvalidRequestError("A push begins with a header that has either files or a uri.")
        self._check_name(header.name)
        to = await self._destination(tenant, header.name, header.base)
        source: Remote | Uploaded
        if header.uri:
            record = await self._tenants.get(tenant)
            source = Remote(header.uri, record.sources if record else (), header.hub_token or None)
        else:
            listing.check([(file.path, file.size_bytes) for file in header.files])
            area = upload_area(uuid.uuid4().hex)
            async with self._uploads.take(tenant):
                files = await upload.receive(header.files, chunks, self._blobs, area)
            source = Uploaded(area, files)
        pushing: Awaitable[Version] = self._intake.push.remote(to, source)
        return await asyncio.shield(self._written(pushing))

    async def merge(
        self, tenant: str, name: str, adapters: Sequence[ScaledAdapter], recipe: Recipe
    ) -> tuple[Version, float]:
        self._check_name(name)
        terms = await self._mixer.terms(tenant, adapters)
        if plan.summed(terms) is None:
            raise InvalidRequestError("Name at least one adapter whose scale is not 0.")
        to = await self._destination(tenant, name, terms[0].version.content.base)
        plan.check_summable(terms, to.base)
        merging: Awaitable[tuple[Version, float]] = self._intake.merge.remote(to, terms, recipe)
        return await asyncio.shield(self._written(merging))

    async def pull(
        self, tenant: str, name: str, format: PullFormat
    ) -> AsyncGenerator[tuple[str, bytes], None]:
        version = await self._directory.version(tenant, name)
        async with self._files(version, format) as (area, files):
            for path, digest in files.items():
                async for chunk in self._blobs.stream(area, digest):
                    for start in range(0, len(chunk), CHUNK_BYTES):
                        yield path, bytes(chunk[start : start + CHUNK_BYTES])

    @asynccontextmanager
    async def _files(
        self, version: Version, format: PullFormat
    ) -> AsyncIterator[tuple[str, dict[str, str]]]:
        """An area of the blob store, and each path's digest there."""
        if format == "original":
            if not version.origin.files:
                raise InvalidRequestError(
                    f"{version.label} is a merge ({version.origin.recipe}), so it has no original "
                    "files. Choose another format."
                )
            yield tenant_area(version.content.tenant), version.origin.files
            return
        base = await self._directory.base(version.content.base)
        exporting = asyncio.ensure_future(self._intake.export.remote(version, base, format))
        try:
            export = await asyncio.shield(exporting)
            yield export.area, export.files
        finally:
            await asyncio.shield(self._discard(exporting))

    async def _discard(self, exporting: Awaitable[Uploaded]) -> None:
        with suppress(Exception):  # its caller has been told, or has gone
            export = await exporting
            await self._blobs.delete(export.area, export.files.values())

    def _check_name(self, name: str) -> None:
        if self._directory.find_base(check_name(name)):
            raise InvalidRequestError(f"{name} is a base model's id. Choose another name.")

    async def _destination(self, tenant: str, name: str, base: str) -> Destination:
        source = await self._choose_base(tenant, name, base)
        return Destination(tenant, name, await self._directory.base(source.id), source.capabilities)

    async def _choose_base(self, tenant: str, name: str, base: str) -> BaseSource:
        sources = self._directory.sources
        choices = f"Name one of this fleet's base models: {', '.join(sources)}."
        if base:
            if source := self._directory.find_base(base):
                return source
            raise NotFoundError(f"There is no base {quoted(base)}. {choices}")
        if current := await self._catalog.resolve(tenant, Reference(name)):
            if source := sources.get(current.content.base):
                return source
            raise InvalidRequestError(
                f"{current.label} was made for {current.content.base}, which is no longer served, "
                f"so this push needs a base (--base). {choices}"
            )
        if len(sources) > 1:
            raise InvalidRequestError(f"This push needs a base (--base). {choices}")
        return next(iter(sources.values()))

    async def _written(self, writing: Awaitable[T]) -> T:
        result = await writing
        self._directory.forget_names()
        return result
