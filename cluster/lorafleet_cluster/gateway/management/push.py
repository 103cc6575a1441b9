"""Runs pushes and merges.

`AdapterPusher` checks the request and reserves its bytes. `UploadReceiver` leaves the files where
intake can read them. From then on the caller may leave: `PushTracker` runs the rest, in which
intake converts the adapter and the version is added.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ray.serve.handle import DeploymentHandle

from lorafleet.errors import (
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    QuotaExceededError,
)
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.access.rate_limits import InFlightCounter
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_cluster.gateway.management.push_request import PushRequest
from lorafleet_cluster.gateway.management.push_tracker import PushTracker
from lorafleet_cluster.gateway.management.upload import IDLE_S, UploadReceiver
from lorafleet_cluster.gateway.management.warmup import AdapterWarmer
from lorafleet_cluster.gateway.request import ScaledAdapter
from lorafleet_cluster.ray_compat import await_or_cancel
from lorafleet_deployments.config import BaseSource
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.intake.deployment import PushDestination
from lorafleet_deployments.intake.handover import PushSource, RemoteSource
from lorafleet_deployments.intake.sources import check_files
from lorafleet_store.archive.journal import AuditJournal
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.storage_quota import StorageQuota, StorageReservation
from lorafleet_store.catalog.versions import StagedVersion, Versions
from lorafleet_store.database import Database
from lorafleet_store.names import Reference, check_name, quoted
from lorafleet_store.records import (
    PushOptions,
    Retention,
    Version,
)
from lorafleet_store.tenants.api_keys import Grant
from lorafleet_store.tensors import mix
from lorafleet_store.tensors.merge import MergeRecipe

MAX_OPEN = 64  # pushes and merges of one tenant. Each holds a transport's buffers, or blobs


class AdapterPusher:
    """Adds versions, from a push or from a merge."""

    def __init__(
        self,
        database: Database,
        resolver: ModelResolver,
        warmer: AdapterWarmer,
        journal: AuditJournal,
        blobs: BlobStore,
        blob_leases: BlobLeases,
        intake: DeploymentHandle[Any],
    ) -> None:
        self._catalog = Catalog(database)
        self._versions = Versions(database)
        self._storage_quota = StorageQuota(database)
        self._resolver = resolver
        self._warmer = warmer
        self._journal = journal
        self._blob_leases = blob_leases
        self._intake: Any = intake
        self._receiver = UploadReceiver(blobs, blob_leases, self._intake_can_take)
        self._tracker = PushTracker(self._catalog)
        self._open = InFlightCounter()

    async def push(
        self, caller: Caller, request: PushRequest, chunks: AsyncIterator[bytes]
    ) -> Version:
        """Receives an adapter, or has intake fetch it, and adds it as a version."""
        if bool(request.files) == bool(request.uri):
            raise InvalidRequestError("A push begins with a header that has either files or a uri.")
        if request.uri and request.from_memory:
            raise InvalidRequestError("A push from memory sends files. Leave the uri out.")
        name, options = request.name, request.options()
        check_files([(file.path, file.size_bytes or 0) for file in request.files])
        size = sum(file.size_bytes or 0 for file in request.files)
        async with AsyncExitStack() as resources:
            with caller.cancel_on_revoke():
                await self._check_name(caller.grant, name)
                destination = await self._destination(caller.share, name, request.base, options)
                destination = await resources.enter_async_context(
                    self._admit(destination, name, size)
                )
                source = await resources.enter_async_context(
                    self._receive(destination, request, chunks)
                )

            async def convert_and_add() -> Version:
                with caller.cancel_on_revoke():
                    staged = await await_or_cancel(self._intake.push.remote(destination, source))
                promote = not request.no_promote
                return await self._add_version(caller, name, staged, promote, options.retention)

            tenant = caller.grant.tenant
            return await self._tracker.run(tenant, name, convert_and_add, resources.pop_all())

    async def merge(
        self,
        caller: Caller,
        name: str,
        adapters: Sequence[ScaledAdapter],
        recipe: MergeRecipe,
        promote: bool,
        options: PushOptions,
    ) -> tuple[Version, float]:
        """Has intake merge adapters. Returns the new version, and its error against the sum."""
        tenant, relative_error = caller.grant.tenant, 0.0
        await self._check_name(caller.grant, name)
        terms = await self._resolver.terms(tenant, adapters)
        if mix.mix_content(terms) is None:
            raise InvalidRequestError("Name at least one adapter whose scale is not 0.")
        base = terms[0].version.content.base
        destination = await self._destination(caller.share, name, base, options)
        mix.check_mixable(terms, destination.base)

        async def merge_and_add() -> Version:
            nonlocal relative_error
            with caller.cancel_on_revoke():
                merging = self._intake.merge.remote(destination, terms, recipe)
                staged, relative_error = await await_or_cancel(merging)
            return await self._add_version(caller, name, staged, promote)

        resources = AsyncExitStack()
        destination = await resources.enter_async_context(self._admit(destination, name, size=0))
        inputs = [blob for term in terms for blob in term.version.blobs]
        resources.enter_context(self._blob_leases.lease(tenant, inputs))
        return await self._tracker.run(tenant, name, merge_and_add, resources), relative_error

    async def drain(self) -> None:
        """Waits for the running pushes and merges, which go on when their callers leave."""
        await self._tracker.drain()

    async def _check_name(self, grant: Grant, name: str) -> None:
        """Refuses a name that is wrong, or that the tenant's quotas have no room for."""
        if self._resolver.find_base(check_name(name)):
            raise InvalidRequestError(f"{name} is a base model's id. Choose another name.")
        await self._versions.check_quotas(grant.tenant, name, blobs={})

    async def _destination(
        self, share: Share, name: str, base: str, options: PushOptions
    ) -> PushDestination:
        source = await self._choose_base(share.tenant, name, base)
        return PushDestination(
            share,
            await self._resolver.base(source.id),
            source.capabilities,
            (source.model, *source.known_as),
            options.model_copy(update={"accept": (*options.accept, *source.accept)}),
        )

    async def _choose_base(self, tenant: str, name: str, base: str) -> BaseSource:
        """Returns the base that is named, or else the adapter's earlier one, or the only one."""
        sources = self._resolver.sources
        choices = f"Name one of this fleet's base models: {', '.join(sources)}."
        if base:
            if source := self._resolver.find_base(base):
                return source
            raise NotFoundError(f"There is no base {quoted(base)}. {choices}")
        if earlier := await self._catalog.current_or_newest(tenant, name):
            if source := sources.get(earlier.content.base):
                return source
            raise InvalidRequestError(
                f"{earlier.label} was made for {earlier.content.base}, which is no longer served, "
                f"so this push needs a base (--base). {choices}"
            )
        if len(sources) > 1:
            raise InvalidRequestError(f"This push needs a base (--base). {choices}")
        return next(iter(sources.values()))

    @asynccontextmanager
    async def _admit(
        self, destination: PushDestination, name: str, size: int
    ) -> AsyncIterator[PushDestination]:
        """Counts the push as open, and reserves its bytes. A `size` of 0 is not known yet."""
        tenant = destination.tenant
        with self._open.track(tenant) as num_open:
            if num_open > MAX_OPEN:
                raise OverloadedError(
                    f"This tenant has {MAX_OPEN} pushes and merges open. Try again when some have "
                    "ended.",
                    retry_after=IDLE_S,
                )
            async with self._storage_quota.reserve(tenant, name) as reservation:
                await self._declare(reservation, size)
                yield replace(destination, reservation=reservation)

    async def _declare(self, reservation: StorageReservation | None, size: int) -> None:
        """Reserves this many bytes in all, or records that the push is over its tenant's quota."""
        if reservation is None:
            return
        try:
            await self._storage_quota.declare(reservation, max(size, 1))
        except QuotaExceededError as refusal:
            await self._tracker.record_failure(reservation.tenant, reservation.name, refusal)
            raise

    @asynccontextmanager
    async def _receive(
        self, to: PushDestination, request: PushRequest, chunks: AsyncIterator[bytes]
    ) -> AsyncIterator[PushSource]:
        """Receives the files, if there are any, and yields where intake finds the adapter."""
        if request.uri:
            allowed = (await self._resolver.tenant(to.tenant)).sources
            yield RemoteSource(request.uri, allowed, request.hub_token or None)
            return
        declare = partial(self._declare, to.reservation)
        async with self._receiver.receive(to.share, request.files, chunks, declare) as source:
            yield source

    async def _intake_can_take(self, spool: Path) -> bool:
        return bool(await await_or_cancel(self._intake.can_take.remote(spool)))

    async def _add_version(
        self,
        caller: Caller,
        name: str,
        staged: StagedVersion,
        promote: bool,
        retention: Retention | None = None,
    ) -> Version:
        """Warms the version if it is to be promoted, and commits it.

        A revocation never interrupts the transaction, which checks the key and the tenant itself.
        """
        grant = caller.grant
        with self._blob_leases.lease(grant.tenant, staged.blobs):
            if promote:
                await self._versions.check(name, staged, grant)  # warming evicts others' adapters
                with caller.cancel_on_revoke():
                    alias, contents = Reference(name), [staged.content]
                    await self._warmer.warm_before_alias_move(grant.tenant, alias, contents)
            pinned = await self._warmer.pinned_versions(grant.tenant, name)
            version = await self._versions.add(
                name, staged, grant.actor, promote, grant, retention, pinned
            )
        # Before it is acknowledged, it must hold on this gateway and after a restore.
        self._resolver.invalidate()
        await self._journal.sync()
        return version
