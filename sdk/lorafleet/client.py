"""The blocking client. `async_client` mirrors it, verb for verb."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Self, TypeVar, Unpack

import grpc

from lorafleet import _download, _replies, _requests
from lorafleet._endpoint import find_endpoint
from lorafleet._rpc_errors import cut_short, translated
from lorafleet._upload import Upload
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

DEFAULT_TIMEOUT = 600.0

Request = TypeVar("Request")
Reply = TypeVar("Reply")


class Client:
    """A connection to a fleet, made on first use. Threads may share it.

        with lorafleet.Client() as client:
            support = client.model("support")
            support.push("./my-adapter")
            print(support.chat("Where is my parcel?").text)

    `address` is the host:port of the gRPC service: by default LORAFLEET_ADDRESS, or else a local
    fleet. `api_key` is by default LORAFLEET_API_KEY, or else that local fleet's own key.
    `timeout` is in seconds for each call, and None waits for ever.
    """

    def __init__(
        self,
        address: str | None = None,
        api_key: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        endpoint = find_endpoint(address, api_key)
        self.address = endpoint.address
        self.timeout = timeout
        self._metadata = endpoint.metadata
        self._channel = grpc.insecure_channel(endpoint.address, endpoint.channel_options)
        self._adapters = AdapterServiceStub(self._channel)
        self._fleet = FleetServiceStub(self._channel)
        self._inference = InferenceServiceStub(self._channel)
        self._tenants = TenantServiceStub(self._channel)

    def model(self, name: str) -> "Model":
        """An adapter (`support`), a version (`support@3`) or a base model's id. Makes no call."""
        return Model(self, name)

    def adapters(self) -> Iterator[Adapter]:
        """Every adapter, in order of name and without its `versions`."""
        request = adapters_pb2.ListAdaptersRequest()
        while True:
            page = self._call(self._adapters.ListAdapters, request)
            yield from map(_replies.adapter, page.adapters)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def bases(self) -> list[Base]:
        """The base models that adapters can be pushed to, with their limits."""
        reply = self._call(self._fleet.ListBases, fleet_pb2.ListBasesRequest())
        return [_replies.base(each) for each in reply.bases]

    def status(self) -> FleetStatus:
        """Every pool's replicas and what they hold. Needs an admin key."""
        request = fleet_pb2.GetFleetStatusRequest()
        return _replies.fleet_status(self._call(self._fleet.GetFleetStatus, request))

    def keep_warm(self, model: str, copies: int = 1, tenant: str | None = None) -> None:
        """Keeps an adapter warm as replicas come and go. 0 copies stops. Needs an admin key."""
        request = _requests.request(
            fleet_pb2.KeepWarmRequest, model=model, copies=copies, tenant=tenant
        )
        self._call(self._fleet.KeepWarm, request)

    def cordon(self, replica: str, *, undo: bool = False) -> None:
        """Stops new requests going to a replica. Needs an admin key."""
        request = _requests.request(fleet_pb2.CordonReplicaRequest, replica=replica, undo=undo)
        self._call(self._fleet.CordonReplica, request)

    def update_tenant(
        self,
        name: str,
        *,
        weight: float | None = None,
        sources: Sequence[str] | None = None,
        max_mixes: int | None = None,
    ) -> Tenant:
        """Changes what is given. Needs an admin key."""
        request = _requests.update_tenant(name, sources, weight=weight, max_mixes=max_mixes)
        return _replies.tenant(self._call(self._tenants.UpdateTenant, request))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _deadline(self, timeout: float | None) -> float | None:
        return self.timeout if timeout is None else timeout

    def _call(
        self,
        method: "grpc.UnaryUnaryMultiCallable[Request, Reply]",
        request: Request,
        timeout: float | None = None,
    ) -> Reply:
        with translated(self.address):
            return method(request, timeout=self._deadline(timeout), metadata=self._metadata)

    def _stream(
        self, request: inference_pb2.StreamGenerateRequest, timeout: float | None
    ) -> Generator[Generation, None, None]:
        finished = False
        with translated(self.address):
            call = self._inference.StreamGenerate(
                request, timeout=self._deadline(timeout), metadata=self._metadata
            )
            try:
                for part in call:
                    finished = bool(part.finish_reason)
                    yield _replies.generation(part)
            finally:
                call.cancel()
        if not finished:
            raise cut_short(self.address)

    def _pull(
        self, request: adapters_pb2.PullAdapterRequest
    ) -> Generator[adapters_pb2.PullAdapterResponse, None, None]:
        with translated(self.address):
            call = self._adapters.PullAdapter(
                request, timeout=self.timeout, metadata=self._metadata
            )
            try:
                yield from call
            finally:
                call.cancel()

    def _push(self, upload: Upload) -> Version:
        with translated(self.address):
            call = self._adapters.PushAdapter.future(
                upload.messages(), timeout=self.timeout, metadata=self._metadata
            )
            try:
                return _replies.version(call.result())
            except grpc.RpcError as failure:
                raise upload.failure or failure from None
            finally:
                call.cancel()


class Model:
    """A handle on a name. The adapter need not exist yet: `push` makes it."""

    def __init__(self, client: Client, name: str) -> None:
        self._client = client
        self.name = _requests.model_name(name)

    def complete(
        self, prompt: str | Sequence[int], **options: Unpack[GenerationOptions]
    ) -> Generation:
        """Continues text or token ids as they stand."""
        return self._generate(_requests.plain_prompt(prompt), options)

    def chat(
        self, messages: str | Sequence[Message], **options: Unpack[GenerationOptions]
    ) -> Generation:
        """Answers a conversation, or a string as the user's only message."""
        return self._generate(_requests.chat_prompt(messages), options)

    def stream_complete(
        self, prompt: str | Sequence[int], **options: Unpack[GenerationOptions]
    ) -> Generator[Generation, None, None]:
        """Like `complete`, in parts. Closing or dropping the iterator cancels the request."""
        return self._stream(_requests.plain_prompt(prompt), options)

    def stream_chat(
        self, messages: str | Sequence[Message], **options: Unpack[GenerationOptions]
    ) -> Generator[Generation, None, None]:
        """Like `chat`, in parts. Closing or dropping the iterator cancels the request."""
        return self._stream(_requests.chat_prompt(messages), options)

    def push(
        self,
        source: str | os.PathLike[str],
        base: str | None = None,
        on_progress: OnProgress | None = None,
        *,
        hub_token: str | None = None,
    ) -> Version:
        """Adds a version, and returns once it can be called.

        `source` is a folder, a file, an archive, or an `hf://`, `s3://` or `gs://` address.
        `hub_token` opens a private repository. The fleet uses it once and does not keep it.
        `on_progress(sent, total)` hears of uploaded bytes, on another thread.
        """
        return self._client._push(Upload(self.name, source, base, on_progress, hub_token))

    def merge(
        self,
        adapters: Sequence[ScaledAdapter],
        method: MergeMethod = "sum",
        *,
        rank: int | None = None,
        density: float | None = None,
        seed: int | None = None,
    ) -> Merged:
        """Adds a version that merges these adapters. Only the method `sum` is exact."""
        request = _requests.merge(
            self.name, adapters, method, rank=rank, density=density, seed=seed
        )
        return _replies.merged(self._client._call(self._client._adapters.MergeAdapters, request))

    def pull(self, folder: str | os.PathLike[str], format: PullFormat = "peft") -> list[Path]:
        """Writes the version into a new or an empty folder, and returns its files."""
        with closing(self._client._pull(_requests.pull(self.name, format))) as replies:
            return _download.save(replies, folder)

    def last_push(self) -> Push:
        """How the latest push went. A fully uploaded push goes on without its client."""
        request = adapters_pb2.GetPushRequest(name=self.name)
        return _replies.push(self._client._call(self._client._adapters.GetPush, request))

    def get(self) -> Adapter:
        """The adapter with all its versions."""
        request = adapters_pb2.GetAdapterRequest(name=self.name)
        return _replies.adapter(self._client._call(self._client._adapters.GetAdapter, request))

    def warm(self, copies: int = 1) -> list[str]:
        """Brings the adapter to up to this many replicas now, and returns their ids."""
        request = _requests.request(adapters_pb2.WarmAdapterRequest, model=self.name, copies=copies)
        return list(self._client._call(self._client._adapters.WarmAdapter, request).replicas)

    def delete(self) -> None:
        """Deletes the adapter with all its versions."""
        request = adapters_pb2.DeleteAdapterRequest(name=self.name)
        self._client._call(self._client._adapters.DeleteAdapter, request)

    def _generate(self, prompt: inference_pb2.Prompt, options: GenerationOptions) -> Generation:
        request = _requests.generation(inference_pb2.GenerateRequest, self.name, prompt, options)
        method = self._client._inference.Generate
        reply = self._client._call(method, request, options.get("timeout"))
        return _replies.generation(reply.generations[0])

    def _stream(
        self, prompt: inference_pb2.Prompt, options: GenerationOptions
    ) -> Generator[Generation, None, None]:
        request = _requests.generation(
            inference_pb2.StreamGenerateRequest, self.name, prompt, options
        )
        return self._client._stream(request, options.get("timeout"))
