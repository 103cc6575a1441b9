"""Pushes and merges: checks them, has intake store their blobs, and releases the result."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

from ray.serve.handle import DeploymentHandle

from lorafleet.errors import InvalidRequestError, NotFoundError, OverloadedError, QuotaExceededError
from lorafleet.v1.adapters_pb2 import PushAdapterRequest, PushHeader
from lorafleet_cluster.gateway.adapters.options import options_of
from lorafleet_cluster.gateway.adapters.push_states import PushStates
from lorafleet_cluster.gateway.adapters.releases import Releases
from lorafleet_cluster.gateway.adapters.upload import IDLE_S, Uploads
from lorafleet_cluster.gateway.lookup.directory import Directory
from lorafleet_cluster.gateway.lookup.permit import Permit
from lorafleet_cluster.gateway.request import ScaledAdapter
from lorafleet_cluster.gateway.tally import Tally
from lorafleet_cluster.ray_internals import result_of
from lorafleet_deployments.intake import listing
from lorafleet_deployments.intake.orders import Destination, Remote, Uploaded
from lorafleet_deployments.settings import BaseSource
from lorafleet_deployments.sharing.shares import Share
from lorafleet_store.blobs import Blobs, new_upload_area
from lorafleet_store.catalog import Catalog
from lorafleet_store.garbage import Garbage
from lorafleet_store.keys import Grant
from lorafleet_store.mixing import plan
from lorafleet_store.mixing.recipe import Recipe
from lorafleet_store.names import check_name, quoted
from lorafleet_store.records import PushOptions, Version

MAX_OPEN = 64  # for each tenant, from the header to the end: each holds gRPC's buffers, or blobs


class Pushes:
    def __init__(
        self,
        directory: Directory,
        catalog: Catalog,
        releases: Releases,
        blobs: Blobs,
        garbage: Garbage,
        intake: DeploymentHandle[Any],
    ) -> None:
        self.states = PushStates(catalog)
        self._directory = directory
        self._catalog = catalog
        self._releases = releases
        self._garbage = garbage
        self._intake: Any = intake
        self._uploads = Uploads(blobs)
        self._open = Tally()

    async def push(
        self, permit: Permit, header: PushHeader, chunks: AsyncIterator[PushAdapterRequest]
    ) -> Version:
        if bool(header.files) == bool(header.uri):
            raise InvalidRequestError("A push begins with a header that has either files or a uri.")
        tenant, area = permit.grant.tenant, new_upload_area()
        options = options_of(header)
        listing.check([(file.path, file.size_bytes) for file in header.files])
        async with AsyncExitStack() as holds:
            with permit.enforced():
                await self._check_name(permit.grant, header.name)
                to = await self._destination(permit.share, header.name, header.base, options)
                size = sum(file.size_bytes for file in header.files)
                to = await holds.enter_async_context(self._admitted(to, header.name, size))
                holds.enter_context(self._garbage.holding_upload(area))
                source = await self._receive(permit.share, header, chunks, area)

            async def push() -> Version:
                with permit.enforced():
                    staged = await result_of(self._intake.push.remote(to, source))
                return await self._releases.add(permit, header.name, staged, not header.no_promote)

            return await self.states.run(tenant, header.name, push, holds.pop_all())

    async def merge(
        self,
        permit: Permit,
        name: str,
        adapters: Sequence[ScaledAdapter],
        recipe: Recipe,
        promote: bool,
    ) -> tuple[Version, float]:
        tenant, relative_error = permit.grant.tenant, 0.0
        await self._check_name(permit.grant, name)
        terms = await self._directory.terms(tenant, adapters)
        if plan.summed(terms) is None:
            raise InvalidRequestError("Name at least one adapter whose scale is not 0.")
        to = await self._destination(
            permit.share, name, terms[0].version.content.base, PushOptions()
        )
        plan.check_summable(terms, to.base)

        async def merge() -> Version:
            nonlocal relative_error
            with permit.enforced():
                staged, relative_error = await result_of(
                    self._intake.merge.remote(to, terms, recipe)
                )
            return await self._releases.add(permit, name, staged, promote)

        holds, parts = AsyncExitStack(), [blob for term in terms for blob in term.version.blobs]
        to = await holds.enter_async_context(self._admitted(to, name, 0))
        holds.enter_context(self._garbage.holding(tenant, parts))
        return await self.states.run(tenant, name, merge, holds), relative_error

    @asynccontextmanager
    async def _admitted(self, to: Destination, name: str, size: int) -> AsyncIterator[Destination]:
        """With a reservation of that size. If it is 0, intake finds out the real one."""
        reservations = self._releases.reservations
        with self._open.one_more(to.tenant) as num_open:
            if num_open > MAX_OPEN:
                raise OverloadedError(
                    f"This tenant has {MAX_OPEN} pushes and merges open. Try again when some have "
                    "ended.",
                    retry_after=IDLE_S,
                )
            async with reservations.holding(to.tenant, name) as reservation:
                try:
                    if reservation:
                        await reservations.declare(reservation, max(size, 1))
                except QuotaExceededError as refusal:
                    await self.states.note_failure(to.tenant, name, refusal)
                    raise
                yield replace(to, reservation=reservation)

    async def _receive(
        self, share: Share, header: PushHeader, chunks: AsyncIterator[PushAdapterRequest], area: str
    ) -> Remote | Uploaded:
        if header.uri:
            allowed = (await self._directory.tenant(share.tenant)).sources
            return Remote(header.uri, allowed, header.hub_token or None)
        return Uploaded(area, await self._uploads.receive(share, header.files, chunks, area))

    async def _check_name(self, grant: Grant, name: str) -> None:
        if self._directory.find_base(check_name(name)):
            raise InvalidRequestError(f"{name} is a base model's id. Choose another name.")
        await self._releases.check_room(grant, name)

    async def _destination(
        self, share: Share, name: str, base: str, options: PushOptions
    ) -> Destination:
        source = await self._choose_base(share.tenant, name, base)
        return Destination(
            share,
            await self._directory.base(source.id),
            source.capabilities,
            (source.model, *source.known_as),
            options.model_copy(update={"accept": (*options.accept, *source.accept)}),
        )

    async def _choose_base(self, tenant: str, name: str, base: str) -> BaseSource:
        sources = self._directory.sources
        choices = f"Name one of this fleet's base models: {', '.join(sources)}."
        if base:
            if source := self._directory.find_base(base):
                return source
            raise NotFoundError(f"There is no base {quoted(base)}. {choices}")
        if adapter := await self._catalog.adapter(tenant, name):
            earlier = adapter.current or adapter.newest
            if source := sources.get(earlier.content.base):
                return source
            raise InvalidRequestError(
                f"{earlier.label} was made for {earlier.content.base}, which is no longer served, "
                f"so this push needs a base (--base). {choices}"
            )
        if len(sources) > 1:
            raise InvalidRequestError(f"This push needs a base (--base). {choices}")
        return next(iter(sources.values()))
