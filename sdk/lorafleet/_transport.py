"""Describes calls, and sends them with retries, blocking or on an event loop."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import grpc

from lorafleet import _convert
from lorafleet._endpoint import Endpoint
from lorafleet._files import Upload
from lorafleet._rpc_errors import translate_rpc_errors, truncated_stream_error
from lorafleet.errors import (
    InvalidRequestError,
    LorafleetError,
    QuotaExceededError,
    UnavailableError,
)
from lorafleet.types import Version
from lorafleet.v1.adapters_pb2_grpc import AdapterServiceStub
from lorafleet.v1.batches_pb2_grpc import BatchServiceStub
from lorafleet.v1.fleet_pb2_grpc import FleetServiceStub
from lorafleet.v1.inference_pb2_grpc import InferenceServiceStub
from lorafleet.v1.tenants_pb2_grpc import TenantServiceStub

Result = TypeVar("Result")

FIRST_BACKOFF = 0.5  # seconds; it doubles with each retry
MAX_RETRY_WAIT = 10.0  # beyond this, the caller should decide whether to wait
MAX_TIMEOUT = 1e9  # gRPC's clock overflows not far beyond, and the call would fail at once

_STUBS = (
    AdapterServiceStub,
    BatchServiceStub,
    FleetServiceStub,
    InferenceServiceStub,
    TenantServiceStub,
)


@dataclass(frozen=True)
class UnaryCall(Generic[Result]):
    """One request and one reply."""

    rpc: str
    request: Any
    parse: Callable[[Any], Result]
    may_retry: bool = field(kw_only=True)  # it does no harm if it arrives twice
    timeout: float | None = None  # default: the client's


@dataclass(frozen=True)
class PagedCall(Generic[Result]):
    """A listing. Each page is a call of its own, made when the one before has been read."""

    rpc: str
    request: Any
    parse: Callable[[Any], list[Result]]

    def page(self, token: str) -> UnaryCall[tuple[list[Result], str]]:
        """Returns the call for one page, which gives its items and the next page's token."""
        self.request.page_token = token
        return UnaryCall(
            self.rpc,
            self.request,
            lambda reply: (self.parse(reply), reply.next_page_token),
            may_retry=True,
        )


@dataclass(frozen=True)
class StreamCall(Generic[Result]):
    """One request and many replies. It may be retried until one of them has been delivered."""

    rpc: str
    request: Any
    parse: Callable[[Any], Result]
    answers: int = 0  # how many generations must finish for it to be whole
    timeout: float | None = None

    def finished_by(self, reply: Any) -> set[int]:
        """Returns the index of the answer that this reply finishes, if it finishes one."""
        return {reply.index} if self.answers and reply.finish_reason else set()


class Uploadable(Protocol):
    """Many requests, which get one reply."""

    failure: Exception | None  # what `messages` raised, which gRPC hides

    def messages(self) -> Iterator[Any]: ...


class Attempts:
    """One call's retries, which all share its deadline."""

    def __init__(self, timeout: float | None, retries: int) -> None:
        self._deadline = None
        if timeout is not None and timeout < MAX_TIMEOUT:
            self._deadline = time.monotonic() + timeout
        self._retries_left = retries
        self._backoff = FIRST_BACKOFF

    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    def forbid_retries(self) -> None:
        self._retries_left = 0

    def pause_after(self, error: LorafleetError) -> float:
        """Returns the seconds to wait before a retry. Raises the error if there is to be none."""
        if self._retries_left <= 0 or not _is_transient(error):
            raise error
        # The jitter keeps clients that failed together from coming back together.
        pause = (error.retry_after or 0) + self._backoff * random.uniform(0.5, 1)
        left = self.seconds_left()
        if left is not None and pause >= left:
            raise error
        self._retries_left -= 1
        self._backoff = min(2 * self._backoff, MAX_RETRY_WAIT)
        return pause


def _is_transient(error: LorafleetError) -> bool:
    if error.retry_after is None:
        return isinstance(error, UnavailableError)
    is_short = error.retry_after <= MAX_RETRY_WAIT
    return is_short and isinstance(error, UnavailableError | QuotaExceededError)


@dataclass(frozen=True)
class TransportSettings:
    endpoint: Endpoint
    timeout: float | None
    max_retries: int

    def attempts(self, call: UnaryCall[Any] | StreamCall[Any]) -> Attempts:
        may_retry = isinstance(call, StreamCall) or call.may_retry
        timeout = self.timeout if call.timeout is None else call.timeout
        return Attempts(timeout, self.max_retries if may_retry else 0)


class _Channel:
    """A gRPC channel, with every RPC by its name."""

    def __init__(self, library: Any, endpoint: Endpoint) -> None:
        """`library` is `grpc` or `grpc.aio`."""
        address, options = endpoint.address, endpoint.channel_options
        if endpoint.credentials:
            channel = library.secure_channel(address, endpoint.credentials, options)
        else:
            channel = library.insecure_channel(address, options)
        self._channel = channel
        self._rpcs = {name: rpc for stub in _STUBS for name, rpc in vars(stub(channel)).items()}
        self._metadata = endpoint.metadata

    def send(self, call: UnaryCall[Any] | StreamCall[Any], attempts: Attempts) -> Any:
        rpc = self.rpcs()[call.rpc]
        return rpc(call.request, timeout=attempts.seconds_left(), metadata=self._metadata)

    def upload(self, name: str, upload: Uploadable, attempts: Attempts) -> Any:
        rpc = self.rpcs()[name].future
        return rpc(upload.messages(), timeout=attempts.seconds_left(), metadata=self._metadata)

    def close(self) -> Any:
        self._rpcs = {}
        return self._channel.close()

    def rpcs(self) -> dict[str, Any]:
        """Returns the RPCs, or raises if the channel is closed."""
        if not (rpcs := self._rpcs):
            raise InvalidRequestError(
                "The client is closed. Make its calls, and read its listings and streams, inside "
                "its `with` block."
            )
        return rpcs


class Transport:
    """Sends calls and blocks for their replies. Threads may share it."""

    def __init__(self, settings: TransportSettings) -> None:
        self.settings = settings
        self._channel = _Channel(grpc, settings.endpoint)

    def call(self, call: UnaryCall[Result]) -> Result:
        attempts = self.settings.attempts(call)
        while True:
            try:
                with translate_rpc_errors(self.settings.endpoint):
                    return call.parse(self._channel.send(call, attempts))
            except LorafleetError as error:
                time.sleep(attempts.pause_after(error))

    def pages(self, pages: PagedCall[Result]) -> Iterator[Result]:
        token = ""
        while True:
            items, token = self.call(pages.page(token))
            yield from items
            if not token:
                return

    def stream(self, stream: StreamCall[Result]) -> Generator[Result, None, None]:
        attempts, finished = self.settings.attempts(stream), set[int]()
        while True:
            replies = None
            try:
                with translate_rpc_errors(self.settings.endpoint):
                    replies = self._channel.send(stream, attempts)
                    for reply in replies:
                        attempts.forbid_retries()
                        finished |= stream.finished_by(reply)
                        yield stream.parse(reply)
                if len(finished) < stream.answers:
                    raise truncated_stream_error(self.settings.endpoint)
                return
            except LorafleetError as error:
                time.sleep(attempts.pause_after(error))
            finally:
                if replies is not None:
                    replies.cancel()

    def push(self, upload: Upload) -> Version:
        return self.upload("PushAdapter", upload, Version)

    def upload(self, rpc: str, upload: Uploadable, reply: type[Result]) -> Result:
        """Sends an upload. It is never retried, as the fleet may have gone on with it."""
        with translate_rpc_errors(self.settings.endpoint):
            call = self._channel.upload(rpc, upload, Attempts(self.settings.timeout, retries=0))
            try:
                return _convert.parse(reply, call.result())
            except grpc.RpcError as failure:
                raise upload.failure or failure from None
            finally:
                call.cancel()

    def blocking(self) -> "Transport":
        """Returns a transport with its own channel, whose calls can be ended apart from these."""
        self._channel.rpcs()  # raises if closed
        return Transport(self.settings)

    def close(self) -> None:
        """Ends the calls that are under way, on any thread."""
        self._channel.close()


class AsyncTransport:
    """Sends calls on one event loop."""

    def __init__(self, settings: TransportSettings) -> None:
        self.settings = settings
        self._opened: tuple[asyncio.AbstractEventLoop, _Channel] | None = None

    @property
    def _channel(self) -> _Channel:
        """Opens the channel at first use, as it belongs to a loop and a client may predate any."""
        running = asyncio.get_running_loop()
        self._opened = self._opened or (running, _Channel(grpc.aio, self.settings.endpoint))
        loop, channel = self._opened
        if loop is not running:
            raise InvalidRequestError(
                "This AsyncClient belongs to another event loop. Make one for each `asyncio.run`."
            )
        return channel

    async def call(self, call: UnaryCall[Result]) -> Result:
        attempts = self.settings.attempts(call)
        while True:
            try:
                with translate_rpc_errors(self.settings.endpoint):
                    return call.parse(await self._channel.send(call, attempts))
            except LorafleetError as error:
                await asyncio.sleep(attempts.pause_after(error))

    async def pages(self, pages: PagedCall[Result]) -> AsyncIterator[Result]:
        token = ""
        while True:
            items, token = await self.call(pages.page(token))
            for item in items:
                yield item
            if not token:
                return

    async def stream(self, stream: StreamCall[Result]) -> AsyncGenerator[Result, None]:
        attempts, finished = self.settings.attempts(stream), set[int]()
        while True:
            replies = self._channel.send(stream, attempts)
            try:
                with translate_rpc_errors(self.settings.endpoint):
                    async for reply in replies:
                        attempts.forbid_retries()
                        finished |= stream.finished_by(reply)
                        yield stream.parse(reply)
                if len(finished) < stream.answers:
                    raise truncated_stream_error(self.settings.endpoint)
                return
            except LorafleetError as error:
                await asyncio.sleep(attempts.pause_after(error))
            finally:
                replies.cancel()

    def blocking(self) -> Transport:
        """Returns a blocking transport, for a thread that reads or writes files.

        If the task is cancelled, closing it ends the call. It also reports a push's early refusal
        faithfully, where grpc.aio may report the write that failed because of it.
        """
        self._channel.rpcs()  # raises if closed
        return Transport(self.settings)

    async def close(self) -> None:
        if not (self._opened and self._opened[0].is_closed()):  # or its calls ended with its loop
            await self._channel.close()
