"""Streams completions from any OpenAI-style server.

It may share the server's cores, so while a run lasts it only notes when bytes came. They are
parsed afterwards.
"""

import asyncio
import json
import ssl
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from lorafleet.errors import DeadlineExceededError, InvalidRequestError, UnavailableError
from lorafleet_cluster.bench.answers import Answer, Recording, read_answer
from lorafleet_cluster.bench.workloads import Ask

PATIENCE_S = 1800  # for one answer. A slow server may keep it waiting for all the others


class Target:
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

    async def run(self, asks: Sequence[Ask], concurrency: int) -> list[Answer]:
        """Raises unless every answer comes whole."""
        waiting = iter(list(enumerate(map(self._request, asks))))
        recordings: dict[int, Recording] = {}

        async def keep_asking() -> None:
            for place, request in waiting:
                recording = recordings[place] = await self._exchange(request)
                if not recording.is_accepted:  # so that the run ends now
                    read_answer(recording, asks[place].new_tokens)

        try:
            async with asyncio.TaskGroup() as callers:
                for _ in range(min(concurrency, len(asks))):
                    callers.create_task(keep_asking())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [read_answer(recordings[place], ask.new_tokens) for place, ask in enumerate(asks)]

    def _request(self, ask: Ask) -> bytes:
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

    async def _exchange(self, request: bytes) -> Recording:
        connect = asyncio.get_running_loop().create_connection
        try:
            transport, recorder = await connect(_Recorder, self.host, self._port, ssl=self._tls)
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
        return Recording(sent, bytes(recorder.data), recorder.arrivals)


class _Recorder(asyncio.BufferedProtocol):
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
