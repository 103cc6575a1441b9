"""Judges an engine's health by its progress, since one that has hung may still say it is well."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path

from lorafleet.errors import UnavailableError
from lorafleet_deployments.engines.contract import Engine, Output, Prepared, Request


class Watched(Engine[Prepared]):
    def __init__(self, engine: Engine[Prepared], stall_s: float) -> None:
        self.limits = engine.limits
        self._engine = engine
        self._stall_s = stall_s
        self._num_waiting = 0  # for a token, a load or an unload
        self._last_progress = time.monotonic()
        self._num_steps = 0
        self._has_stalled = False  # for good, or its requests' leaving would cure it

    async def prepare(self, digest: str, file: Path) -> Prepared:
        return await self._engine.prepare(digest, file)

    async def load(self, digest: str, prepared: Prepared) -> None:
        with self._waiting():
            await self._engine.load(digest, prepared)

    async def unload(self, digest: str) -> None:
        with self._waiting():
            await self._engine.unload(digest)

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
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
        if not self._num_waiting:
            self._last_progress = time.monotonic()
        self._num_waiting += 1
        try:
            yield
            self._last_progress = time.monotonic()
        finally:
            self._num_waiting -= 1
