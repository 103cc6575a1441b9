"""A replica's adapter cache, in three tiers: disk, host memory and the engine's slots."""

import asyncio
import itertools
import logging
import shutil
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Container,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from lorafleet.errors import CorruptDataError, UnavailableError
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.protocol import PREPARING_THREADS, Engine
from lorafleet_deployments.replica.allocator import (
    NEVER_PREEMPTS,
    Allocator,
    AsyncAllocator,
    EvictionScores,
    Requester,
    preemptible,
)
from lorafleet_deployments.runtime.tracing import StageTimer
from lorafleet_store.blobs.disk import (
    floor_bytes,
    reserve_space,
    spare_bytes,
    translate_disk_full,
    try_lock,
)
from lorafleet_store.blobs.store import BlobStore, tenant_area
from lorafleet_store.fleet.load import LatencyKind, LatencyTracker, effective_bytes
from lorafleet_store.fleet.placement import Tier
from lorafleet_store.records import Content
from lorafleet_store.tensors.mix import write_mix

# One tier of adapters: carries out its ledger's decisions.


logger = logging.getLogger(__name__)

T = TypeVar("T")


class CacheTier(Generic[T]):
    def __init__(
        self,
        ledger: Allocator,
        evict: Callable[[str], Awaitable[None]],
        on_change: Callable[[], None],
        moving: set[str],  # loads that have had their turn, in any tier
    ) -> None:
        self.ledger = ledger
        self.holds = AsyncAllocator(ledger, self._drop_if_unloaded, self._start_evicting)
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
        holder: Requester,
        turns: FairSemaphore,
        load: Callable[[], Awaitable[T]],
        on_room: Callable[[], None],
    ) -> AsyncIterator[T]:
        """Wait for room, load the adapter once however many ask, and keep it while in use."""
        async with self.holds.hold(digest, size, holder):
            on_room()
            if digest not in self.loaded:
                if digest not in self._loading:
                    loading = self._load(digest, turns.acquire(holder.share), load)
                    self._loading[digest] = asyncio.create_task(loading)
                await self._wait_for_load(digest)
            yield self.loaded[digest]

    def make_room(self, digest: str, size: int, spared: Container[str]) -> bool:
        """If this is true, a `hold` that follows at once evicts nothing more."""
        victims = self.ledger.in_the_way(digest, size, spared)
        for victim in victims or ():
            self.ledger.remove(victim)
            self._start_evicting(victim)
        return victims is not None

    async def shed(self, size: int, spared: Container[str], in_part: bool = False) -> None:
        """Evict so much of what is idle, when the tier's medium has less room than its ledger."""
        if size <= 0:
            return
        for victim in self.ledger.cheapest_idle(size, spared, in_part):
            self.ledger.remove(victim)
            self._start_evicting(victim)
        self.holds.admit()
        await self._evictions_done()

    async def drop(self, digest: str) -> None:
        """Evict an idle adapter, which has been deleted or is leaving the tier below."""
        if digest in self.loaded:
            self.ledger.remove(digest)
            self._start_evicting(digest)
            self.holds.admit()
        await self._evictions_done()

    def _drop_if_unloaded(self, digest: str) -> None:
        if digest not in self.loaded:  # its load failed, or has not begun
            self.ledger.remove(digest)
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


# Puts an adapter's canonical file on the replica's disk: from the store, or summed from parts.


def peak_bytes(content: Content) -> int:
    """The most that fetching takes. A mix needs its parts, and is spooled before it is written."""
    return content.size_bytes * (3 if content.mix else 1)


async def fetch(
    content: Content, blobs: BlobStore, on_disk: Mapping[str, Path], file: Path
) -> None:
    """The file has a folder to itself."""
    area = tenant_area(content.tenant)
    if not content.mix:
        await blobs.fetch(area, content.digest, file)
        return
    # Links, since waiting to hold a part while holding the mix's room could deadlock.
    for digest, _ in content.mix:
        if digest in on_disk:
            file.with_name(digest).hardlink_to(on_disk[digest])
        else:
            await blobs.fetch(area, digest, file.with_name(digest))
    parts = [(file.with_name(digest), scale) for digest, scale in content.mix]
    with (
        translate_disk_full("a mix in a replica's cache"),
        reserve_space(file.parent, 2 * content.size_bytes),
    ):
        await asyncio.to_thread(_sum_and_tidy, parts, file)


def _sum_and_tidy(parts: list[tuple[Path, float]], file: Path) -> None:
    write_mix(parts, file)
    for part, _ in parts:
        part.unlink()


# A replica's own folder on a disk that other replicas may share.


@contextmanager
def claim_cache_folder(root: Path) -> Iterator[Path]:
    """Take the first folder that no live replica holds, and empty all such.

    The lock ends with its process, so a killed replica's files go to its successor to clear.
    """
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    for lock in root.glob("[0-9]*.lock"):
        with _emptied(lock.with_suffix("")):
            pass
    for number in itertools.count():
        with _emptied(folder := root / str(number)) as is_ours:
            if is_ours:
                folder.mkdir()
                try:
                    yield folder
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
                return


@contextmanager
def _emptied(folder: Path) -> Iterator[bool]:
    """Gives False, and leaves it alone, if a replica holds it."""
    with folder.with_suffix(".lock").open("w") as lock:
        if is_free := try_lock(lock):
            shutil.rmtree(folder, ignore_errors=True)
        yield is_free


# An adapter's way from the blob store to disk, to host memory, to a slot.


class AdapterCache:
    """Each tier holds all that the tier above it does.

    So an engine's files outlive its slots, a failed fetch costs nobody a slot, and requests, which
    take the tiers in one order, cannot deadlock.
    """

    def __init__(
        self,
        engine: Engine[Any],
        blobs: BlobStore,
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
        self._fetches = FairSemaphore(total=16, per_tenant=8)
        self._mixes = FairSemaphore(total=2, per_tenant=1)
        self._packs = FairSemaphore(total=PREPARING_THREADS, per_tenant=1)
        self._loads = FairSemaphore(total=1, per_tenant=1)
        self.heat = EvictionScores()
        self.latency_tracker = LatencyTracker()
        moving: set[str] = set()
        slots = Allocator(engine.limits.slots, self.heat.score, moving=moving)
        host = Allocator(host_bytes or disk_bytes, self.heat.score_or_kept, moving=moving)
        disk = Allocator(disk_bytes, self.heat.score_or_kept, moving=moving)
        self._slots = CacheTier[None](slots, engine.unload, on_change, moving)
        self._host = CacheTier[Any](host, self._slots.drop, on_change, moving)
        self._disk = CacheTier[Path](disk, self._remove, on_change, moving)
        self._tier_above_disk: CacheTier[Any] = self._host if host_bytes else self._slots
        self.caches: dict[Tier, CacheTier[Any]] = {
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
        self, content: Content, timer: StageTimer | None = None, holder: Requester | None = None
    ) -> AsyncIterator[Tier]:
        """Keep an adapter in a slot. Gives the tier in which it was found."""
        digest, timer = content.digest, timer or StageTimer()
        holder = holder or Requester(self._share(content))
        found = next((t for t, cache in self.caches.items() if digest in cache.loaded), Tier.STORE)
        async with (
            self._on_disk(content, timer, holder) as file,
            self._in_host(content, file, timer, holder) as prepared,
        ):
            load = self._timed("load", content, lambda: self._engine.load(digest, prepared))
            on_room = partial(timer.end, "slot_wait")
            async with self._slots.hold(digest, 1, holder, self._loads, load, on_room):
                timer.end("load")
                yield found

    def end_protection(self, digest: str) -> None:
        """A request that holds it has made LEAST_RUN tokens."""
        for cache in (self._slots, self._host, self._disk):
            cache.holds.end_protection(digest)

    async def warm(self, content: Content) -> None:
        """Bring an adapter as near as it can come without taking a slot."""
        while True:
            async with (
                preemptible(self._share(content), NEVER_PREEMPTS) as holder,
                self._on_disk(content, StageTimer(), holder) as file,
                self._in_host(content, file, StageTimer(), holder),
            ):
                return

    async def warm_if_free(self, content: Content) -> None:
        """Only as near as it can come without a wait, and with no other adapter losing its slot."""
        digest, size, in_slots = content.digest, content.size_bytes, self._slots.ledger.held
        if not self.is_fixed and self._disk.make_room(digest, size, in_slots):
            async with (
                preemptible(self._share(content), NEVER_PREEMPTS) as holder,
                self._on_disk(content, StageTimer(), holder, spared=in_slots) as file,
            ):
                if self._host.make_room(digest, size, in_slots):
                    async with self._in_host(content, file, StageTimer(), holder):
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
        self, content: Content, timer: StageTimer, holder: Requester, spared: Container[str] = ()
    ) -> AsyncIterator[Path]:
        digest, size = content.digest, content.size_bytes
        if self.is_fixed and digest not in self._slots.loaded:
            raise UnavailableError("This replica's fixed set does not have the adapter. Try again.")
        self.heat.touch(digest, size)
        fetch = self._timed("fetch", content, lambda: self._fetch(content, spared))
        turns = self._mixes if content.mix else self._fetches
        on_room = partial(timer.end, "slot_wait")
        async with self._disk.hold(digest, size, holder, turns, fetch, on_room) as file:
            timer.end("fetch")
            yield file

    @asynccontextmanager
    async def _in_host(
        self, content: Content, file: Path, timer: StageTimer, holder: Requester
    ) -> AsyncIterator[Any]:
        digest, size = content.digest, content.size_bytes
        prepare = self._timed("prepare", content, lambda: self._engine.prepare(digest, file))
        on_room = partial(timer.end, "slot_wait")
        async with self._host.hold(digest, size, holder, self._packs, prepare, on_room) as ready:
            timer.end("load")
            yield ready

    def _timed(
        self, measure: LatencyKind, content: Content, move: Callable[[], Awaitable[T]]
    ) -> Callable[[], Awaitable[T]]:
        async def timed_move() -> T:
            start = time.monotonic()
            moved = await move()
            self.latency_tracker.record(
                measure, time.monotonic() - start, effective_bytes(content.size_bytes)
            )
            return moved

        return timed_move

    async def _fetch(self, content: Content, spared: Container[str]) -> Path:
        self._fetching_bytes += (peak := peak_bytes(content))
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
        with translate_disk_full("a replica's cache"):
            file.parent.mkdir()
        self.contents[content.digest] = content
        try:
            await fetch(content, self._blobs, self._disk.loaded, file)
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
