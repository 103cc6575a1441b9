"""Usage metering: adds up this gateway's billed requests and tokens, and records them.

It also caps the rows that a tenant's mixes take in the usage report.
"""

import asyncio
import logging
import uuid
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

import redis
from cachetools import TTLCache

from lorafleet.errors import LorafleetError
from lorafleet_store.tenants.usage import UsageCounts, UsageKey, UsageLedger, UsageSpool

logger = logging.getLogger(__name__)

FLUSH_PERIOD_S = 1
REDIS_TIMEOUT_S = 0.5  # then a batch is spooled, which does no harm if Redis has it too
SPOOL_PERIOD_S = 5
CLOSE_TIMEOUT_S = 10
# Scales can make endless mixes, so each gateway gives only this many of a tenant's their own rows.
MAX_MIXES_PER_HOUR = 100
OTHER_MIXES = "(other mixes)"


class Meter(Protocol):
    """Takes the usage that requests are billed."""

    def add(self, key: UsageKey, counts: Mapping[str, int]) -> None: ...


class UsageMeter:
    """Sends usage to the ledger in Redis, in numbered batches so that a retry counts once.

    A batch that Redis does not take is spooled to the blob store, for any gateway to deliver.
    """

    def __init__(self, ledger: UsageLedger, spool: UsageSpool) -> None:
        self._ledger = ledger
        self._spool = spool
        self._sender, self._number = uuid.uuid4().hex, 1
        self._batch: Mapping[UsageKey, UsageCounts] = {}  # sent perhaps, but not known to be stored
        self._unsent: defaultdict[UsageKey, UsageCounts] = defaultdict(Counter)
        self._mixes: TTLCache[tuple[str, str], set[UsageKey]] = TTLCache(100_000, ttl=3600)
        self._sending = asyncio.Lock()
        self._num_spooled = self._num_delivered = 0

    def add(self, key: UsageKey, counts: Mapping[str, int]) -> None:
        """Add usage to the next batch."""
        self._unsent[self.capped(key)].update(counts)

    def capped(self, key: UsageKey) -> UsageKey:
        """Return the row that usage goes in: its own, unless it is of one mix too many."""
        if key.adapter and not key.version:  # a mix
            mixes = self._mixes.setdefault((key.hour, key.tenant), set())
            if len(mixes) < MAX_MIXES_PER_HOUR:
                mixes.add(key)
            elif key not in mixes:
                return key._replace(adapter=OTHER_MIXES)
        return key

    async def flush(self) -> None:
        """Record all usage so far in the ledger, if Redis takes it."""
        await self._store()
        if self._num_delivered < self._num_spooled:
            await self._deliver_spooled()

    async def close(self) -> None:
        """Store the last usage, retrying for a while.

        What neither Redis nor the blob store takes in time is logged, to be billed by hand.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT_S):
                await self._store()
                while self._batch:
                    await asyncio.sleep(CLOSE_TIMEOUT_S / 20)
                    await self._store()
        for key, counts in self._batch.items():
            logger.error("Usage that may not be recorded: %s %s", key, dict(counts))
        for key, counts in self._unsent.items():
            logger.error("Usage that is not recorded: %s %s", key, dict(counts))

    async def flush_forever(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_PERIOD_S)
            await self._store()

    async def deliver_forever(self) -> None:
        """Record in the ledger what this gateway, or any other, has spooled."""
        while True:
            await self._deliver_spooled()
            await asyncio.sleep(SPOOL_PERIOD_S)

    async def _store(self) -> None:
        """Put all usage so far in Redis or the spool, or else keep it for the next try."""
        try:
            async with self._sending:
                # A batch that failed goes again as it was, under its old number.
                await self._send_batch()
                self._batch, self._unsent = self._unsent, defaultdict(Counter)
                await self._send_batch()
        except LorafleetError as error:
            logger.warning("Holding usage, as Redis and the blob store both failed: %s", error)

    async def _send_batch(self) -> None:
        if not self._batch:
            return
        if await self._try_redis():
            self._number += 1
        else:
            await self._spool.put(self._sender, self._number, self._batch)
            self._sender, self._number = uuid.uuid4().hex, 1
            self._num_spooled += 1
        self._batch = {}

    async def _try_redis(self) -> bool:
        """Send the batch to Redis, and return whether it answered in time."""
        # In a task, because redis-py can swallow a timeout's cancellation.
        sending = asyncio.create_task(self._ledger.record(self._sender, self._number, self._batch))
        try:
            await asyncio.wait([sending], timeout=REDIS_TIMEOUT_S)
        finally:
            is_unanswered = sending.cancel()
        if is_unanswered or isinstance(sending.exception(), redis.RedisError):
            return False
        sending.result()
        return True

    async def _deliver_spooled(self) -> None:
        num_spooled = self._num_spooled
        try:
            await self._spool.deliver()
            self._num_delivered = num_spooled
        except (redis.RedisError, LorafleetError) as error:
            logger.warning("Usage that is in the blob store could not be recorded yet: %s", error)
