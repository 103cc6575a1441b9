"""One tier of adapters: carries out its ledger's decisions."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Generic, TypeVar

from lorafleet_deployments.residency.holds import Holder, Holds
from lorafleet_deployments.residency.ledger import Ledger
from lorafleet_deployments.sharing.turns import Turns

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Cache(Generic[T]):
    def __init__(
        self,
        ledger: Ledger,
        evict: Callable[[str], Awaitable[None]],
        on_change: Callable[[], None],
        moving: set[str],  # loads that have had their turn, in any tier
    ) -> None:
        self.ledger = ledger
        self.holds = Holds(ledger, self._drop_if_unloaded, self._start_evicting)
        self.loaded: dict[str, T] = {}
        self.num_loads = 0
        self.num_evictions = 0
        self._evict = evict
        self._on_change = on_change
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._moving = moving
        self._evicting: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def hold(
        self,
        digest: str,
        size: int,
        holder: Holder,
        turns: Turns,
        load: Callable[[], Awaitable[T]],
        on_room: Callable[[], None],
    ) -> AsyncIterator[T]:
        """Wait for room, load the adapter once however many ask, and keep it while in use."""
        async with self.holds.hold(digest, size, holder):
            on_room()
            if digest not in self.loaded:
                if digest not in self._loading:
                    loading = self._load(digest, turns.take(holder.share), load)
                    self._loading[digest] = asyncio.create_task(loading)
                await self._wait_for_load(digest)
            yield self.loaded[digest]

    def make_room(self, digest: str, size: int, spared: Container[str]) -> bool:
        """If this is true, a `hold` that follows at once evicts nothing more."""
        victims = self.ledger.in_the_way(digest, size, spared)
        for victim in victims or ():
            self.ledger.forget(victim)
            self._start_evicting(victim)
        return victims is not None

    async def shed(self, size: int, spared: Container[str], in_part: bool = False) -> None:
        """Evict so much of what is idle, when the tier's medium has less room than its ledger."""
        if size <= 0:
            return
        for victim in self.ledger.cheapest_idle(size, spared, in_part):
            self.ledger.forget(victim)
            self._start_evicting(victim)
        self.holds.admit()
        await self._evictions_done()

    async def drop(self, digest: str) -> None:
        """Evict an idle adapter, which has been deleted or is leaving the tier below."""
        if digest in self.loaded:
            self.ledger.forget(digest)
            self._start_evicting(digest)
            self.holds.admit()
        await self._evictions_done()

    def _drop_if_unloaded(self, digest: str) -> None:
        if digest not in self.loaded:  # its load failed, or has not begun
            self.ledger.forget(digest)
            if loading := self._loading.pop(digest, None):
                loading.cancel()

    async def _load(
        self, digest: str, turn: AbstractAsyncContextManager[None], load: Callable[[], Awaitable[T]]
    ) -> None:
        await self._evictions_done()  # the room is not really free before
        async with turn:
            self._moving.add(digest)
            try:
                self.loaded[digest] = await load()
            finally:
                self._moving.remove(digest)
        del self._loading[digest]
        self.num_loads += 1
        self._on_change()

    async def _wait_for_load(self, digest: str) -> None:
        """A cancelled request outlasts a load that has begun, since it holds the tiers read."""
        loading, cancelled = self._loading[digest], None
        while not loading.done():
            try:
                await asyncio.wait([loading])
            except asyncio.CancelledError as error:
                if digest not in self._moving and not loading.done():
                    raise
                cancelled = error
        failure = loading.exception()
        if failure := cancelled or failure:
            raise failure

    def _start_evicting(self, digest: str) -> None:
        async def evict() -> None:
            try:
                await self._evict(digest)
            except Exception:
                logger.exception("Could not evict %s", digest)

        del self.loaded[digest]
        self.num_evictions += 1
        self._on_change()
        task = asyncio.create_task(evict())
        self._evicting.add(task)
        task.add_done_callback(self._evicting.discard)

    async def _evictions_done(self) -> None:
        if self._evicting:
            await asyncio.wait(self._evicting)
