"""A replica's adapter cache, in three tiers: disk, host memory and the engine's slots.

Begin at `AdapterCache.hold`. Each tier is a `CacheTier`, whose `Allocator` decides what to evict.
"""

import asyncio
import itertools
import logging
import shutil
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Container,
    Iterable,
    Iterator,
)
from contextlib import (
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from lorafleet.errors import AdapterRefusedError, CorruptDataError, UnavailableError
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

logger = logging.getLogger(__name__)

T = TypeVar("T")


class CacheTier(Generic[T]):
    """One tier's adapters. It loads and evicts them as its allocator decides."""

    def __init__(
        self,
        allocator: Allocator,
        evict: Callable[[str], Awaitable[None]],
        on_change: Callable[[], None],
        moving: set[str],  # the loads that have begun, shared between all tiers
    ) -> None:
        self.allocator = allocator
        self.loaded: dict[str, T] = {}
        self.num_loads = 0
        self.num_evictions = 0
        self._room = AsyncAllocator(allocator, self._drop_if_unloaded, self._start_eviction)
        self._evict = evict
        self._on_change = on_change
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._loading_for: dict[str, Share] = {}
        self._moving = moving
        self._evicting: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def hold(
        self,
        digest: str,
        size: int,
        requester: Requester,
        timer: StageTimer,
        semaphore: FairSemaphore,
        load: Callable[[], Awaitable[T]],
    ) -> AsyncIterator[T]:
        """Wait for room, load the adapter once however many ask, and keep it while in use."""
        async with self._room.hold(digest, size, requester):
            timer.end("slot_wait")
            if not requester.share.is_background and self._awaits_background_turn(digest):
                self._forget_load(digest).cancel()  # it starts again, in this request's turn
            while digest not in self.loaded:
                if digest not in self._loading:
                    loading = self._load(digest, requester.share, semaphore, load)
                    self._loading[digest] = asyncio.create_task(loading)
                    self._loading_for[digest] = requester.share
                await self._wait_for_load(digest)
            yield self.loaded[digest]

    def end_protection(self, digest: str) -> None:
        self._room.end_protection(digest)

    def make_room(self, digest: str, size: int, spared: Container[str]) -> bool:
        """Evict idle adapters so that this one fits, and return whether it now does.

        If so, a `hold` that follows at once evicts nothing more.
        """
        victims = self.allocator.victims_to_fit(digest, size, spared)
        self._evict_idle(victims or ())
        return victims is not None

    async def free(self, size: int, spared: Container[str], partly: bool = False) -> None:
        """Evict this much of what is idle, for when the medium fills before the tier does."""
        if size <= 0:
            return
        self._evict_idle(self.allocator.victims_to_free(size, spared, partly))
        self._room.admit()
        await self._wait_for_evictions()

    async def drop(self, digest: str) -> None:
        """Evict an idle adapter, which has been deleted or is leaving the tier below."""
        if digest in self.loaded:
            self._evict_idle([digest])
            self._room.admit()
        await self._wait_for_evictions()

    async def _load(
        self, digest: str, share: Share, semaphore: FairSemaphore, load: Callable[[], Awaitable[T]]
    ) -> None:
        await self._wait_for_evictions()  # the room is not really free before
        async with semaphore.acquire(share):
            self._moving.add(digest)
            try:
                self.loaded[digest] = await load()
            finally:
                self._moving.remove(digest)
        self._forget_load(digest)
        self.num_loads += 1
        self._on_change()

    def _awaits_background_turn(self, digest: str) -> bool:
        if digest not in self._loading or digest in self._moving:
            return False
        return self._loading_for[digest].is_background and not self._loading[digest].done()

    def _forget_load(self, digest: str) -> asyncio.Task[None]:
        del self._loading_for[digest]
        return self._loading.pop(digest)

    async def _wait_for_load(self, digest: str) -> None:
        """Wait for a load, and raise its error.

        If the load has begun, even a cancelled request waits for it: the request holds the tiers
        that the load reads.
        """
        loading, cancelled = self._loading[digest], None
        while not loading.done():
            try:
                await asyncio.wait([loading])
            except asyncio.CancelledError as error:
                if digest not in self._moving and not loading.done():
                    raise
                cancelled = error
        failure = None if loading.cancelled() else loading.exception()
        if failure := cancelled or failure:
            raise failure

    def _drop_if_unloaded(self, digest: str) -> None:
        """Free the room of an unused adapter whose load failed or has not begun."""
        if digest not in self.loaded:
            self.allocator.remove(digest)
            if digest in self._loading:
                self._forget_load(digest).cancel()

    def _evict_idle(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self.allocator.remove(digest)
            self._start_eviction(digest)

    def _start_eviction(self, digest: str) -> None:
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

    async def _wait_for_evictions(self) -> None:
        if self._evicting:
            await asyncio.wait(self._evicting)


class AdapterCache:
    """Brings adapters from the blob store to disk, to host memory and to the engine's slots.

    The tiers are inclusive: each holds all that the tier above it does. So an engine's files
    outlive its slots, a failed fetch costs nobody a slot, and requests, which take the tiers in one
    order, cannot deadlock.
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
        self.scores = EvictionScores()
        self.latency_tracker = LatencyTracker()
        self.contents: dict[str, Content] = {}  # of all that is on disk, or on its way there
        self.is_fixed = False
        self._engine = engine
        self._blobs = blobs
        self._folder = folder
        self._fixed: dict[str, AsyncExitStack] = {}  # by digest, what holds each of a fixed set
        self._fetching_bytes = 0

        self._fetches = FairSemaphore(total=16, per_tenant=8)
        self._mixes = FairSemaphore(total=2, per_tenant=1)
        self._prepares = FairSemaphore(total=PREPARING_THREADS, per_tenant=1)
        self._loads = FairSemaphore(total=1, per_tenant=1)

        moving: set[str] = set()
        allocator = partial(Allocator, moving=moving, is_hot=self.scores.is_hot)
        slots = allocator(engine.limits.slots, self.scores.score)
        host = allocator(host_bytes or disk_bytes, self.scores.score_or_kept)
        disk = allocator(disk_bytes, self.scores.score_or_kept)
        self._slots = CacheTier[None](slots, engine.unload, on_change, moving)
        self._host = CacheTier[Any](host, self._slots.drop, on_change, moving)
        self._disk = CacheTier[Path](disk, self._delete_from_disk, on_change, moving)
        self._tier_above_disk: CacheTier[Any] = self._host if host_bytes else self._slots
        # The tiers that are reported, nearest first.
        self.tiers: dict[Tier, CacheTier[Any]] = {
            Tier.SLOT: self._slots,
            Tier.HOST: self._host,
            Tier.DISK: self._disk,
        }
        if host_bytes is None:
            del self.tiers[Tier.HOST]

    @asynccontextmanager
    async def hold(
        self, content: Content, timer: StageTimer | None = None, requester: Requester | None = None
    ) -> AsyncIterator[Tier]:
        """Keep an adapter in a slot during the block. Yield the tier in which it was found."""
        digest, timer = content.digest, timer or StageTimer()
        requester = requester or Requester(self._share(content))
        num_slots = self._count_slots([content])
        found = next((t for t, tier in self.tiers.items() if digest in tier.loaded), Tier.STORE)
        async with (
            self._on_disk(content, timer, requester) as file,
            self._in_host(content, file, timer, requester) as prepared,
        ):
            load = self._timed("load", content, lambda: self._engine.load(digest, prepared))
            async with self._slots.hold(digest, num_slots, requester, timer, self._loads, load):
                timer.end("load")
                yield found

    @asynccontextmanager
    async def fixed_to(self, contents: Collection[Content]) -> AsyncIterator[None]:
        """Load a fixed set of adapters into slots and keep them there, refusing all others."""
        self._count_slots(contents)
        async with AsyncExitStack() as all_held:
            for content in contents:
                held = self._fixed.setdefault(content.digest, AsyncExitStack())
                await all_held.enter_async_context(held)
                await held.enter_async_context(self.hold(content))
            self.is_fixed = True
            yield

    def end_protection(self, digest: str) -> None:
        """Record that a request that holds this adapter has generated MIN_RUN_TOKENS."""
        for tier in (self._slots, self._host, self._disk):
            tier.end_protection(digest)

    async def warm(self, content: Content) -> None:
        """Fetch and prepare an adapter, without taking a slot or preempting any request."""
        while True:  # again, if it is preempted
            async with (
                preemptible(self._share(content), NEVER_PREEMPTS) as requester,
                self._on_disk(content, StageTimer(), requester) as file,
                self._in_host(content, file, StageTimer(), requester),
            ):
                return

    async def warm_if_free(self, content: Content) -> None:
        """Warm an adapter as far as it can go without waiting, or evicting one that has a slot."""
        digest, size, in_slots = content.digest, content.size_bytes, self._slots.allocator.held
        if not self.is_fixed and self._disk.make_room(digest, size, in_slots):
            async with (
                preemptible(self._share(content), NEVER_PREEMPTS) as requester,
                self._on_disk(content, StageTimer(), requester, spared=in_slots) as file,
            ):
                if self._host.make_room(digest, size, in_slots):
                    async with self._in_host(content, file, StageTimer(), requester):
                        pass

    async def remove(self, digest: str) -> bool:
        """Evict an adapter from every tier. Return False if a request is still using it."""
        if digest in self._fixed:
            await self._fixed.pop(digest).aclose()
        if (entry := self._disk.allocator.held.get(digest)) and entry.ref_count:
            return False
        await self._disk.drop(digest)
        return True

    def is_warm(self, digest: str) -> bool:
        """Whether an adapter is prepared, and so needs only a slot."""
        return digest in self._host.loaded

    @property
    def num_slots(self) -> int:
        return self._slots.allocator.capacity

    def placement(self) -> dict[str, Tier]:
        """Return the nearest tier of each adapter, by digest."""
        return {d: name for name, tier in reversed(self.tiers.items()) for d in tier.loaded}

    def counters(self) -> dict[str, int]:
        counters = {}
        for name, tier in self.tiers.items():
            counters[f"{name}_loads"] = tier.num_loads
            counters[f"{name}_evictions"] = tier.num_evictions
        return counters

    def _count_slots(self, contents: Iterable[Content]) -> int:
        """Return how many slots adapters take together, or refuse them if they can never fit."""
        limits, sizes = self._engine.limits, {each.digest: each.size_bytes for each in contents}
        count = sum(map(limits.slots_for, sizes.values()))
        if limits.slot_bytes and count > limits.slots:
            raise AdapterRefusedError(
                f"The device has room for {limits.slots * limits.slot_bytes:,} bytes of adapters, "
                f"and {count * limits.slot_bytes:,} are needed. Lower the pool's kv_cache."
            )
        return count

    def _share(self, content: Content) -> Share:
        """Return a share for warming, which has no request to give it a weight."""
        entry = self._disk.allocator.held.get(content.digest)
        return Share(content.tenant, entry.share.weight if entry else 1.0)

    @asynccontextmanager
    async def _on_disk(
        self, content: Content, timer: StageTimer, requester: Requester, spared: Container[str] = ()
    ) -> AsyncIterator[Path]:
        """Hold an adapter on disk, and yield its file."""
        digest, size = content.digest, content.size_bytes
        if self.is_fixed and digest not in self._slots.loaded:
            raise UnavailableError("This replica's fixed set does not have the adapter. Try again.")
        if not requester.share.is_background:  # so an adapter that only it used is evicted first
            self.scores.touch(digest, size)
        fetch = self._timed("fetch", content, lambda: self._fetch(content, spared))
        semaphore = self._mixes if content.mix else self._fetches
        async with self._disk.hold(digest, size, requester, timer, semaphore, fetch) as file:
            timer.end("fetch")
            yield file

    @asynccontextmanager
    async def _in_host(
        self, content: Content, file: Path, timer: StageTimer, requester: Requester
    ) -> AsyncIterator[Any]:
        """Hold an adapter in host memory, and yield it as the engine has prepared it."""
        digest, size = content.digest, content.size_bytes
        prepare = self._timed("prepare", content, lambda: self._engine.prepare(digest, file))
        async with self._host.hold(
            digest, size, requester, timer, self._prepares, prepare
        ) as ready:
            timer.end("load")
            yield ready

    def _timed(
        self, kind: LatencyKind, content: Content, move: Callable[[], Awaitable[T]]
    ) -> Callable[[], Awaitable[T]]:
        """Wrap a move between tiers, so that its latency is recorded."""

        async def timed_move() -> T:
            start = time.monotonic()
            moved = await move()
            seconds = time.monotonic() - start
            self.latency_tracker.record(kind, seconds, effective_bytes(content.size_bytes))
            return moved

        return timed_move

    async def _fetch(self, content: Content, spared: Container[str]) -> Path:
        # A mix also needs its parts, and is spooled before it is written.
        peak_bytes = content.size_bytes * (3 if content.mix else 1)
        self._fetching_bytes += peak_bytes
        try:
            await self._make_room_on_disk(peak_bytes, spared)
            return await self._write_to_disk(content)
        finally:
            self._fetching_bytes -= peak_bytes

    async def _make_room_on_disk(self, peak_bytes: int, spared: Container[str]) -> None:
        """Evict to keep free space above its floor, which may come long before the tier is full."""
        lacking = peak_bytes - spare_bytes(self._folder)
        if lacking > 0 and not self._disk.allocator.victims_to_free(lacking, spared, partly=False):
            return  # it will be refused whatever is evicted
        # Pushes may share the disk and cannot evict, so adapters that are only on disk make way.
        wanted = self._fetching_bytes + floor_bytes(self._folder) - spare_bytes(self._folder)
        await self._disk.free(wanted, self._tier_above_disk.allocator.held, partly=True)
        for needed in (self._fetching_bytes, peak_bytes):
            await self._disk.free(needed - spare_bytes(self._folder), spared)

    async def _write_to_disk(self, content: Content) -> Path:
        """Download an adapter's canonical file, or build a mix's, in a folder of its own."""
        file = self._folder / content.digest / "adapter.safetensors"
        with translate_disk_full("a replica's cache"):
            file.parent.mkdir()
        self.contents[content.digest] = content
        try:
            if content.mix:
                await self._build_mix(content, file)
            else:
                await self._blobs.fetch(tenant_area(content.tenant), content.digest, file)
        except Exception as error:
            del self.contents[content.digest]
            await asyncio.to_thread(shutil.rmtree, file.parent)
            if isinstance(error, CorruptDataError):
                raise CorruptDataError(f"{error} Push the adapter again to restore it.") from None
            raise
        return file

    async def _build_mix(self, content: Content, file: Path) -> None:
        """Gather a mix's parts beside its file, and write their sum."""
        for digest, _ in content.mix:
            if digest in self._disk.loaded:
                # A link, since waiting to hold a part while holding the mix's room could deadlock.
                file.with_name(digest).hardlink_to(self._disk.loaded[digest])
            else:
                await self._blobs.fetch(tenant_area(content.tenant), digest, file.with_name(digest))
        parts = [(file.with_name(digest), scale) for digest, scale in content.mix]

        def write_and_delete_parts() -> None:
            write_mix(parts, file)
            for part, _ in parts:
                part.unlink()

        with (
            translate_disk_full("a mix in a replica's cache"),
            reserve_space(file.parent, 2 * content.size_bytes),
        ):
            await asyncio.to_thread(write_and_delete_parts)

    async def _delete_from_disk(self, digest: str) -> None:
        del self.contents[digest]
        await self._host.drop(digest)
        await asyncio.to_thread(shutil.rmtree, self._folder / digest)


@contextmanager
def claim_cache_folder(root: Path) -> Iterator[Path]:
    """Lock a folder of this replica's own, on a disk that other replicas may share.

    It takes the first folder that no live replica holds, and empties all such. A lock ends with its
    process, so a killed replica's files are cleared by its successor.
    """
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    for lock in root.glob("[0-9]*.lock"):
        with _lock_and_delete(lock.with_suffix("")):
            pass
    for number in itertools.count():
        with _lock_and_delete(folder := root / str(number)) as is_ours:
            if is_ours:
                folder.mkdir()
                try:
                    yield folder
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
                return


@contextmanager
def _lock_and_delete(folder: Path) -> Iterator[bool]:
    """Lock a folder and delete it. Yield False, and leave it alone, if a replica holds it."""
    with folder.with_suffix(".lock").open("w") as lock:
        if is_free := try_lock(lock):
            shutil.rmtree(folder, ignore_errors=True)
        yield is_free
