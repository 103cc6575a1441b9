"""The asyncio client. It mirrors `client`, where the verbs are documented."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar, Unpack, cast

import grpc

from lorafleet import _replies, _requests
from lorafleet._endpoint import find_endpoint
from lorafleet._rpc_errors import cut_short, translated
from lorafleet._upload import Upload
from lorafleet.client import DEFAULT_TIMEOUT, Client
from lorafleet.options import GenerationOptions
from lorafleet.types import (
    Adapter,
    Base,
    FleetStatus,
    Generation,
    Merged,
    MergeMethod,
    Message,
    OnProgress,
    PullFormat,
    Push,
    ScaledAdapter,
    Tenant,
    Version,
)
from lorafleet.v1 import adapters_pb2, fleet_pb2, inference_pb2
from lorafleet.v1.adapters_pb2_grpc import AdapterServiceStub
from lorafleet.v1.fleet_pb2_grpc import FleetServiceStub
from lorafleet.v1.inference_pb2_grpc import InferenceServiceStub
from lorafleet.v1.tenants_pb2_grpc import TenantServiceStub

if TYPE_CHECKING:  # these exist only as types
    from lorafleet.v1.adapters_pb2_grpc import AdapterServiceAsyncStub
    from lorafleet.v1.fleet_pb2_grpc import FleetServiceAsyncStub
    from lorafleet.v1.inference_pb2_grpc import InferenceServiceAsyncStub
    from lorafleet.v1.tenants_pb2_grpc import TenantServiceAsyncStub

Request = TypeVar("Request")
Reply = TypeVar("Reply")


class _Stubs:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self.adapters = cast("AdapterServiceAsyncStub", AdapterServiceStub(channel))
        self.fleet = cast("FleetServiceAsyncStub", FleetServiceStub(channel))
        self.inference = cast("InferenceServiceAsyncStub", InferenceServiceStub(channel))
        self.tenants = cast("TenantServiceAsyncStub", TenantServiceStub(channel))


class AsyncClient:
    """Like `Client`, for one event loop.

    async with lorafleet.AsyncClient() as client:
        async for part in client.model("support").stream_chat("Where is my parcel?"):
            print(part.text, end="")
    """

    def __init__(
        self,
        address: str | None = None,
        api_key: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._endpoint = find_endpoint(address, api_key)
        self.address = self._endpoint.address
        self.timeout = timeout

    def model(self, name: str) -> "AsyncModel":
        return AsyncModel(self, name)

    async def adapters(self) -> AsyncIterator[Adapter]:
        request = adapters_pb2.ListAdaptersRequest()
        while True:
            page = await self._call(self._stubs.adapters.ListAdapters, request)
            for adapter in page.adapters:
                yield _replies.adapter(adapter)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def bases(self) -> list[Base]:
        reply = await self._call(self._stubs.fleet.ListBases, fleet_pb2.ListBasesRequest())
        return [_replies.base(each) for each in reply.bases]

    async def status(self) -> FleetStatus:
        request = fleet_pb2.GetFleetStatusRequest()
        return _replies.fleet_status(await self._call(self._stubs.fleet.GetFleetStatus, request))

    async def keep_warm(self, model: str, copies: int = 1, tenant: str | None = None) -> None:
        request = _requests.request(
            fleet_pb2.KeepWarmRequest, model=model, copies=copies, tenant=tenant
        )
        await self._call(self._stubs.fleet.KeepWarm, request)

    async def cordon(self, replica: str, *, undo: bool = False) -> None:
        request = _requests.request(fleet_pb2.CordonReplicaRequest, replica=replica, undo=undo)
        await self._call(self._stubs.fleet.CordonReplica, request)

    async def update_tenant(
        self,
        name: str,
        *,
        weight: float | None = None,
        sources: Sequence[str] | None = None,
        max_mixes: int | None = None,
    ) -> Tenant:
        request = _requests.update_tenant(name, sources, weight=weight, max_mixes=max_mixes)
        return _replies.tenant(await self._call(self._stubs.tenants.UpdateTenant, request))

    async def close(self) -> None:
        await self._stubs.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @cached_property
    def _stubs(self) -> _Stubs:
        # A channel belongs to the loop it was made in, and a client may be made before any runs.
        return _Stubs(grpc.aio.insecure_channel(self.address, self._endpoint.channel_options))

    def _deadline(self, timeout: float | None) -> float | None:
        return self.timeout if timeout is None else timeout

    async def _call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[Request, Reply]",
        request: Request,
        seconds: float | None = None,
    ) -> Reply:
        with translated(self.address):
            return await method(
                request, timeout=self._deadline(seconds), metadata=self._endpoint.metadata
            )

    async def _stream(
        self, request: inference_pb2.StreamGenerateRequest, seconds: float | None
    ) -> AsyncGenerator[Generation, None]:
        finished = False
        with translated(self.address):
            call = self._stubs.inference.StreamGenerate(
                request, timeout=self._deadline(seconds), metadata=self._endpoint.metadata
            )
            try:
                async for part in call:
                    finished = bool(part.finish_reason)
                    yield _replies.generation(part)
            finally:
                call.cancel()
        if not finished:
            raise cut_short(self.address)

    def _blocking(self) -> Client:
        """For a thread that reads or writes files. If the task is cancelled, closing ends the call.

        It also reports a push's early refusal faithfully, where grpc.aio may report the write that
        failed because of it.
        """
        return Client(self.address, self._endpoint.key, self.timeout)


class AsyncModel:
    """Like `Model`, with verbs to await and streams for `async for`."""

    def __init__(self, client: AsyncClient, name: str) -> None:
        self._client = client
        self.name = _requests.model_name(name)

    async def complete(
        self, prompt: str | Sequence[int], **options: Unpack[GenerationOptions]
    ) -> Generation:
        return await self._generate(_requests.plain_prompt(prompt), options)

    async def chat(
        self, messages: str | Sequence[Message], **options: Unpack[GenerationOptions]
    ) -> Generation:
        return await self._generate(_requests.chat_prompt(messages), options)

    def stream_complete(
        self, prompt: str | Sequence[int], **options: Unpack[GenerationOptions]
    ) -> AsyncGenerator[Generation, None]:
        return self._stream(_requests.plain_prompt(prompt), options)

    def stream_chat(
        self, messages: str | Sequence[Message], **options: Unpack[GenerationOptions]
    ) -> AsyncGenerator[Generation, None]:
        return self._stream(_requests.chat_prompt(messages), options)

    async def push(
        self,
        source: str | os.PathLike[str],
        base: str | None = None,
        on_progress: OnProgress | None = None,
        *,
        hub_token: str | None = None,
    ) -> Version:
        upload = await asyncio.to_thread(Upload, self.name, source, base, on_progress, hub_token)
        with self._client._blocking() as client:
            return await asyncio.to_thread(client._push, upload)

    async def merge(
        self,
        adapters: Sequence[ScaledAdapter],
        method: MergeMethod = "sum",
        *,
        rank: int | None = None,
        density: float | None = None,
        seed: int | None = None,
    ) -> Merged:
        request = _requests.merge(
            self.name, adapters, method, rank=rank, density=density, seed=seed
        )
        call = self._client._call(self._client._stubs.adapters.MergeAdapters, request)
        return _replies.merged(await call)

    async def pull(self, folder: str | os.PathLike[str], format: PullFormat = "peft") -> list[Path]:
        with self._client._blocking() as client:
            return await asyncio.to_thread(client.model(self.name).pull, folder, format)

    async def last_push(self) -> Push:
        request = adapters_pb2.GetPushRequest(name=self.name)
        return _replies.push(
            await self._client._call(self._client._stubs.adapters.GetPush, request)
        )

    async def get(self) -> Adapter:
        request = adapters_pb2.GetAdapterRequest(name=self.name)
        method = self._client._stubs.adapters.GetAdapter
        return _replies.adapter(await self._client._call(method, request))

    async def warm(self, copies: int = 1) -> list[str]:
        request = _requests.request(adapters_pb2.WarmAdapterRequest, model=self.name, copies=copies)
        reply = await self._client._call(self._client._stubs.adapters.WarmAdapter, request)
        return list(reply.replicas)

    async def delete(self) -> None:
        request = adapters_pb2.DeleteAdapterRequest(name=self.name)
        await self._client._call(self._client._stubs.adapters.DeleteAdapter, request)

    async def _generate(
        self, prompt: inference_pb2.Prompt, options: GenerationOptions
    ) -> Generation:
        request = _requests.generation(inference_pb2.GenerateRequest, self.name, prompt, options)
        method = self._client._stubs.inference.Generate
        reply = await self._client._call(method, request, options.get("timeout"))
        return _replies.generation(reply.generations[0])

    def _stream(
        self, prompt: inference_pb2.Prompt, options: GenerationOptions
    ) -> AsyncGenerator[Generation, None]:
        request = _requests.generation(
            inference_pb2.StreamGenerateRequest, self.name, prompt, options
        )
        return self._client._stream(request, options.get("timeout"))
