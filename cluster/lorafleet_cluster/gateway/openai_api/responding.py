"""Sends a request's answers, for as long as its client stays."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lorafleet.errors import LorafleetError
from lorafleet_cluster.gateway.failures import for_the_caller
from lorafleet_cluster.gateway.generating import Generating
from lorafleet_cluster.gateway.openai_api.bodies import Body
from lorafleet_cluster.gateway.openai_api.errors import error_reply
from lorafleet_cluster.gateway.openai_api.json_pieces import json_pieces
from lorafleet_cluster.gateway.openai_api.replies import Replies
from lorafleet_cluster.gateway.request import CLIENT_PATIENCE_S, Json
from lorafleet_cluster.gateway.text.parts import pack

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
        with for_the_caller(), self._generating.permit.enforced():
            reply = self._replies.whole(await self._generating.whole())
            await self._write(json_pieces(reply, ensure_ascii=False), is_quick=False)
        length = str(sum(map(len, self._unsent))).encode()
        headers = [(b"content-length", length), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._flush(send, is_last=True)

    async def _stream(self, send: Send) -> None:
        replies, permit = self._replies, self._generating.permit
        async with aclosing(self._generating.parts()) as parts:
            with for_the_caller(), permit.enforced():
                part = await anext(parts)  # until it comes, a failure can still set the status
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            try:
                with for_the_caller(), permit.enforced():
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
                async with asyncio.timeout(CLIENT_PATIENCE_S):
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
