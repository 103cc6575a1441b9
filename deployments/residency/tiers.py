"""An adapter's way from the blob store to disk, to host memory, to a slot."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from adapter_store.blobs import Blobs, tenant_area
from adapter_store.placement import Tier
from adapter_store.records import Content
from deployments.engines.contract import Engine
from deployments.residency.cache import Cache
from lorafleet.errors import CorruptDataError, UnavailableError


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
        slots: int,
        host_bytes: int | None,  # None: the engine prepares adapters on disk
        disk_bytes: int,
        on_change: Callable[[], None],
    ) -> None:
        self._engine = engine
        self._blobs = blobs
        self._folder = folder
        self._slots = Cache[None](slots, engine.unload, on_change)
        self._host = Cache[Any](host_bytes or disk_bytes, self._slots.drop, on_change)
        self._disk = Cache[Path](disk_bytes, self._remove, on_change)
        self.caches: dict[Tier, Cache[Any]] = {
            Tier.SLOT: self._slots,
            Tier.HOST: self._host,
            Tier.DISK: self._disk,
        }
        if host_bytes is None:
            del self.caches[Tier.HOST]
        self._is_fixed = False

    @asynccontextmanager
    async def fixed_to(self, contents: Iterable[Content]) -> AsyncIterator[None]:
        """Load these adapters now and keep them, and then turn loading off."""
        async with AsyncExitStack() as holds:
            for content in contents:
                await holds.enter_async_context(self.hold(content))
            self._is_fixed = True
            yield

    @asynccontextmanager
    async def hold(self, content: Content) -> AsyncIterator[Tier]:
        """Keep an adapter in a slot. Gives the tier in which it was found."""
        digest, size, engine = content.digest, content.size_bytes, self._engine
        found = next((t for t, cache in self.caches.items() if digest in cache.loaded), Tier.STORE)
        if self._is_fixed and found is not Tier.SLOT:
            raise UnavailableError("This replica's fixed set does not have the adapter. Try again.")
        async with (
            self._disk.hold(digest, size, lambda: self._fetch(content)) as file,
            self._host.hold(digest, size, lambda: engine.prepare(digest, file)) as prepared,
            self._slots.hold(digest, 1, lambda: engine.load(digest, prepared)),
        ):
            yield found

    def tiers(self) -> dict[str, Tier]:
        """The nearest tier of each adapter."""
        return {d: tier for tier, cache in reversed(self.caches.items()) for d in cache.loaded}

    def counters(self) -> dict[str, int]:
        counters = {}
        for tier, cache in self.caches.items():
            counters[f"{tier}_loads"] = cache.num_loads
            counters[f"{tier}_evictions"] = cache.num_evictions
        return counters

    async def _fetch(self, content: Content) -> Path:
        file = self._folder / content.digest / "adapter.safetensors"
        file.parent.mkdir()
        try:
            await self._blobs.fetch(tenant_area(content.tenant), content.digest, file)
        except Exception as error:
            await asyncio.to_thread(shutil.rmtree, file.parent)
            if isinstance(error, CorruptDataError):
                raise CorruptDataError(f"{error} Push the adapter again to restore it.") from None
            raise
        return file

    async def _remove(self, digest: str) -> None:
        await self._host.drop(digest)
        await asyncio.to_thread(shutil.rmtree, self._folder / digest)
