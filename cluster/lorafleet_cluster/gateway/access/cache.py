"""Caches of Redis lookups, which keep Redis off most requests' path and outlast an outage."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

import redis
from cachetools import LRUCache, TTLCache

from lorafleet.errors import LorafleetError
from lorafleet_store.audit import AuditLog

# Keeps Redis and the blob store off the path of most requests.


K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class AsyncTTLCache(Generic[K, V]):
    """Remembers answers for a time. Failures are not kept, so a new key or name works at once."""

    def __init__(
        self, look_up: Callable[[K], Coroutine[Any, Any, V]], size: int, ttl_s: float
    ) -> None:
        self._look_up = look_up
        # Tasks rather than values: callers share a look-up, and `clear` drops one under way too.
        self._tasks: TTLCache[K, asyncio.Task[V]] = TTLCache(size, ttl_s)

    async def get(self, key: K) -> V:
        task = self._tasks.get(key)
        if task is None or (task.done() and task.exception()):
            task = self._tasks[key] = asyncio.create_task(self._look_up(key))
        return await asyncio.shield(task)

    def clear(self) -> None:
        self._tasks.clear()


# Whether Redis is there, and for how much longer a gateway may carry on without it.


T = TypeVar("T")
Subject = tuple[str, str]  # a tenant, and its own name, a key's id or an adapter's name

BEAT_S = 0.5
SILENT_BEATS = 5  # counted, not timed, so that a gateway's own pause is not taken for Redis's


class RedisMonitor:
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
    def is_stale(self) -> bool:
        """Too much may have changed to go by what is known."""
        return time.monotonic() - self.last_heard > self._outage_s

    @property
    def is_down(self) -> bool:
        return self._silence.done()

    async def begin(self) -> None:
        """Every change made after this returns will be heard of."""
        if not self._position:
            end = await self._log.end()
            if not self._position:  # another caller may have been quicker
                self._reach(end)

    async def with_fallback(
        self, question: Callable[[], Awaitable[T]], otherwise: Callable[[], T]
    ) -> T:
        """Once contact is lost there is no otherwise, so the fleet fails closed."""
        if self.is_stale:
            return await question()
        if self.is_down:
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

    async def follow_forever(self) -> None:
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
        if self.is_down:
            self._silence = asyncio.Future()

    def _fall_silent(self) -> None:
        if not self.is_down:
            self._silence.set_result(None)


# Redis's last answers, for when it gives none.


SIZE = 50_000


class FallbackCache(Generic[K, V]):
    """An answer is renewed when its subject changes, so an outage revives no revoked key."""

    def __init__(
        self,
        monitor: RedisMonitor,
        look_up: Callable[[K], Awaitable[V]],
        subject_of: Callable[[K, V], Subject],
    ) -> None:
        self._monitor = monitor
        self._look_up = look_up
        self._subject_of = subject_of
        self._subjects: LRUCache[K, Subject] = LRUCache(SIZE)
        self._answers: LRUCache[Subject, dict[K, V]] = LRUCache(SIZE)
        self._asking: dict[object, set[Subject]] = {}  # what has changed during each look-up
        monitor.listeners.append(self._renew)

    async def get(self, key: K) -> V:
        if key not in self._beside(key):
            return await self._learn(key)
        return await self._monitor.with_fallback(
            partial(self._learn, key), partial(self._recall, key)
        )

    async def _learn(self, key: K) -> V:
        await self._monitor.begin()  # a new gateway's first calls can outrun its first beat
        changed = self._asking[token := object()] = set()
        try:
            value = await self._look_up(key)
        except LorafleetError:
            self._beside(key).pop(key, None)
            raise
        finally:
            del self._asking[token]
        if (subject := self._subject_of(key, value)) not in changed:
            self._subjects[key] = subject
            self._answers.setdefault(subject, {})[key] = value
        return value

    def _recall(self, key: K) -> V:
        if key not in (answers := self._beside(key)):
            raise redis.ConnectionError("It changed just before Redis was lost.")
        return answers[key]

    def _beside(self, key: K) -> dict[K, V]:
        """The answers on the same subject."""
        subject = self._subjects.get(key)
        return self._answers.get(subject, {}) if subject else {}

    async def _renew(self, subjects: set[Subject]) -> None:
        for changed in self._asking.values():
            changed |= subjects
        keys = [key for subject in subjects for key in self._answers.pop(subject, {})]
        await asyncio.gather(*map(self._learn, keys), return_exceptions=True)
