"""A load-testing client that streams completions from any OpenAI-style server.

It may share the server's cores, so during a run it only records bytes and when they arrived. They
are parsed afterwards.
"""

import asyncio
import io
import json
import ssl
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from typing import Any, cast
from urllib.parse import urlsplit

from lorafleet._http_endpoint import host_of
from lorafleet.errors import (
    DeadlineExceededError,
    LorafleetError,
    UnavailableError,
)
from lorafleet_cluster.bench.workloads import BenchRequest

REQUEST_TIMEOUT_S = 1800  # a slow server may make one request wait for all the others


@dataclass(frozen=True)
class RecordedResponse:
    """A raw HTTP response, with the time at which each part of it arrived."""

    sent: float
    data: bytes  # the whole HTTP response
    arrivals: list[tuple[int, float]]  # (bytes so far, when)

    @property
    def is_accepted(self) -> bool:
        return self.data[8:13] == b" 200 "


@dataclass(frozen=True)
class TimedCompletion:
    """A parsed completion, with the time at which its tokens arrived."""

    sent: float
    times: list[float]  # of each chunk that held tokens, which may be several
    num_tokens: int
    token_ids: list[int]  # empty if the server does not give them
    text: str
    tier: str | None  # where the adapter was found, if the server says

    @property
    def first_token_s(self) -> float:
        return self.times[0] - self.sent


class BenchClient:
    """Sends requests to one server's /v1/completions, each on its own connection."""

    def __init__(
        self,
        url: str,
        base: str,
        adapters: Sequence[str],
        key: str = "",
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        """`url` ends in /v1 or has no path. By default, https trusts the system's roots."""
        host, parts = host_of(url), urlsplit(url)
        self._port = parts.port or (443 if parts.scheme == "https" else 80)
        path = parts.path.rstrip("/") or "/v1"
        self.url, self.host, self.base, self.adapters = url, host, base, adapters
        self._tls = (
            (ssl_context or ssl.create_default_context()) if parts.scheme == "https" else None
        )
        self._head = (
            f"POST {path}/completions HTTP/1.1\r\nHost: {parts.netloc}\r\n"
            "Connection: close\r\nContent-Type: application/json\r\n"
        ) + (f"Authorization: Bearer {key}\r\n" if key else "")

    def fields_for(self, adapter: int | None) -> dict[str, Any]:
        """Return the request fields that select an adapter, or the base model for None."""
        return {"model": self.base if adapter is None else self.adapters[adapter]}

    async def run(
        self, requests: Sequence[BenchRequest], concurrency: int
    ) -> list[TimedCompletion]:
        """Send the requests, `concurrency` at a time. Raises unless every answer is complete."""
        waiting = iter(list(enumerate(map(self._encode, requests))))
        responses: dict[int, RecordedResponse] = {}

        async def send_in_turn() -> None:
            for index, encoded in waiting:
                recorded = responses[index] = await self._exchange(encoded)
                if not recorded.is_accepted:  # raise now, so that the run ends
                    parse_response(recorded, requests[index].new_tokens)

        try:
            async with asyncio.TaskGroup() as callers:
                for _ in range(min(concurrency, len(requests))):
                    callers.create_task(send_in_turn())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [
            parse_response(responses[index], request.new_tokens)
            for index, request in enumerate(requests)
        ]

    def _encode(self, request: BenchRequest) -> bytes:
        fields = self.fields_for(request.adapter) | {
            "prompt": request.prompt,
            "max_tokens": request.new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
        }
        body = json.dumps(fields, separators=(",", ":"))
        return f"{self._head}Content-Length: {len(body)}\r\n\r\n{body}".encode()

    async def _exchange(self, request: bytes) -> RecordedResponse:
        connect = asyncio.get_running_loop().create_connection
        try:
            transport, recorder = await connect(
                _RecordingProtocol, self.host, self._port, ssl=self._tls
            )
        except OSError as error:
            raise UnavailableError(f"Cannot reach {self.url}: {error}. Check the URL.") from None
        try:
            sent = time.perf_counter()
            transport.write(request)
            async with asyncio.timeout(REQUEST_TIMEOUT_S):
                await recorder.ended.wait()
        except TimeoutError:
            raise DeadlineExceededError(
                f"An answer took more than {REQUEST_TIMEOUT_S} s."
            ) from None
        finally:
            transport.abort()
        return RecordedResponse(sent, bytes(recorder.data), recorder.arrivals)


class _RecordingProtocol(asyncio.BufferedProtocol):
    def __init__(self) -> None:
        self._buffer = memoryview(bytearray(1 << 16))
        self.data = bytearray()
        self.arrivals: list[tuple[int, float]] = []
        self.ended = asyncio.Event()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data += self._buffer[:nbytes]
        self.arrivals.append((len(self.data), time.perf_counter()))

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()


def parse_response(recorded: RecordedResponse, num_tokens: int) -> TimedCompletion:
    """Parse a recorded event stream. Raises unless it has exactly `num_tokens` tokens."""
    token_ids: list[int] = []
    times, text, tier, counted = [], "", None, None
    try:
        for when, chunk in _chunks(recorded):
            if error := chunk.get("error"):
                raise LorafleetError(f"An answer broke off: {_error_message(error)}")
            for choice in chunk["choices"]:
                ids = choice.get("token_ids")
                # Without ids, only a chunk that does nothing but end the answer holds no token.
                if ids or (ids is None and (choice["text"] or not choice.get("finish_reason"))):
                    times.append(when)
                token_ids += ids or []
                text += choice["text"]
            tier = (chunk.get("served") or {}).get("tier") or tier
            counted = (chunk.get("usage") or {}).get("completion_tokens", counted)
    except (HTTPException, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LorafleetError(
            f"The reply was cut short, or is not a stream of completions ({type(error).__name__}). "
            "Check that the URL is the server's HTTP address."
        ) from None
    delivered = len(token_ids) or (len(times) if counted is None or not times else counted)
    if wrong := {delivered, counted} - {None, num_tokens}:
        raise LorafleetError(
            f"An answer had {wrong.pop()} tokens, not {num_tokens}. The server must honour "
            "ignore_eos, and its context must hold the prompt and the answer."
        )
    return TimedCompletion(recorded.sent, times, num_tokens, token_ids, text, tier)


def _chunks(recorded: RecordedResponse) -> Iterator[tuple[float, Any]]:
    """Yield each server-sent event with its arrival time."""
    replay = _ReplaySocket(io.BytesIO(recorded.data))
    response = HTTPResponse(cast(Any, replay))
    response.begin()
    if response.status != 200:
        body = response.read().decode(errors="replace")
        try:
            body = _error_message(json.loads(body)["error"])
        except (ValueError, KeyError, TypeError):
            body = body[:200]
        raise LorafleetError(f"The server answered {response.status}: {body}")
    for line in response:
        if line.startswith(b"data:") and (event := line[5:].strip()) != b"[DONE]":
            index = bisect_left(recorded.arrivals, replay.tell(), key=lambda each: each[0])
            yield recorded.arrivals[index][1], json.loads(event.decode(errors="replace"))


def _error_message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)


class _ReplaySocket(io.BufferedReader):
    """Stands in for a socket, and can still tell its position once the response has closed it."""

    def makefile(self, mode: str) -> "_ReplaySocket":
        return self

    def close(self) -> None:
        pass
