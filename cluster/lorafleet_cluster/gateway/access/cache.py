"""Caches of Redis lookups, which keep Redis off most requests' path and outlast an outage.

A lookup goes through an `AsyncTTLCache`, which answers for a second, and then a `FallbackCache`,
which answers only while `RedisMonitor` finds Redis down. docs/faults.md has what users see.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

import redis
from cachetools import LRUCache, TTLCache

from lorafleet.errors import LorafleetError
from lorafleet_store.audit import AuditEvent, AuditLog

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

# What an audit event changed: a tenant, and its own name, a key's id, an adapter's name or
# one of its versions, as NAME@NUMBER.
Subject = tuple[str, str]

POLL_S = 0.5
# Redis is down after this many polls without an answer. They are counted, not timed, so that a
# gateway's own pause is not taken for Redis's.
MAX_MISSED_POLLS = 5
FALLBACK_SIZE = 50_000


class AsyncTTLCache(Generic[K, V]):
    """Caches an async lookup for a time. Errors are not kept, so a new key works at once."""

    def __init__(
        self, look_up: Callable[[K], Coroutine[Any, Any, V]], size: int, ttl_s: float
    ) -> None:
        self._look_up = look_up
        # Tasks rather than values: callers share a lookup, and `clear` drops one under way too.
        self._tasks: TTLCache[K, asyncio.Task[V]] = TTLCache(size, ttl_s)

    async def get(self, key: K) -> V:
        task = self._tasks.get(key)
        if task is None or (task.done() and task.exception()):
            task = self._tasks[key] = asyncio.create_task(self._look_up(key))
        return await asyncio.shield(task)

    def clear(self) -> None:
        self._tasks.clear()

    def forget(self, is_outdated: Callable[[K], bool]) -> None:
        for key in list(filter(is_outdated, self._tasks)):
            self._tasks.pop(key, None)


class RedisMonitor:
    """Tracks whether Redis is up, and tells listeners what has changed in it.

    It follows the audit log, which is both a heartbeat and a feed of every change.
    """

    def __init__(self, log: AuditLog, outage_s: float) -> None:
        # Each is called after every poll, with what has changed since the last, if anything.
        self.listeners: list[Callable[[set[Subject]], Awaitable[None]]] = []
        self.last_heard = -math.inf
        self._log = log
        self._outage_s = outage_s
        self._position = ""  # in the log
        self._down: asyncio.Future[None] = asyncio.Future()

    @property
    def is_down(self) -> bool:
        """Whether Redis has stopped answering."""
        return self._down.done()

    @property
    def is_stale(self) -> bool:
        """Whether it has been down for so long that cached answers cannot be trusted."""
        return time.monotonic() - self.last_heard > self._outage_s

    async def begin(self) -> None:
        """Find the log's end, once. Listeners hear of every change made after this returns."""
        if not self._position:
            end = await self._log.end()
            if not self._position:  # another caller may have been quicker
                self._mark_up(end)

    async def with_fallback(self, call: Callable[[], Awaitable[V]], fallback: Callable[[], V]) -> V:
        """Call Redis, or the fallback if Redis is down, fails or goes down meanwhile.

        Once the gateway is stale there is no fallback, so the fleet fails closed.
        """
        if self.is_stale:
            return await call()
        if self.is_down:
            return fallback()
        calling = asyncio.ensure_future(call())
        either: list[asyncio.Future[Any]] = [calling, self._down]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            is_unanswered = calling.cancel()
        if is_unanswered or isinstance(calling.exception(), redis.RedisError):
            return fallback()
        return calling.result()

    async def follow_forever(self) -> None:
        while True:
            polling = asyncio.create_task(self._poll())
            try:
                for _ in range(MAX_MISSED_POLLS):
                    await asyncio.wait([polling], timeout=POLL_S)
                if not polling.done():
                    self._mark_down()
                await polling
            except redis.RedisError:  # the placement mirror logs an outage
                self._mark_down()
                await asyncio.sleep(POLL_S)
            finally:
                polling.cancel()

    async def _poll(self) -> None:
        await self.begin()
        events, position = await self._log.follow(self._position, POLL_S)
        self._mark_up(position)
        changed = {subject for event in events for subject in _subjects_of(event)}
        await asyncio.gather(*(listener(changed) for listener in self.listeners))

    def _mark_up(self, position: str) -> None:
        self._position, self.last_heard = position, time.monotonic()
        if self.is_down:
            self._down = asyncio.Future()

    def _mark_down(self) -> None:
        if not self.is_down:
            self._down.set_result(None)


def _subjects_of(event: AuditEvent) -> set[Subject]:
    name = event.target.partition("@")[0]
    deleted = (f"{name}@{number}" for number in event.deleted_versions)
    return {(event.tenant, each) for each in (name, event.target, *deleted)}


class FallbackCache(Generic[K, V]):
    """Looks each key up in Redis, and returns its last value while Redis is down.

    A value is looked up again as soon as its subject changes, so an outage revives no revoked key.
    """

    def __init__(
        self,
        monitor: RedisMonitor,
        look_up: Callable[[K], Awaitable[V]],
        subject_of: Callable[[K, V], Subject],
    ) -> None:
        self._monitor = monitor
        self._look_up = look_up
        self._subject_of = subject_of
        self._subjects: LRUCache[K, Subject] = LRUCache(FALLBACK_SIZE)
        self._values: LRUCache[Subject, dict[K, V]] = LRUCache(FALLBACK_SIZE)
        self._changed_during: dict[object, set[Subject]] = {}  # each lookup that is under way
        monitor.listeners.append(self._on_change)

    async def get(self, key: K) -> V:
        if key not in self._same_subject(key):
            return await self._refresh(key)
        refresh, last_value = partial(self._refresh, key), partial(self._last_value, key)
        return await self._monitor.with_fallback(refresh, last_value)

    async def _refresh(self, key: K) -> V:
        """Look a key up, and keep its value unless its subject changed meanwhile."""
        await self._monitor.begin()  # a new gateway's first calls can outrun its first poll
        changed = self._changed_during[token := object()] = set()
        try:
            value = await self._look_up(key)
        except LorafleetError:
            self._same_subject(key).pop(key, None)
            raise
        finally:
            del self._changed_during[token]
        if (subject := self._subject_of(key, value)) not in changed:
            self._subjects[key] = subject
            self._values.setdefault(subject, {})[key] = value
        return value

    def _last_value(self, key: K) -> V:
        if key not in (values := self._same_subject(key)):
            raise redis.ConnectionError("It changed just before Redis was lost.")
        return values[key]

    def _same_subject(self, key: K) -> dict[K, V]:
        """Return the cached values that have this key's subject."""
        subject = self._subjects.get(key)
        return self._values.get(subject, {}) if subject else {}

    async def _on_change(self, subjects: set[Subject]) -> None:
        for changed in self._changed_during.values():
            changed |= subjects
        keys = [key for subject in subjects for key in self._values.pop(subject, {})]
        await asyncio.gather(*map(self._refresh, keys), return_exceptions=True)
