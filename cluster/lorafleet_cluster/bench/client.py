"""A load-testing client that streams completions from any OpenAI-style server."""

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

from lorafleet.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    LorafleetError,
    UnavailableError,
)
from lorafleet_cluster.bench.workloads import BenchRequest

# From the bytes of a streamed completion, and when they came, to its tokens and their times.


@dataclass(frozen=True)
class RecordedResponse:
    sent: float
    data: bytes  # the whole HTTP response
    arrivals: list[tuple[int, float]]  # (bytes so far, when)

    @property
    def is_accepted(self) -> bool:
        return self.data[8:13] == b" 200 "


@dataclass(frozen=True)
class TimedCompletion:
    sent: float
    times: list[float]  # of each chunk that held tokens, which may be several
    num_tokens: int
    token_ids: list[int]  # empty if the server does not give them
    text: str
    tier: str | None  # where the adapter was found, if the server says

    @property
    def first_token_s(self) -> float:
        return self.times[0] - self.sent


def parse_response(recording: RecordedResponse, num_tokens: int) -> TimedCompletion:
    """Raises unless the server made exactly this many tokens."""
    token_ids: list[int] = []
    times, text, tier, counted = [], "", None, None
    try:
        for when, chunk in _chunks(recording):
            if error := chunk.get("error"):
                raise LorafleetError(f"An answer broke off: {_message(error)}")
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
    return TimedCompletion(recording.sent, times, num_tokens, token_ids, text, tier)


def _chunks(recording: RecordedResponse) -> Iterator[tuple[float, Any]]:
    replay = _Replay(io.BytesIO(recording.data))
    response = HTTPResponse(cast(Any, replay))
    response.begin()
    if response.status != 200:
        body = response.read().decode(errors="replace")
        try:
            body = _message(json.loads(body)["error"])
        except (ValueError, KeyError, TypeError):
            body = body[:200]
        raise LorafleetError(f"The server answered {response.status}: {body}")
    for line in response:
        if line.startswith(b"data:") and (event := line[5:].strip()) != b"[DONE]":
            place = bisect_left(recording.arrivals, replay.tell(), key=lambda each: each[0])
            yield recording.arrivals[place][1], json.loads(event.decode(errors="replace"))


def _message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)


class _Replay(io.BufferedReader):
    """Stands in for a socket, and can still tell its place once the response has closed it."""

    def makefile(self, mode: str) -> "_Replay":
        return self

    def close(self) -> None:
        pass


# Streams completions from any OpenAI-style server.
#
# It may share the server's cores, so while a run lasts it only notes when bytes came. They are
# parsed afterwards.


PATIENCE_S = 1800  # for one answer. A slow server may keep it waiting for all the others


class BenchClient:
    def __init__(
        self,
        url: str,
        base: str,
        adapters: Sequence[str],
        key: str = "",
        trust: ssl.SSLContext | None = None,
    ) -> None:
        """`url` ends in /v1, or has no path. Without `trust`, https trusts the system's roots."""
        try:
            parts = urlsplit(url)
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
        except ValueError:
            raise InvalidRequestError(
                f"The URL must be like http://127.0.0.1:8080/v1, not {url!r}."
            ) from None
        path = parts.path.rstrip("/") or "/v1"
        self.url, self.host, self.base, self.adapters = url, parts.hostname, base, adapters
        self._tls = (trust or ssl.create_default_context()) if parts.scheme == "https" else None
        self._head = (
            f"POST {path}/completions HTTP/1.1\r\nHost: {parts.netloc}\r\n"
            "Connection: close\r\nContent-Type: application/json\r\n"
        ) + (f"Authorization: Bearer {key}\r\n" if key else "")

    def fields_for(self, adapter: int | None) -> dict[str, Any]:
        """The part of a request that chooses its adapter."""
        return {"model": self.base if adapter is None else self.adapters[adapter]}

    async def run(self, asks: Sequence[BenchRequest], concurrency: int) -> list[TimedCompletion]:
        """Raises unless every answer comes whole."""
        waiting = iter(list(enumerate(map(self._request, asks))))
        recordings: dict[int, RecordedResponse] = {}

        async def keep_asking() -> None:
            for place, request in waiting:
                recording = recordings[place] = await self._exchange(request)
                if not recording.is_accepted:  # so that the run ends now
                    parse_response(recording, asks[place].new_tokens)

        try:
            async with asyncio.TaskGroup() as callers:
                for _ in range(min(concurrency, len(asks))):
                    callers.create_task(keep_asking())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [parse_response(recordings[place], ask.new_tokens) for place, ask in enumerate(asks)]

    def _request(self, ask: BenchRequest) -> bytes:
        fields = self.fields_for(ask.adapter) | {
            "prompt": ask.prompt,
            "max_tokens": ask.new_tokens,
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
            async with asyncio.timeout(PATIENCE_S):
                await recorder.ended.wait()
        except TimeoutError:
            raise DeadlineExceededError(f"An answer took more than {PATIENCE_S} s.") from None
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
