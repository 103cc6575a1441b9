"""Callers that keep asking an OpenAI-style server, and what has come back so far.

They may share the server's cores, so they use bare sockets and leave whole replies unparsed.
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lorafleet import AsyncClient
from lorafleet.errors import LorafleetError

Json = dict[str, Any]
Clock = Callable[[], float]

MAX_CALLS = 1000  # of one caller
FAILURE_BACKOFF_S = 0.5


@dataclass(frozen=True)
class FloodRequest:
    adapter: str
    fields: Json  # a chat's if it has messages. It is streamed unless these say otherwise
    scale: float = 1


@dataclass(frozen=True)
class FloodPush:
    name: str
    folder: Path


Caller = Iterator[FloodRequest | FloodPush]  # each is sent when the last has ended


@dataclass(eq=False)
class CallProgress:
    """One request or push, and its progress."""

    sent: FloodRequest | FloodPush
    sent_at: float
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # when, and how many tokens
    begun: set[int] = field(default_factory=set)  # the answers that have had a token
    num_bytes: int = 0  # of a whole reply, or of an upload once all of it has left
    has_ended: bool = False

    @property
    def num_tokens(self) -> int:
        return sum(count for _, count in self.arrivals)

    @property
    def num_waiting(self) -> int:
        asked = self.sent.fields.get("n", 1) if isinstance(self.sent, FloodRequest) else 1
        return 0 if self.has_ended else asked - len(self.begun)

    @property
    def first_token(self) -> float:
        return self.arrivals[0][0] - self.sent_at


def lorafleets_naming(request: FloodRequest) -> Json:
    mix = [{"name": request.adapter, "scale": request.scale}]
    return {"model": request.adapter} | ({} if request.scale == 1 else {"adapters": mix})


@dataclass(frozen=True)
class TenantClient:
    url: str  # which ends in /v1
    key: str = ""
    grpc_address: str = ""  # for pushes
    naming: Callable[[FloodRequest], Json] = lorafleets_naming
    clock: Clock = time.perf_counter

    async def call(self, call: CallProgress) -> CallProgress:
        """Raises LorafleetError if it fails."""
        try:
            if isinstance(call.sent, FloodPush):
                await self._push(call.sent, call)
            else:
                await self._request(call.sent, call)
        except (OSError, EOFError) as error:
            raise LorafleetError(f"The connection broke: {error!r}") from None
        call.has_ended = True
        return call

    async def _push(self, push: FloodPush, call: CallProgress) -> None:
        def note(sent: int, total: int) -> None:
            call.num_bytes = total if sent == total else 0

        async with AsyncClient(self.grpc_address, api_key=self.key) as client:
            await client.model(push.name).push(push.folder, on_progress=note)
        call.arrivals.append((self.clock(), 0))

    async def _request(self, request: FloodRequest, call: CallProgress) -> None:
        fields = {"stream": True, "return_token_ids": True} | self.naming(request) | request.fields
        path, rest = "chat/completions" if "messages" in fields else "completions", b""
        async with aclosing(self._post(path, json.dumps(fields).encode())) as pieces:
            async for piece in pieces:
                if fields["stream"]:
                    *events, rest = (rest + piece).split(b"\n\n")
                    for event in events:
                        self._record_event(event, call)
                else:
                    call.num_bytes += len(piece)
        if not fields["stream"]:
            call.arrivals.append((self.clock(), fields["n"] * fields["max_tokens"]))
        if not call.arrivals:
            raise LorafleetError("An answer had no tokens.")

    def _record_event(self, event: bytes, call: CallProgress) -> None:
        if not event.startswith(b"data: {"):
            return
        chunk = json.loads(event.removeprefix(b"data:").decode(errors="replace"))
        if error := chunk.get("error"):
            raise LorafleetError(f"An answer broke off: {error}")
        for choice in chunk["choices"]:
            text = choice.get("text") or choice.get("delta", {}).get("content")
            if count := len(choice.get("token_ids") or ()) or int(bool(text)):
                call.arrivals.append((self.clock(), count))
                call.begun.add(choice["index"])

    async def _post(self, path: str, body: bytes) -> AsyncGenerator[bytes, None]:
        url = urlsplit(self.url)
        head = (
            f"POST {url.path}/{path} HTTP/1.1\r\nHost: {url.netloc}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        ) + (f"Authorization: Bearer {self.key}\r\n" if self.key else "")
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        try:
            writer.write(f"{head}\r\n".encode() + body)
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            if (status := int(headers.split()[1])) != 200:
                raise LorafleetError(f"The server answered {status}: {await reader.read(300)!r}")
            if b"transfer-encoding: chunked" in headers:
                while size := int(await reader.readuntil(b"\r\n"), 16):
                    yield (await reader.readexactly(size + 2))[:-2]
            else:
                while piece := await reader.read(1 << 20):
                    yield piece
        finally:
            writer.transport.abort()


@dataclass
class Traffic:
    calls: list[CallProgress] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def open(self) -> list[CallProgress]:
        return [call for call in self.calls if not call.has_ended]


@asynccontextmanager
async def sending(
    tenant: TenantClient, *groups: Sequence[Caller]
) -> AsyncIterator[tuple[Traffic, ...]]:
    """Gives each group's traffic. On leaving, requests are dropped and pushes are waited for."""
    is_over = False

    async def keep_calling(caller: Caller, traffic: Traffic) -> None:
        for each in islice(caller, MAX_CALLS):
            if is_over:
                return
            traffic.calls.append(call := CallProgress(each, tenant.clock()))
            calling = asyncio.create_task(tenant.call(call))
            if isinstance(each, FloodRequest):
                requests.add(calling)
                calling.add_done_callback(requests.discard)
            try:
                await calling
            except LorafleetError as error:
                call.has_ended = True
                traffic.failures.append(str(error))
                await asyncio.sleep(FAILURE_BACKOFF_S)

    requests: set[asyncio.Task[CallProgress]] = set()
    traffics = tuple(Traffic() for _ in groups)
    tasks = [
        asyncio.create_task(keep_calling(caller, traffic))
        for callers, traffic in zip(groups, traffics, strict=True)
        for caller in callers
    ]
    try:
        yield traffics
    finally:
        is_over = True
        for request in requests:
            request.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome


async def wait_for_condition(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.05)
    return True
