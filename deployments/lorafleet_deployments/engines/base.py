"""What every engine shares: a request's output queue, and the stall watchdog."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Self

from lorafleet.errors import LorafleetError, UnavailableError
from lorafleet_deployments.protocol import (
    Engine,
    EngineOutput,
    EngineRequest,
    FinishReason,
    Prepared,
    Token,
)

BULK_TOKENS = 16  # for which an unhurried reader is woken. It loses fewer if it is paused


class OutputQueue:
    """Buffers one request's tokens until its reader takes them. Use it from the event loop only.

    Each iteration gives all the tokens that have arrived, so a slow reader gets fewer outputs.
    """

    def __init__(self, is_unhurried: bool = False) -> None:
        self._wakes_at = BULK_TOKENS if is_unhurried else 1
        self._tokens: list[Token] = []
        self._prompt: tuple[Token, ...] = ()
        self._cached_tokens = 0
        self._finish_reason: FinishReason | None = None
        self._error: LorafleetError | None = None
        self._ready = asyncio.Event()

    def put(self, outcome: EngineOutput | LorafleetError) -> None:
        """Add tokens, or end the request with an error. Ignored once the request has ended."""
        if self._finish_reason or self._error:
            return
        if isinstance(outcome, EngineOutput):
            self._tokens += outcome.tokens
            self._prompt += outcome.prompt
            self._cached_tokens += outcome.cached_tokens
            self._finish_reason = outcome.finish_reason
        else:
            self._error = outcome
        if len(self._tokens) >= self._wakes_at or self._finish_reason or self._error:
            self._ready.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> EngineOutput:
        """Wait for tokens, and return all there are. An error is raised after the last of them."""
        while not self._tokens:
            if self._finish_reason:
                raise StopAsyncIteration
            if self._error:
                raise self._error
            self._ready.clear()
            await self._ready.wait()
        tokens, self._tokens = self._tokens, []
        prompt, self._prompt = self._prompt, ()
        cached_tokens, self._cached_tokens = self._cached_tokens, 0
        return EngineOutput(tuple(tokens), self._finish_reason, prompt, cached_tokens)


class WatchdogEngine(Engine[Prepared]):
    """Wraps an engine, and fails its health check once it has made no progress for `stall_s`.

    An engine that has hung may still pass its own health check.
    """

    def __init__(self, engine: Engine[Prepared], stall_s: float) -> None:
        self.limits = engine.limits
        self._engine = engine
        self._stall_s = stall_s
        self._num_waiting = 0  # for a token, a load or an unload
        self._last_progress = time.monotonic()
        self._num_steps = 0
        self._has_stalled = False  # never reset, or aborting its requests would hide the stall

    async def prepare(self, digest: str, file: Path) -> Prepared:
        return await self._engine.prepare(digest, file)

    async def load(self, digest: str, prepared: Prepared) -> None:
        with self._waiting():
            await self._engine.load(digest, prepared)

    async def unload(self, digest: str) -> None:
        with self._waiting():
            await self._engine.unload(digest)

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        await self.check_health()
        with self._waiting():
            async with aclosing(self._engine.generate(request)) as outputs:
                async for output in outputs:
                    self._last_progress = time.monotonic()
                    yield output

    def counters(self) -> dict[str, int]:
        return self._engine.counters()

    async def check_health(self) -> None:
        await self._engine.check_health()
        # A long prompt takes many steps before its first token.
        if (num_steps := self._engine.counters().get("steps", 0)) != self._num_steps:
            self._num_steps, self._last_progress = num_steps, time.monotonic()
        if self._num_waiting and time.monotonic() - self._last_progress > self._stall_s:
            self._has_stalled = True
        if self._has_stalled:
            raise UnavailableError(f"The engine made no progress for {self._stall_s:g} s.")

    async def close(self) -> None:
        await self._engine.close()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Mark a wait for the engine. An idle engine needs to make no progress."""
        if not self._num_waiting:
            self._last_progress = time.monotonic()
        self._num_waiting += 1
        try:
            yield
            self._last_progress = time.monotonic()
        finally:
            self._num_waiting -= 1
