"""Background work on the adapter cache: prefetching adapters, and dropping deleted ones."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

import redis
from cachetools import TTLCache

from lorafleet_deployments.config import Pool
from lorafleet_deployments.replica.adapter_cache import AdapterCache
from lorafleet_store.blobs.garbage_collection import PERIOD_S, BlobLeases
from lorafleet_store.fleet.warm_adapters import WarmAdapters
from lorafleet_store.records import Content

logger = logging.getLogger(__name__)

CACHE_FRACTION = 0.5  # for prefetching. More, and guesses would evict what requests are using
USES_PERIOD_S = 5
KEEP_WARM_TTL_S = 10  # gateways repeat what to keep warm, so silence means that nothing is
RETRY_S = 30


class Prefetcher:
    """Warms adapters before they are asked for: the pool's hottest, and those kept warm."""

    def __init__(self, cache: AdapterCache, warm_adapters: WarmAdapters, pool: Pool) -> None:
        self.uses: Counter[Content] = Counter()  # requests since the last `publish_uses`
        self._cache = cache
        self._warm_adapters = warm_adapters
        self._pool = pool
        self._kept: list[Content] = []
        self._kept_was_set = asyncio.Event()
        self._failed: TTLCache[str, bool] = TTLCache(math.inf, ttl=RETRY_S)

    async def prefetch_hottest(self, base: str) -> None:
        """Warm one of the pool's most used adapters for each slot, within a third of a start-up."""
        hottest = [
            content
            for content in await self._warm_adapters.hottest(self._pool.name)
            if content.base == base and not self._pool.capabilities.why_not(content, None)
        ]
        with suppress(TimeoutError):
            async with asyncio.timeout(self._pool.startup_s / 3):
                await self._warm(self._within_budget(hottest[: self._cache.num_slots]))

    def set_kept(self, contents: Sequence[Content]) -> None:
        """Replace the list of adapters to keep warm. They are the last to be evicted."""
        self._kept = self._within_budget(contents)
        self._cache.scores.kept = frozenset(content.digest for content in self._kept)
        self._kept_was_set.set()

    async def keep_warm_forever(self) -> None:
        """Warm the kept adapters whenever their list is set, and so again after an eviction."""
        while True:
            self._kept_was_set.clear()
            await self._warm(self._kept)
            try:
                async with asyncio.timeout(KEEP_WARM_TTL_S):
                    await self._kept_was_set.wait()
            except TimeoutError:
                self.set_kept([])

    async def publish_uses(self) -> None:
        """Add this replica's requests to the pool's counts, which new replicas prefetch by."""
        uses, self.uses = self.uses, Counter()
        if uses:
            with suppress(redis.RedisError):  # they are only a hint
                await self._warm_adapters.record_uses(self._pool.name, uses)

    async def publish_uses_forever(self) -> None:
        while True:
            await asyncio.sleep(USES_PERIOD_S)
            await self.publish_uses()

    def _within_budget(self, contents: Iterable[Content]) -> list[Content]:
        budget, fitting = CACHE_FRACTION * self._pool.capabilities.max_adapter_bytes, []
        for content in contents:
            if content.size_bytes <= budget:
                budget -= content.size_bytes
                fitting.append(content)
        return fitting

    async def _warm(self, contents: Iterable[Content]) -> None:
        for content in contents:
            if not self._cache.is_warm(content.digest) and content.digest not in self._failed:
                try:
                    await self._cache.warm(content)
                except Exception as error:
                    self._failed[content.digest] = True
                    logger.warning("Could not warm %s: %s", content.digest, error)


async def drop_deleted_forever(cache: AdapterCache, blob_leases: BlobLeases) -> None:
    """Evict the adapters that garbage collection has deleted from the blob store."""
    num_handled = None  # a count of deletions, so that a quiet second costs one small read
    while True:
        await asyncio.sleep(PERIOD_S)
        try:
            if (num_collected := await blob_leases.num_collected()) != num_handled:
                deleted = await blob_leases.collected(list(cache.contents.values()))
                if all([await cache.remove(content.digest) for content in deleted]):
                    num_handled = num_collected
        except redis.RedisError:
            pass  # `LeaseReporter` logs an outage
        except Exception:
            logger.exception("Could not drop deleted adapters, and will try again")
