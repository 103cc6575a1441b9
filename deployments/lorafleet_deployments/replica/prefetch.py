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

# Fetches adapters that nobody has asked for yet: the pool's hottest, and those kept warm.


logger = logging.getLogger(__name__)

SHARE = 0.5  # of the caches. More, and guesses would push out what requests are using
SHARING_PERIOD_S = 5
KEPT_FOR_S = 10  # gateways repeat what is kept, so silence means that nothing is
RETRY_S = 30


class Prefetcher:
    def __init__(self, residency: AdapterCache, warm_adapters: WarmAdapters, pool: Pool) -> None:
        self.uses: Counter[Content] = Counter()  # since they were last shared
        self._residency = residency
        self._warm_adapters = warm_adapters
        self._pool = pool
        self._kept: list[Content] = []
        self._was_told = asyncio.Event()
        self._failed: TTLCache[str, bool] = TTLCache(math.inf, ttl=RETRY_S)

    async def fetch_hottest(self, base: str) -> None:
        """As many as there are slots, unless that would hold the start up for long."""
        hottest = [
            content
            for content in await self._warm_adapters.hottest(self._pool.name)
            if content.base == base and not self._pool.capabilities.why_not(content, None)
        ]
        with suppress(TimeoutError):
            async with asyncio.timeout(self._pool.startup_s / 3):
                await self._fetch(self._that_fit(hottest[: self._residency.num_slots]))

    def keep(self, contents: Sequence[Content]) -> None:
        """These replace all that were kept before."""
        self._kept = self._that_fit(contents)
        self._residency.heat.kept = frozenset(content.digest for content in self._kept)
        self._was_told.set()

    async def keep_warm(self) -> None:
        """A kept adapter is the last to be evicted, and if it is, it is fetched again."""
        while True:
            self._was_told.clear()
            await self._fetch(self._kept)
            try:
                async with asyncio.timeout(KEPT_FOR_S):
                    await self._was_told.wait()
            except TimeoutError:
                self.keep([])

    async def keep_sharing_uses(self) -> None:
        while True:
            await asyncio.sleep(SHARING_PERIOD_S)
            await self.share_uses()

    async def share_uses(self) -> None:
        uses, self.uses = self.uses, Counter()
        if uses:
            with suppress(redis.RedisError):  # they are only a hint
                await self._warm_adapters.record_uses(self._pool.name, uses)

    def _that_fit(self, contents: Iterable[Content]) -> list[Content]:
        room, fitting = SHARE * self._pool.capabilities.max_adapter_bytes, []
        for content in contents:
            if content.size_bytes <= room:
                room -= content.size_bytes
                fitting.append(content)
        return fitting

    async def _fetch(self, contents: Iterable[Content]) -> None:
        for content in contents:
            if not self._residency.is_warm(content.digest) and content.digest not in self._failed:
                try:
                    await self._residency.warm(content)
                except Exception as error:
                    self._failed[content.digest] = True
                    logger.warning("Could not warm %s: %s", content.digest, error)


# A replica keeps no adapter that the blob store has deleted.


async def drop_deleted_forever(residency: AdapterCache, blob_leases: BlobLeases) -> None:
    swept_at = None  # a count of deletions, so that a quiet second costs one small read
    while True:
        await asyncio.sleep(PERIOD_S)
        try:
            if (count := await blob_leases.num_collected()) != swept_at:
                deleted = await blob_leases.collected(list(residency.contents.values()))
                if all([await residency.remove(content.digest) for content in deleted]):
                    swept_at = count
        except redis.RedisError:
            pass  # the reporter says so
        except Exception:
            logger.exception("Could not drop deleted adapters, and will try again")
