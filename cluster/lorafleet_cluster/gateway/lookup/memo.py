"""Keeps Redis and the blob store off the path of most requests."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from cachetools import TTLCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Memo(Generic[K, V]):
    """Remembers answers for a time. Failures are not kept, so a new key or name works at once."""

    def __init__(
        self, look_up: Callable[[K], Coroutine[Any, Any, V]], size: int, keep_s: float
    ) -> None:
        self._look_up = look_up
        # Tasks rather than values: callers share a look-up, and `clear` drops one under way too.
        self._tasks: TTLCache[K, asyncio.Task[V]] = TTLCache(size, keep_s)

    async def get(self, key: K) -> V:
        task = self._tasks.get(key)
        if task is None or (task.done() and task.exception()):
            task = self._tasks[key] = asyncio.create_task(self._look_up(key))
        return await asyncio.shield(task)

    def clear(self) -> None:
        self._tasks.clear()
