"""An adapter's way from the blob store to disk, to host memory, to a slot."""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lorafleet.errors import CorruptDataError, UnavailableError
from lorafleet_deployments.engines.contract import PREPARING_THREADS, Engine
from lorafleet_deployments.observing.timings import Laps
from lorafleet_deployments.residency import fetching
from lorafleet_deployments.residency.cache import Cache
from lorafleet_deployments.residency.heat import Heat
from lorafleet_deployments.residency.holds import Holder, pausable
from lorafleet_deployments.residency.ledger import WARMING, Ledger
from lorafleet_deployments.sharing.shares import Share
from lorafleet_deployments.sharing.turns import Turns
from lorafleet_store.blobs import Blobs
from lorafleet_store.free_space import floor_bytes, spare_bytes
from lorafleet_store.pace import Measure, Stopwatch, effort
from lorafleet_store.placement import Tier
from lorafleet_store.records import Content
from lorafleet_store.scratch import needing_room

T = TypeVar("T")


class Residency:
    """Each tier holds all that the tier above it does.

    So an engine's files outlive its slots, a failed fetch costs nobody a slot, and requests, which
    take the tiers in one order, cannot deadlock.
    """

    def __init__(
        self,
        engine: Engine[Any],
        blobs: Blobs,
        folder: Path,
        *,
        host_bytes: int | None,  # None: the engine prepares adapters on disk
        disk_bytes: int,
        on_change: Callable[[], None],
    ) -> None:
        self._engine = engine
        self._blobs = blobs
        self._folder = folder
        self._fetching_bytes = 0
        self._fetches = Turns(in_all=16, for_each=8)
        self._mixes = Turns(in_all=2, for_each=1)
        self._packs = Turns(in_all=PREPARING_THREADS, for_each=1)
        self._loads = Turns(in_all=1, for_each=1)
        self.heat = Heat()
        self.stopwatch = Stopwatch()
        moving: set[str] = set()
        slots = Ledger(engine.limits.slots, self.heat.worth, moving=moving)
        host = Ledger(host_bytes or disk_bytes, self.heat.worth_near, moving=moving)
        disk = Ledger(disk_bytes, self.heat.worth_near, moving=moving)
        self._slots = Cache[None](slots, engine.unload, on_change, moving)
        self._host = Cache[Any](host, self._slots.drop, on_change, moving)
        self._disk = Cache[Path](disk, self._remove, on_change, moving)
        self._tier_above_disk: Cache[Any] = self._host if host_bytes else self._slots
        self.caches: dict[Tier, Cache[Any]] = {
            Tier.SLOT: self._slots,
            Tier.HOST: self._host,
            Tier.DISK: self._disk,
        }
        if host_bytes is None:
            del self.caches[Tier.HOST]
        self.contents: dict[str, Content] = {}  # of all that is on disk, or on its way there
        self.is_fixed = False
        self._fixed: dict[str, AsyncExitStack] = {}

    @asynccontextmanager
    async def fixed_to(self, contents: Iterable[Content]) -> AsyncIterator[None]:
        """Load these adapters now and keep them, and then turn loading off."""
        async with AsyncExitStack() as holds:
            for content in contents:
                own = self._fixed.setdefault(content.digest, AsyncExitStack())
                await holds.enter_async_context(own)
                await own.enter_async_context(self.hold(content))
            self.is_fixed = True
            yield

    @asynccontextmanager
    async def hold(
        self, content: Content, laps: Laps | None = None, holder: Holder | None = None
    ) -> AsyncIterator[Tier]:
        """Keep an adapter in a slot. Gives the tier in which it was found."""
        digest, laps = content.digest, laps or Laps()
        holder = holder or Holder(self._share(content))
        found = next((t for t, cache in self.caches.items() if digest in cache.loaded), Tier.STORE)
        async with (
            self._on_disk(content, laps, holder) as file,
            self._in_host(content, file, laps, holder) as prepared,
        ):
            load = self._timed("load", content, lambda: self._engine.load(digest, prepared))
            on_room = partial(laps.end, "slot_wait")
            async with self._slots.hold(digest, 1, holder, self._loads, load, on_room):
                laps.end("load")
                yield found

    def settle(self, digest: str) -> None:
        """A request that holds it has made LEAST_RUN tokens."""
        for cache in (self._slots, self._host, self._disk):
            cache.holds.settle(digest)

    async def warm(self, content: Content) -> None:
        """Bring an adapter as near as it can come without taking a slot."""
        while True:
            async with (
                pausable(self._share(content), WARMING) as holder,
                self._on_disk(content, Laps(), holder) as file,
                self._in_host(content, file, Laps(), holder),
            ):
                return

    async def warm_gently(self, content: Content) -> None:
        """Only as near as it can come without a wait, and with no other adapter losing its slot."""
        digest, size, in_slots = content.digest, content.size_bytes, self._slots.ledger.held
        if not self.is_fixed and self._disk.make_room(digest, size, in_slots):
            async with (
                pausable(self._share(content), WARMING) as holder,
                self._on_disk(content, Laps(), holder, spared=in_slots) as file,
            ):
                if self._host.make_room(digest, size, in_slots):
                    async with self._in_host(content, file, Laps(), holder):
                        pass

    async def remove(self, digest: str) -> bool:
        """From every tier. False if a request is still using it."""
        if digest in self._fixed:
            await self._fixed.pop(digest).aclose()
        if (claim := self._disk.ledger.held.get(digest)) and claim.users:
            return False
        await self._disk.drop(digest)
        return True

    def is_warm(self, digest: str) -> bool:
        return digest in self._host.loaded

    @property
    def num_slots(self) -> int:
        return self._slots.ledger.capacity

    def tiers(self) -> dict[str, Tier]:
        """The nearest tier of each adapter."""
        return {d: tier for tier, cache in reversed(self.caches.items()) for d in cache.loaded}

    def counters(self) -> dict[str, int]:
        counters = {}
        for tier, cache in self.caches.items():
            counters[f"{tier}_loads"] = cache.num_loads
            counters[f"{tier}_evictions"] = cache.num_evictions
        return counters

    def _share(self, content: Content) -> Share:
        """For a hold that no request has asked for, and which so has no weight of its own."""
        claim = self._disk.ledger.held.get(content.digest)
        return claim.share if claim else Share(content.tenant)

    @asynccontextmanager
    async def _on_disk(
        self, content: Content, laps: Laps, holder: Holder, spared: Container[str] = ()
    ) -> AsyncIterator[Path]:
        digest, size = content.digest, content.size_bytes
        if self.is_fixed and digest not in self._slots.loaded:
            raise UnavailableError("This replica's fixed set does not have the adapter. Try again.")
        self.heat.touch(digest, size)
        fetch = self._timed("fetch", content, lambda: self._fetch(content, spared))
        turns = self._mixes if content.mix else self._fetches
        on_room = partial(laps.end, "slot_wait")
        async with self._disk.hold(digest, size, holder, turns, fetch, on_room) as file:
            laps.end("fetch")
            yield file

    @asynccontextmanager
    async def _in_host(
        self, content: Content, file: Path, laps: Laps, holder: Holder
    ) -> AsyncIterator[Any]:
        digest, size = content.digest, content.size_bytes
        prepare = self._timed("prepare", content, lambda: self._engine.prepare(digest, file))
        on_room = partial(laps.end, "slot_wait")
        async with self._host.hold(digest, size, holder, self._packs, prepare, on_room) as ready:
            laps.end("load")
            yield ready

    def _timed(
        self, measure: Measure, content: Content, move: Callable[[], Awaitable[T]]
    ) -> Callable[[], Awaitable[T]]:
        async def timed_move() -> T:
            start = time.monotonic()
            moved = await move()
            self.stopwatch.record(measure, time.monotonic() - start, effort(content.size_bytes))
            return moved

        return timed_move

    async def _fetch(self, content: Content, spared: Container[str]) -> Path:
        self._fetching_bytes += (peak := fetching.peak_bytes(content))
        try:
            await self._make_room_on_disk(peak, spared)
            return await self._copy_in(content)
        finally:
            self._fetching_bytes -= peak

    async def _make_room_on_disk(self, peak: int, spared: Container[str]) -> None:
        """The disk may reach its floor long before the cache is full."""
        lacking = peak - spare_bytes(self._folder)
        if lacking > 0 and not self._disk.ledger.cheapest_idle(lacking, spared, in_part=False):
            return  # it will be refused whatever is evicted
        # Pushes may share it, and cannot evict. So adapters that are only there make way for them.
        wanted = self._fetching_bytes + floor_bytes(self._folder) - spare_bytes(self._folder)
        await self._disk.shed(wanted, self._tier_above_disk.ledger.held, in_part=True)
        for needed in (self._fetching_bytes, peak):
            await self._disk.shed(needed - spare_bytes(self._folder), spared)

    async def _copy_in(self, content: Content) -> Path:
        file = self._folder / content.digest / "adapter.safetensors"
        with needing_room("a replica's cache"):
            file.parent.mkdir()
        self.contents[content.digest] = content
        try:
            await fetching.fetch(content, self._blobs, self._disk.loaded, file)
        except Exception as error:
            del self.contents[content.digest]
            await asyncio.to_thread(shutil.rmtree, file.parent)
            if isinstance(error, CorruptDataError):
                raise CorruptDataError(f"{error} Push the adapter again to restore it.") from None
            raise
        return file

    async def _remove(self, digest: str) -> None:
        del self.contents[digest]
        await self._host.drop(digest)
        await asyncio.to_thread(shutil.rmtree, self._folder / digest)
