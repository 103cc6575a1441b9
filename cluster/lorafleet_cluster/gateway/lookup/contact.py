"""Whether Redis is there, and for how much longer a gateway may carry on without it."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import redis

from lorafleet_store.audit import AuditLog

T = TypeVar("T")
Subject = tuple[str, str]  # a tenant, and its own name, a key's id or an adapter's name

BEAT_S = 0.5
SILENT_BEATS = 5  # counted, not timed, so that a gateway's own pause is not taken for Redis's


class Contact:
    """Follows the audit log, which is both a heartbeat and the news of every change."""

    def __init__(self, log: AuditLog, outage_s: float) -> None:
        # Each is called at every beat, with what has changed since the last, if anything.
        self.listeners: list[Callable[[set[Subject]], Awaitable[None]]] = []
        self.last_heard = -math.inf
        self._log = log
        self._outage_s = outage_s
        self._position = ""
        self._silence: asyncio.Future[None] = asyncio.Future()

    @property
    def is_lost(self) -> bool:
        """Too much may have changed to go by what is known."""
        return time.monotonic() - self.last_heard > self._outage_s

    @property
    def is_silent(self) -> bool:
        return self._silence.done()

    async def begin(self) -> None:
        """Every change made after this returns will be heard of."""
        if not self._position:
            end = await self._log.end()
            if not self._position:  # another caller may have been quicker
                self._reach(end)

    async def ask(self, question: Callable[[], Awaitable[T]], otherwise: Callable[[], T]) -> T:
        """Once contact is lost there is no otherwise, so the fleet fails closed."""
        if self.is_lost:
            return await question()
        if self.is_silent:
            return otherwise()
        asking = asyncio.ensure_future(question())
        endings: list[asyncio.Future[Any]] = [asking, self._silence]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            is_unanswered = asking.cancel()
        if is_unanswered or isinstance(asking.exception(), redis.RedisError):
            return otherwise()
        return asking.result()

    async def keep_listening(self) -> None:
        while True:
            hearing = asyncio.create_task(self._hear())
            try:
                for _ in range(SILENT_BEATS):
                    await asyncio.wait([hearing], timeout=BEAT_S)
                if not hearing.done():
                    self._fall_silent()
                await hearing
            except redis.RedisError:  # the mirror logs it
                self._fall_silent()
                await asyncio.sleep(BEAT_S)
            finally:
                hearing.cancel()

    async def _hear(self) -> None:
        await self.begin()
        events, position = await self._log.follow(self._position, BEAT_S)
        self._reach(position)
        changed = {(event.tenant, event.target.partition("@")[0]) for event in events}
        await asyncio.gather(*(listener(changed) for listener in self.listeners))

    def _reach(self, position: str) -> None:
        self._position, self.last_heard = position, time.monotonic()
        if self.is_silent:
            self._silence = asyncio.Future()

    def _fall_silent(self) -> None:
        if not self.is_silent:
            self._silence.set_result(None)
