"""Serves generation over HTTP for any API dialect: reads the body, and sends JSON or SSE.

A dialect, such as `openai/`, is a parser and a renderer. To add one, describe it with a `Dialect`,
and mount its `route` in `gateway/app.py`.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from lorafleet.errors import InvalidRequestError, LorafleetError
from lorafleet_cluster.gateway.api.errors import render_error_response
from lorafleet_cluster.gateway.api.json_stream import json_pieces
from lorafleet_cluster.gateway.batches.answering import BatchEndpoint, RenderReply
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_cluster.gateway.events import CompletionOutput, Served
from lorafleet_cluster.gateway.inference.pipeline import InferencePipeline, RequestContext
from lorafleet_cluster.gateway.request import (
    CLIENT_TIMEOUT_S,
    MAX_BODY_BYTES,
    InferenceRequest,
    Json,
)
from lorafleet_cluster.validation import validating_request

Parsed = TypeVar("Parsed")

SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
BLOCK_BYTES = 64 << 10
SMALL_BYTES = 2 << 10  # such a block is sent without a pause for the loop's other work


class Renderer(Protocol):
    """Writes one request's reply. Its JSON may hold `Batches`, which are rendered lazily."""

    def whole(self, answers: Sequence[CompletionOutput]) -> Json:
        """Returns the body of a reply that is not streamed."""

    def stream_part(self, part: CompletionOutput) -> Iterable[str]:
        """Returns the text of the server-sent events for a stream's next part."""

    def stream_end(self) -> Iterable[str]:
        """Returns what follows the last part."""

    def stream_error(self, error: LorafleetError) -> Iterable[str]:
        """Returns what ends a stream that has failed after its status was sent."""


@dataclass(frozen=True)
class Dialect:
    path: str
    parse: Callable[[bytes, str], tuple[InferenceRequest, Renderer]]  # a body, and the request's id
    render_error: Callable[[LorafleetError], Json]

    def route(self, pipeline: InferencePipeline) -> Route:
        return Route(self.path, _Endpoint(self, pipeline), methods=["POST"])

    def batch_endpoint(self) -> BatchEndpoint:
        """Returns what lets a batch job's rows be in this dialect."""

        def parse(body: bytes, request_id: str) -> tuple[InferenceRequest, RenderReply]:
            request, renderer = self.parse(body, request_id)
            return request, lambda answers: json_pieces(renderer.whole(answers), ensure_ascii=True)

        return BatchEndpoint(parse, self.render_error)


@dataclass(frozen=True)
class Query(Generic[Parsed]):
    """A route that generates nothing, such as one that counts tokens."""

    path: str
    parse: Callable[[bytes], Parsed]
    answer: Callable[[InferencePipeline, Parsed, RequestContext], Awaitable[Json]]
    render_error: Callable[[LorafleetError], Json]

    def route(self, pipeline: InferencePipeline) -> Route:
        return Route(self.path, partial(self._respond, pipeline), methods=["POST"])

    async def _respond(self, pipeline: InferencePipeline, http: Request) -> Response:
        try:
            async with _accept(pipeline, http) as context:
                with context.caller.cancel_on_revoke():
                    parsed = await _parse_body(http, context, self.parse)
                    reply = await self.answer(pipeline, parsed, context)
                    pieces = await context.in_slices(json_pieces(reply, ensure_ascii=False))
        except LorafleetError as error:
            return render_error_response(error, self.render_error)
        return Response("".join(pieces), media_type="application/json")


def authorization_of(http: Request) -> str | None:
    """Returns the `authorization` header, or what it would be for Anthropic's `x-api-key`."""
    api_key = http.headers.get("x-api-key")
    return http.headers.get("authorization") or (api_key and f"Bearer {api_key}")


def render_served(served: Served) -> Json:
    return {
        "pool": served.pool,
        "replica": served.replica,
        "digest": served.digest or None,
        "tier": served.tier,
        "quantization": served.quantization or None,
        "other_base": served.other_base or None,
        "timings": served.timings,
    } | ({"route": asdict(served.route)} if served.route else {})


def server_sent_events(*data: Json) -> Iterator[str]:
    for each in data:
        yield "data: "
        yield from json_pieces(each, ensure_ascii=True)
        yield "\n\n"


@dataclass(frozen=True)
class _Endpoint:
    """An ASGI application rather than a handler, so that the trace covers the reply's sending."""

    dialect: Dialect
    pipeline: InferencePipeline

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        try:
            async with _accept(self.pipeline, http) as context:
                with context.caller.cancel_on_revoke():
                    request, renderer = await _parse_body(
                        http, context, lambda body: self.dialect.parse(body, context.trace.id)
                    )
                response = GenerationResponse(self.pipeline, request, context, renderer)
                await response.send(receive, send)
        except LorafleetError as error:
            await render_error_response(error, self.dialect.render_error)(scope, receive, send)


def _accept(
    pipeline: InferencePipeline, http: Request
) -> AbstractAsyncContextManager[RequestContext]:
    traceparent = http.headers.get("traceparent", "")
    request_id, clients_id = http.scope["request_id"], http.scope["client_request_id"]
    return pipeline.accept(request_id, authorization_of(http), traceparent, clients_id)


async def _parse_body(
    http: Request, context: RequestContext, parse: Callable[[bytes], Parsed]
) -> Parsed:
    body = await read_body(http)
    with validating_request():
        return await context.parse(len(body), partial(parse, body))


async def read_body(request: Request, max_bytes: int = MAX_BODY_BYTES) -> bytes:
    """Returns the whole body, or refuses one that is too long or too slow."""
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise InvalidRequestError(f"The body is over {max_bytes:,} bytes. Shorten it.")
    except TimeoutError:
        raise InvalidRequestError(
            f"The body took over {CLIENT_TIMEOUT_S} s to arrive. Send it all at once."
        ) from None
    except ClientDisconnect:
        raise InvalidRequestError("The connection closed before the body ended.") from None
    return bytes(body)


class GenerationResponse:
    """Runs a request and sends its answers, for as long as its client stays.

    It replaces Starlette's responses, which detect a disconnect late and cancel our clean-up.
    """

    def __init__(
        self,
        pipeline: InferencePipeline,
        request: InferenceRequest,
        context: RequestContext,
        renderer: Renderer,
    ) -> None:
        self._pipeline = pipeline
        self._request = request
        self._context = context
        self._renderer = renderer
        self._unsent: deque[bytearray] = deque()

    async def send(self, receive: Receive, send: Send) -> None:
        work = self._send_stream(send) if self._request.stream else self._send_whole(send)
        responding = asyncio.create_task(work)
        disconnected = asyncio.ensure_future(receive())  # the body has been read
        try:
            await asyncio.wait([responding, disconnected], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnected.cancel()
            if responding.cancel():
                await asyncio.wait([responding])
        if not responding.cancelled():
            responding.result()

    async def _send_whole(self, send: Send) -> None:
        with sanitize_errors(), self._context.caller.cancel_on_revoke():
            answers = await self._pipeline.generate(self._request, self._context)
            reply = self._renderer.whole(answers)
            await self._buffer(json_pieces(reply, ensure_ascii=False), is_quick=False)
        length = str(sum(map(len, self._unsent))).encode()
        headers = [(b"content-length", length), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._flush(send, is_last=True)

    async def _send_stream(self, send: Send) -> None:
        renderer, caller = self._renderer, self._context.caller
        unfinished = self._request.num_answers
        async with aclosing(self._pipeline.stream(self._request, self._context)) as parts:
            with sanitize_errors(), caller.cancel_on_revoke():
                part = await anext(parts)  # until it comes, a failure can still set the status
            await send({"type": "http.response.start", "status": 200, "headers": SSE_HEADERS})
            try:
                with sanitize_errors(), caller.cancel_on_revoke():
                    while True:
                        await self._buffer(renderer.stream_part(part), not part.prompt_logprobs)
                        unfinished -= bool(part.finished)
                        if not unfinished:  # the last part goes with the ending
                            break
                        await self._flush(send)
                        part = await anext(parts)
                ending = list(renderer.stream_end())
            except LorafleetError as error:
                self._context.trace.record_failure(error)
                ending = list(renderer.stream_error(error))
        await self._buffer(ending, is_quick=True)
        await self._flush(send, is_last=True)

    async def _buffer(self, pieces: Iterable[str], is_quick: bool) -> None:
        """Renders all the pieces into blocks to send, or none if it is cancelled.

        What is quick waits for no time slice, so a part that has been billed is also sent.
        """
        blocks = [bytearray()]

        def steps() -> Iterator[None]:
            for piece in pieces:
                if len(blocks[-1]) >= BLOCK_BYTES:
                    blocks.append(bytearray())
                blocks[-1] += piece.encode()
                yield

        rest = steps()
        for _ in rest:
            if not is_quick or len(blocks) > 1:
                await self._context.in_slices(rest)
        self._unsent += blocks

    async def _flush(self, send: Send, is_last: bool = False) -> None:
        """Sends the blocks. The next call goes on if this is cancelled, so events stay whole."""
        while self._unsent:
            body, is_end = bytes(self._unsent[0]), is_last and len(self._unsent) == 1
            try:
                async with asyncio.timeout(CLIENT_TIMEOUT_S):
                    await send(
                        {"type": "http.response.body", "body": body, "more_body": not is_end}
                    )
            except TimeoutError:
                raise asyncio.CancelledError from None  # as if the client had left
            self._unsent.popleft()
            if len(body) > SMALL_BYTES and not is_end:
                await asyncio.sleep(0)
