"""Runs pushes and merges.

`AdapterPusher` checks the request and reserves its bytes. `UploadReceiver` leaves the files in the
blob store. From then on the caller may leave: `PushTracker` runs the rest, in which intake converts
the adapter and the version is added.
"""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, BinaryIO, TypeVar

import redis
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, Json
from ray.serve.handle import DeploymentHandle

from lorafleet.errors import (
    AdapterRefusedError,
    DeadlineExceededError,
    InvalidRequestError,
    LorafleetError,
    NotFoundError,
    OverloadedError,
    QuotaExceededError,
)
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.access.rate_limits import InFlightCounter
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_cluster.gateway.management.warmup import AdapterWarmer
from lorafleet_cluster.gateway.request import ScaledAdapter
from lorafleet_cluster.ray_compat import await_or_cancel
from lorafleet_cluster.validation import validating_request
from lorafleet_deployments.config import BaseSource
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.intake.deployment import PushDestination, RemoteSource, UploadedSource
from lorafleet_deployments.intake.sources import DeclareSize, check_files
from lorafleet_store.archive.journal import AuditJournal
from lorafleet_store.blobs.disk import (
    check_free_space,
    remove_abandoned_scratch,
    scratch_folder,
    translate_disk_full,
    write_above_floor,
)
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.blobs.store import BlobStore, digest_of, new_upload_area
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.storage_quota import StorageQuota, StorageReservation
from lorafleet_store.catalog.versions import StagedVersion, Versions
from lorafleet_store.database import Database
from lorafleet_store.names import Reference, check_name, quoted
from lorafleet_store.records import (
    MAX_DEFAULT_BYTES,
    Defaults,
    Push,
    PushOptions,
    SamplingDefaults,
    TemplateVariables,
    Version,
)
from lorafleet_store.tenants.api_keys import Grant
from lorafleet_store.tensors import mix
from lorafleet_store.tensors.merge import MergeRecipe

logger = logging.getLogger(__name__)

MAX_OPEN = 64  # pushes and merges of one tenant. Each holds a transport's buffers, or blobs
MAX_UPLOADS, MAX_UPLOADS_PER_TENANT = 32, 4  # at once. Each is spooled on this gateway's disk
UPLOAD_TIMEOUT_S = 3600
IDLE_S = 30  # how far an upload may fall behind MIN_BYTES_PER_S
MIN_BYTES_PER_S = 64 << 10
DECLARE_EVERY_BYTES = 8 << 20  # of a file whose size was not announced
RUNNING_TTL_S = 30  # unless renewed, so that the state "running" does not outlast a dead gateway

T = TypeVar("T")


class FileHeader(BaseModel):
    """Announces one file of an upload."""

    path: str = ""
    size_bytes: int | None = 0  # None: it is the only file, and ends where the stream does


class PushRequest(BaseModel):
    """What a push says before its files' bytes. Its fields are those of gRPC's `PushHeader`."""

    name: str = ""
    base: str = ""
    files: list[FileHeader] = []
    uri: str = ""
    hub_token: str = Field("", repr=False)
    no_promote: bool = False
    accept: list[str] = []
    defaults: dict[str, Any] = {}  # `options` checks them, so that a refusal names the bare field

    def options(self) -> PushOptions:
        """Returns what the push asks for beside its files, or refuses a wrong value."""
        with validating_request():
            sent = _RequestedDefaults.model_validate(self.defaults)
            sampling = sent.model_dump(include=set(SamplingDefaults.model_fields))
            defaults = Defaults(
                sampling=SamplingDefaults(**sampling),
                template_variables=sent.chat_template_kwargs,
                system_prompt=sent.system_prompt,
            )
            return PushOptions.model_validate({"accept": set(self.accept), "defaults": defaults})


def _check_length(text: str) -> str:
    if len(text.encode()) > MAX_DEFAULT_BYTES:
        raise ValueError(f"Send at most {MAX_DEFAULT_BYTES:,} bytes")
    return text


def _check_storable(variables: dict[str, Any]) -> dict[str, Any]:
    json.dumps(variables, allow_nan=False)  # a record would hold null in the place of NaN
    return variables


class _RequestedDefaults(SamplingDefaults):
    """A version's defaults under the names that callers use, so that a refusal uses them too."""

    chat_template_kwargs: Annotated[
        Json[TemplateVariables], BeforeValidator(_check_length), AfterValidator(_check_storable)
    ] = Field({})
    system_prompt: Annotated[str | None, BeforeValidator(_check_length)] = None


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
        self._receiver = UploadReceiver(blobs)
        self._tracker = PushTracker(self._catalog)
        self._open = InFlightCounter()

    async def push(
        self, caller: Caller, request: PushRequest, chunks: AsyncIterator[bytes]
    ) -> Version:
        """Receives an adapter, or has intake fetch it, and adds it as a version."""
        if bool(request.files) == bool(request.uri):
            raise InvalidRequestError("A push begins with a header that has either files or a uri.")
        name, options, area = request.name, request.options(), new_upload_area()
        check_files([(file.path, file.size_bytes or 0) for file in request.files])
        size = sum(file.size_bytes or 0 for file in request.files)
        async with AsyncExitStack() as resources:
            with caller.cancel_on_revoke():
                await self._check_name(caller.grant, name)
                destination = await self._destination(caller.share, name, request.base, options)
                destination = await resources.enter_async_context(
                    self._admit(destination, name, size)
                )
                resources.enter_context(self._blob_leases.lease_upload(area))
                source = await self._receive(destination, request, chunks, area)

            async def convert_and_add() -> Version:
                with caller.cancel_on_revoke():
                    staged = await await_or_cancel(self._intake.push.remote(destination, source))
                return await self._add_version(caller, name, staged, not request.no_promote)

            tenant = caller.grant.tenant
            return await self._tracker.run(tenant, name, convert_and_add, resources.pop_all())

    async def merge(
        self,
        caller: Caller,
        name: str,
        adapters: Sequence[ScaledAdapter],
        recipe: MergeRecipe,
        promote: bool,
    ) -> tuple[Version, float]:
        """Has intake merge adapters. Returns the new version, and its error against the sum."""
        tenant, relative_error = caller.grant.tenant, 0.0
        await self._check_name(caller.grant, name)
        terms = await self._resolver.terms(tenant, adapters)
        if mix.mix_content(terms) is None:
            raise InvalidRequestError("Name at least one adapter whose scale is not 0.")
        base = terms[0].version.content.base
        destination = await self._destination(caller.share, name, base, PushOptions())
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

    async def _receive(
        self, to: PushDestination, request: PushRequest, chunks: AsyncIterator[bytes], area: str
    ) -> RemoteSource | UploadedSource:
        """Receives the files, if there are any, and returns where intake finds the adapter."""
        if request.uri:
            allowed = (await self._resolver.tenant(to.tenant)).sources
            return RemoteSource(request.uri, allowed, request.hub_token or None)
        declare = partial(self._declare, to.reservation)
        digests = await self._receiver.receive(to.share, request.files, chunks, area, declare)
        return UploadedSource(area, digests)

    async def _add_version(
        self, caller: Caller, name: str, staged: StagedVersion, promote: bool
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
            version = await self._versions.add(name, staged, grant.actor, promote, grant)
        # Before it is acknowledged, it must hold on this gateway and after a restore.
        self._resolver.invalidate()
        await self._journal.sync()
        return version


class UploadReceiver:
    """Spools uploads on this gateway's disk, and then leaves them in the blob store for intake."""

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._semaphore = FairSemaphore(MAX_UPLOADS, MAX_UPLOADS_PER_TENANT)
        self._threads = ThreadPoolExecutor(MAX_UPLOADS, "upload")
        remove_abandoned_scratch()

    async def receive(
        self,
        share: Share,
        files: Sequence[FileHeader],
        chunks: AsyncIterator[bytes],
        area: str,
        declare_size: DeclareSize,
    ) -> dict[str, str]:
        """Returns each path's digest. Nothing is stored until the whole upload has arrived."""
        size = sum(file.size_bytes or 0 for file in files)
        async with self._semaphore.acquire(share):
            with translate_disk_full("the upload"), scratch_folder() as spool:
                check_free_space(spool, size)
                await self._blobs.check_free_space(size)
                reader = _MinRateReader(chunks)
                copies = {file.path: spool / str(index) for index, file in enumerate(files)}
                for file in files:
                    with copies[file.path].open("wb") as output:
                        if file.size_bytes is None:
                            await self._spool_to_end(file.path, reader, output, declare_size)
                        else:
                            await self._spool(file.path, file.size_bytes, reader, output)
                while (chunk := await reader.read()) is not None:
                    if chunk:
                        raise InvalidRequestError("The upload has more bytes than it listed.")
                return await self._store(copies, area)

    async def _spool(
        self, path: str, size: int, reader: "_MinRateReader", output: BinaryIO
    ) -> None:
        while output.tell() < size:
            chunk = await reader.read()
            if chunk is None:
                raise AdapterRefusedError(
                    f"The upload is truncated: it ended after {output.tell():,} of the "
                    f"{size:,} bytes of {quoted(path)}. Push it again."
                )
            if output.tell() + len(chunk) > size:
                raise InvalidRequestError(
                    f"The upload has more bytes of {quoted(path)} than its header lists."
                )
            await self._write(output, chunk)

    async def _spool_to_end(
        self, path: str, reader: "_MinRateReader", output: BinaryIO, declare_size: DeclareSize
    ) -> None:
        """Spools a file of unknown size, and holds it to the limits and the quota as it grows."""
        size = declared = 0
        while (chunk := await reader.read()) is not None:
            size += len(chunk)
            check_files([(path, size)])
            if size - declared >= DECLARE_EVERY_BYTES:
                await declare_size(declared := size)
            await self._write(output, chunk)
        await declare_size(size)
        await self._blobs.check_free_space(size)

    async def _write(self, output: BinaryIO, chunk: bytes) -> None:
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self._threads, write_above_floor, output, chunk)

    async def _store(self, copies: Mapping[str, Path], area: str) -> dict[str, str]:
        digests: dict[str, str] = {}
        loop = asyncio.get_running_loop()
        try:
            for path, copy in copies.items():
                digest = await loop.run_in_executor(self._threads, digest_of, copy)
                digests[path] = await self._blobs.put(area, copy, digest)
        except BaseException:
            await self._blobs.discard(area, digests.values())  # while they are still reserved
            raise
        return digests


class _MinRateReader:
    """Reads an upload's chunks, and fails an upload that is too slow or too long.

    Waiting spends an allowance of time, and bytes earn it back. Our own delays cost nothing.
    """

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._allowance_s: float = IDLE_S
        self._deadline = time.monotonic() + UPLOAD_TIMEOUT_S

    async def read(self) -> bytes | None:
        """Returns the next chunk, or None after the last."""
        if (start := time.monotonic()) > self._deadline:
            raise DeadlineExceededError(
                f"The upload took over {UPLOAD_TIMEOUT_S} s. Push it from the hub or from a bucket."
            )
        chunk = await _next_within(self._chunks, self._allowance_s)
        earned_s = len(chunk or b"") / MIN_BYTES_PER_S
        self._allowance_s = min(self._allowance_s + earned_s - (time.monotonic() - start), IDLE_S)
        return chunk


async def receive_header(messages: AsyncIterator[T]) -> T | None:
    """Returns the first message of a push's stream, or fails as a stalled upload does."""
    return await _next_within(messages, IDLE_S)


async def _next_within(messages: AsyncIterator[T], timeout_s: float) -> T | None:
    try:
        async with asyncio.timeout(timeout_s):
            return await anext(messages, None)
    except TimeoutError:
        raise DeadlineExceededError(
            f"The upload stalled: it fell {IDLE_S} s behind the least rate of "
            f"{MIN_BYTES_PER_S >> 10} KiB/s. Push it again, or from the hub or a bucket."
        ) from None


PushWork = Callable[[], Awaitable[Version]]


class PushTracker:
    """Runs each push to its end and records its state, whether or not its caller stays."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._running: set[asyncio.Task[Version]] = set()

    async def run(
        self, tenant: str, name: str, work: PushWork, resources: AsyncExitStack
    ) -> Version:
        """Runs the work in a task of its own, and closes `resources` when that ends in any way."""

        async def run() -> Version:
            async with resources:
                return await self._run_and_record(tenant, name, work)

        task = asyncio.create_task(run())
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return await asyncio.shield(task)

    async def record_failure(self, tenant: str, name: str, error: LorafleetError) -> None:
        await self._record_outcome(tenant, Push(name=name, state="failed", error=str(error)))

    async def drain(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)

    def _on_done(self, task: asyncio.Task[Version]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio logs it, if the caller has left

    async def _run_and_record(self, tenant: str, name: str, work: PushWork) -> Version:
        await self._catalog.pushes.record(tenant, Push(name=name, state="running"), RUNNING_TTL_S)
        renewing = asyncio.create_task(self._renew_forever(tenant, name))
        try:
            with sanitize_errors():
                version = await work()
        except LorafleetError as error:
            await self.record_failure(tenant, name, error)
            raise
        finally:
            renewing.cancel()
        succeeded = Push(name=name, state="succeeded", version=version.number)
        await self._record_outcome(tenant, succeeded)
        return version

    async def _record_outcome(self, tenant: str, push: Push) -> None:
        """Records how a push ended. If Redis fails, the outcome stands and "running" expires."""
        try:
            await self._catalog.pushes.record(tenant, push)
        except redis.RedisError as error:
            logger.warning("Could not note that a push to %s %s: %s", push.name, push.state, error)

    async def _renew_forever(self, tenant: str, name: str) -> None:
        while True:
            await asyncio.sleep(RUNNING_TTL_S / 6)
            with suppress(redis.RedisError):
                await self._catalog.pushes.extend(tenant, name, RUNNING_TTL_S)
