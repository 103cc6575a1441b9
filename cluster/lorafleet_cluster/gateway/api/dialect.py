"""Sends a request's answers, for as long as its client stays."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from lorafleet.errors import InvalidRequestError, LorafleetError
from lorafleet_cluster.gateway.access.auth import Authenticator, Caller
from lorafleet_cluster.gateway.api.errors import error_reply
from lorafleet_cluster.gateway.api.json_stream import json_pieces
from lorafleet_cluster.gateway.api.openai.requests import Body, ChatBody, CompletionBody
from lorafleet_cluster.gateway.api.openai.responses import Replies
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_cluster.gateway.events import pack
from lorafleet_cluster.gateway.inference.pipeline import Generating, InferencePipeline
from lorafleet_cluster.gateway.request import CLIENT_TIMEOUT_S, MAX_BODY_BYTES, Json, Order
from lorafleet_cluster.gateway.telemetry.request_trace import Observer
from lorafleet_cluster.validation import validating_request

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
BLOCK_BYTES = 64 << 10
SMALL_BYTES = 2 << 10  # such a block is sent without a pause for the loop's other work


class AnswerResponse(Response):
    """Starlette's own notice a lost client late, and then cancel a stream's clean-up too."""

    def __init__(
        self, body: Body, generating: Generating, on_failure: Callable[[LorafleetError], None]
    ) -> None:
        """`on_failure` hears of an error that came too late to be raised."""
        self._on_failure = on_failure
        self._is_streamed = body.stream
        self._generating = generating
        self._replies = Replies(body, [each.request.prompt for each in generating.plan.answers])
        self._unsent: deque[bytearray] = deque()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._stream(send) if self._is_streamed else self._whole(send)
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

    async def _whole(self, send: Send) -> None:
        with sanitize_errors(), self._generating.caller.cancel_on_revoke():
            reply = self._replies.whole(await self._generating.whole())
            await self._write(json_pieces(reply, ensure_ascii=False), is_quick=False)
        length = str(sum(map(len, self._unsent))).encode()
        headers = [(b"content-length", length), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._flush(send, is_last=True)

    async def _stream(self, send: Send) -> None:
        replies, caller = self._replies, self._generating.caller
        async with aclosing(self._generating.parts()) as parts:
            with sanitize_errors(), caller.cancel_on_revoke():
                part = await anext(parts)  # until it comes, a failure can still set the status
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            try:
                with sanitize_errors(), caller.cancel_on_revoke():
                    opening = replies.opening_chunks(part.message)
                    await self._write(
                        _events(*opening, replies.chunk(part)), not part.of_the_prompt
                    )
                    while replies.num_unfinished:  # the last part goes with the ending
                        await self._flush(send)
                        part = await anext(parts)
                        await self._write(_events(replies.chunk(part)), not part.of_the_prompt)
                ending = [*_events(*replies.closing_chunks(part.message)), "data: [DONE]\n\n"]
            except LorafleetError as error:
                self._on_failure(error)
                ending = [*_events(error_reply(error))]
        await self._write(ending, is_quick=True)
        await self._flush(send, is_last=True)

    async def _write(self, pieces: Iterable[str], is_quick: bool) -> None:
        """All or nothing. What is quick waits for no turn, so a billed part is also sent."""
        blocks: list[bytearray] = []

        def steps() -> Iterator[None]:
            for piece in pieces:
                pack(blocks, piece.encode(), BLOCK_BYTES)
                yield

        rest = steps()
        for _ in rest:
            if not is_quick or len(blocks) > 1:
                await self._generating.in_slices(rest)
        self._unsent += blocks

    async def _flush(self, send: Send, is_last: bool = False) -> None:
        """If it is cancelled, the next call goes on, so an error never lands inside an event."""
        while self._unsent:
            body, is_end = bytes(self._unsent[0]), is_last and len(self._unsent) == 1
            try:
                async with asyncio.timeout(CLIENT_TIMEOUT_S):
                    await send(
                        {"type": "http.response.body", "body": body, "more_body": not is_end}
                    )
            except TimeoutError:
                raise asyncio.CancelledError from None  # as if it had left
            self._unsent.popleft()
            if len(body) > SMALL_BYTES and not is_end:
                await asyncio.sleep(0)


def _events(*chunks: Json) -> Iterator[str]:
    for chunk in chunks:
        yield "data: "
        yield from json_pieces(chunk, ensure_ascii=True)
        yield "\n\n"


# The two routes that generate.


BODIES: dict[str, type[Body]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
}


def generation_routes(
    auth: Authenticator, inference: InferencePipeline, observer: Observer
) -> list[Route]:
    return [
        Route(path, Generation(kind, auth, inference, observer), methods=["POST"])
        for path, kind in BODIES.items()
    ]


@dataclass(frozen=True)
class Generation:
    """An application rather than a handler, so that the watch lasts until the response has gone."""

    kind: type[Body]
    auth: Authenticator
    inference: InferencePipeline
    observer: Observer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        traceparent = request.headers.get("traceparent", "")
        with self.observer.watching(scope["request_id"], traceparent) as watch:
            caller = await self.auth.authenticate(request.headers.get("authorization"), "infer")
            watch.note_tenant(caller.grant.tenant)
            with caller.cancel_on_revoke():
                body, order = await self._read(request, caller, watch.id)
                generating = await self.inference.start(caller, order, watch)
            await AnswerResponse(body, generating, watch.note_failure)(scope, receive, send)

    async def _read(self, request: Request, caller: Caller, request_id: str) -> tuple[Body, Order]:
        def parse() -> tuple[Body, Order]:
            with validating_request():
                body = self.kind.model_validate_json(text)
                return body, body.to_order(request_id)

        text = await _read_body(request)
        return await self.inference.processors.parse(caller.share, len(text), parse)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise InvalidRequestError(
                        f"The body is over {MAX_BODY_BYTES:,} bytes. Shorten it."
                    )
    except TimeoutError:
        raise InvalidRequestError(
            f"The body took over {CLIENT_TIMEOUT_S} s to arrive. Send it all at once."
        ) from None
    except ClientDisconnect:
        raise InvalidRequestError("The connection closed before the body ended.") from None
    return bytes(body)
