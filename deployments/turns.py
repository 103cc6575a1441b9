"""Turns at scarce work, shared so that no tenant can take them all."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary


class Turns:
    def __init__(self, in_all: int, for_each: int) -> None:
        self._shared = asyncio.Semaphore(in_all)
        self._for_each = for_each
        self._own: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def take(self, tenant: str) -> AsyncIterator[None]:
        async with self._own.setdefault(tenant, asyncio.Semaphore(self._for_each)), self._shared:
            yield
