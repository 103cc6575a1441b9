"""Pushes and merges: checks them, receives the files, has intake convert them, and adds the version."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import redis
from pydantic import AfterValidator, BeforeValidator, Field, Json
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
from lorafleet.v1.adapters_pb2 import PushAdapterRequest, PushHeader, UploadedFile
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.access.rate_limits import InFlightCounter
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_cluster.gateway.api.grpc.convert import set_fields
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_cluster.gateway.management.adapters import Releases
from lorafleet_cluster.gateway.request import ScaledAdapter
from lorafleet_cluster.ray_compat import await_or_cancel
from lorafleet_cluster.validation import validating_request
from lorafleet_deployments.config import BaseSource
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.intake import sources as listing
from lorafleet_deployments.intake.deployment import PushDestination, RemoteSource, UploadedSource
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
from lorafleet_store.names import check_name, quoted
from lorafleet_store.option_types import MAX_DEFAULT_BYTES, TemplateVariables
from lorafleet_store.records import Defaults, Push, PushOptions, SamplingDefaults, Version
from lorafleet_store.tenants.api_keys import Grant
from lorafleet_store.tensors import mix
from lorafleet_store.tensors.merge import MergeRecipe

# Checks what a push's header asks for, before any of its files is received.


def _is_short(text: str) -> str:
    if len(text.encode()) > MAX_DEFAULT_BYTES:
        raise ValueError(f"Send at most {MAX_DEFAULT_BYTES:,} bytes")
    return text


def _is_storable(variables: dict[str, Any]) -> dict[str, Any]:
    json.dumps(variables, allow_nan=False)  # a record would hold null in the place of NaN
    return variables


class _Sent(SamplingDefaults):
    """Under the names that the caller used, so that a refusal names them too."""

    chat_template_kwargs: Annotated[
        Json[TemplateVariables], BeforeValidator(_is_short), AfterValidator(_is_storable)
    ] = Field({})
    system_prompt: Annotated[str | None, BeforeValidator(_is_short)] = None


def options_of(header: PushHeader) -> PushOptions:
    with validating_request():
        sent = _Sent.model_validate(set_fields(header.defaults))
        defaults = Defaults(
            sampling=SamplingDefaults(**sent.model_dump(include={*SamplingDefaults.model_fields})),
            template_variables=sent.chat_template_kwargs,
            system_prompt=sent.system_prompt,
        )
        return PushOptions.model_validate({"accept": set(header.accept), "defaults": defaults})


# Receives a push's files, and leaves them in the blob store for intake.


AT_ONCE, FOR_A_TENANT = 32, 4  # each is spooled on this disk
TIME_LIMIT_S = 3600
IDLE_S = 30
MIN_BYTES_PER_S = 64 << 10


class Uploads:
    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._turns = FairSemaphore(AT_ONCE, FOR_A_TENANT)
        self._threads = ThreadPoolExecutor(AT_ONCE, "upload")
        remove_abandoned_scratch()

    async def receive(
        self,
        share: Share,
        files: Sequence[UploadedFile],
        messages: AsyncIterator[PushAdapterRequest],
        area: str,
    ) -> dict[str, str]:
        """Returns each path's digest. Nothing is stored until the whole upload has arrived."""
        size = sum(file.size_bytes for file in files)
        async with self._turns.acquire(share):
            with translate_disk_full("the upload"), scratch_folder() as spool:
                check_free_space(spool, size)
                await self._blobs.check_free_space(size)
                copies = await _spool(files, _Paced(messages), spool, self._threads)
                return await self._store(copies, area)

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


async def header_of(messages: AsyncIterator[PushAdapterRequest]) -> PushHeader:
    return (await _Paced(messages).next() or PushAdapterRequest()).header


class _Paced:
    """Waiting spends an allowance of time, and bytes earn it back. Our own delays cost nothing."""

    def __init__(self, messages: AsyncIterator[PushAdapterRequest]) -> None:
        self._messages = messages
        self._allowance_s: float = IDLE_S
        self._end = time.monotonic() + TIME_LIMIT_S

    async def next(self) -> PushAdapterRequest | None:
        if (start := time.monotonic()) > self._end:
            raise DeadlineExceededError(
                f"The upload took over {TIME_LIMIT_S} s. Push it from the hub or from a bucket."
            )
        try:
            async with asyncio.timeout(self._allowance_s):
                message = await anext(self._messages, None)
        except TimeoutError:
            raise DeadlineExceededError(
                f"The upload stalled: it fell {IDLE_S} s behind the least rate of "
                f"{MIN_BYTES_PER_S >> 10} KiB/s. Push it again, or from the hub or a bucket."
            ) from None
        earned_s = len(message.chunk) / MIN_BYTES_PER_S if message else 0
        self._allowance_s = min(self._allowance_s + earned_s - (time.monotonic() - start), IDLE_S)
        return message


async def _spool(
    files: Sequence[UploadedFile], messages: _Paced, spool: Path, threads: Executor
) -> dict[str, Path]:
    copies = {file.path: spool / str(index) for index, file in enumerate(files)}
    for file in files:
        await _receive_file(file, messages, copies[file.path], threads)
    while (message := await messages.next()) is not None:
        if message.chunk:
            raise InvalidRequestError("The upload has more bytes than it listed.")
    return copies


async def _receive_file(
    file: UploadedFile, messages: _Paced, copy: Path, threads: Executor
) -> None:
    loop = asyncio.get_running_loop()
    with copy.open("wb") as output:
        while output.tell() < file.size_bytes:
            message = await messages.next()
            if message is None:
                raise AdapterRefusedError(
                    f"The upload is truncated: it ended after {output.tell():,} of the "
                    f"{file.size_bytes:,} bytes of {quoted(file.path)}. Push it again."
                )
            if output.tell() + len(message.chunk) > file.size_bytes:
                raise InvalidRequestError(
                    f"The upload has more bytes of {quoted(file.path)} than its header lists."
                )
            await loop.run_in_executor(threads, write_above_floor, output, message.chunk)


# Runs a push to its end and records how that went, whether or not its caller stays.


logger = logging.getLogger(__name__)

RUNNING_KEPT_S = 30  # unless renewed, so that "running" does not outlast a gateway's death

PushWork = Callable[[], Awaitable[Version]]


class PushTracker:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._running: set[asyncio.Task[Version]] = set()

    async def run(self, tenant: str, name: str, work: PushWork, holds: AsyncExitStack) -> Version:
        """`holds` is closed when the work has ended, in any way."""

        async def run() -> Version:
            async with holds:
                return await self._recorded(tenant, name, work)

        task = asyncio.create_task(run())
        self._running.add(task)
        task.add_done_callback(self._forget)
        return await asyncio.shield(task)

    async def note_failure(self, tenant: str, name: str, error: LorafleetError) -> None:
        await self._note_ending(tenant, Push(name=name, state="failed", error=str(error)))

    async def drain(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)

    def _forget(self, task: asyncio.Task[Version]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio logs it, if the caller has left

    async def _recorded(self, tenant: str, name: str, work: PushWork) -> Version:
        await self._catalog.record_push(tenant, Push(name=name, state="running"), RUNNING_KEPT_S)
        renewing = asyncio.create_task(self._keep_renewing(tenant, name))
        try:
            with sanitize_errors():
                version = await work()
        except LorafleetError as error:
            await self.note_failure(tenant, name, error)
            raise
        finally:
            renewing.cancel()
        await self._note_ending(tenant, Push(name=name, state="succeeded", version=version.number))
        return version

    async def _note_ending(self, tenant: str, push: Push) -> None:
        """The outcome stands even if it cannot be noted. Then "running" just lapses."""
        try:
            await self._catalog.record_push(tenant, push)
        except redis.RedisError as error:
            logger.warning("Could not note that a push to %s %s: %s", push.name, push.state, error)

    async def _keep_renewing(self, tenant: str, name: str) -> None:
        while True:
            await asyncio.sleep(RUNNING_KEPT_S / 6)
            with suppress(redis.RedisError):
                await self._catalog.extend_push(tenant, name, RUNNING_KEPT_S)


# Pushes and merges: checks them, has intake store their blobs, and releases the result.


MAX_OPEN = 64  # for each tenant, from the header to the end: each holds gRPC's buffers, or blobs


class Pushes:
    def __init__(
        self,
        resolver: ModelResolver,
        catalog: Catalog,
        releases: Releases,
        blobs: BlobStore,
        blob_leases: BlobLeases,
        intake: DeploymentHandle[Any],
    ) -> None:
        self.states = PushTracker(catalog)
        self._resolver = resolver
        self._catalog = catalog
        self._releases = releases
        self._blob_leases = blob_leases
        self._intake: Any = intake
        self._uploads = Uploads(blobs)
        self._open = InFlightCounter()

    async def push(
        self, caller: Caller, header: PushHeader, chunks: AsyncIterator[PushAdapterRequest]
    ) -> Version:
        if bool(header.files) == bool(header.uri):
            raise InvalidRequestError("A push begins with a header that has either files or a uri.")
        tenant, area = caller.grant.tenant, new_upload_area()
        options = options_of(header)
        listing.check_files([(file.path, file.size_bytes) for file in header.files])
        async with AsyncExitStack() as holds:
            with caller.cancel_on_revoke():
                await self._check_name(caller.grant, header.name)
                to = await self._destination(caller.share, header.name, header.base, options)
                size = sum(file.size_bytes for file in header.files)
                to = await holds.enter_async_context(self._admitted(to, header.name, size))
                holds.enter_context(self._blob_leases.lease_upload(area))
                source = await self._receive(caller.share, header, chunks, area)

            async def push() -> Version:
                with caller.cancel_on_revoke():
                    staged = await await_or_cancel(self._intake.push.remote(to, source))
                return await self._releases.add(caller, header.name, staged, not header.no_promote)

            return await self.states.run(tenant, header.name, push, holds.pop_all())

    async def merge(
        self,
        caller: Caller,
        name: str,
        adapters: Sequence[ScaledAdapter],
        recipe: MergeRecipe,
        promote: bool,
    ) -> tuple[Version, float]:
        tenant, relative_error = caller.grant.tenant, 0.0
        await self._check_name(caller.grant, name)
        terms = await self._resolver.terms(tenant, adapters)
        if mix.mix_content(terms) is None:
            raise InvalidRequestError("Name at least one adapter whose scale is not 0.")
        to = await self._destination(
            caller.share, name, terms[0].version.content.base, PushOptions()
        )
        mix.check_mixable(terms, to.base)

        async def merge() -> Version:
            nonlocal relative_error
            with caller.cancel_on_revoke():
                staged, relative_error = await await_or_cancel(
                    self._intake.merge.remote(to, terms, recipe)
                )
            return await self._releases.add(caller, name, staged, promote)

        holds, parts = AsyncExitStack(), [blob for term in terms for blob in term.version.blobs]
        to = await holds.enter_async_context(self._admitted(to, name, 0))
        holds.enter_context(self._blob_leases.lease(tenant, parts))
        return await self.states.run(tenant, name, merge, holds), relative_error

    @asynccontextmanager
    async def _admitted(
        self, to: PushDestination, name: str, size: int
    ) -> AsyncIterator[PushDestination]:
        """With a reservation of that size. If it is 0, intake finds out the real one."""
        reservations = self._releases.reservations
        with self._open.track(to.tenant) as num_open:
            if num_open > MAX_OPEN:
                raise OverloadedError(
                    f"This tenant has {MAX_OPEN} pushes and merges open. Try again when some have "
                    "ended.",
                    retry_after=IDLE_S,
                )
            async with reservations.reserve(to.tenant, name) as reservation:
                try:
                    if reservation:
                        await reservations.declare(reservation, max(size, 1))
                except QuotaExceededError as refusal:
                    await self.states.note_failure(to.tenant, name, refusal)
                    raise
                yield replace(to, reservation=reservation)

    async def _receive(
        self, share: Share, header: PushHeader, chunks: AsyncIterator[PushAdapterRequest], area: str
    ) -> RemoteSource | UploadedSource:
        if header.uri:
            allowed = (await self._resolver.tenant(share.tenant)).sources
            return RemoteSource(header.uri, allowed, header.hub_token or None)
        return UploadedSource(area, await self._uploads.receive(share, header.files, chunks, area))

    async def _check_name(self, grant: Grant, name: str) -> None:
        if self._resolver.find_base(check_name(name)):
            raise InvalidRequestError(f"{name} is a base model's id. Choose another name.")
        await self._releases.check_quotas(grant, name)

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
