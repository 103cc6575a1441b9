"""Adds up what this gateway emits, and sends it to the ledger in numbered batches."""

import asyncio
import logging
import uuid
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress

import redis
from cachetools import TTLCache

from lorafleet.errors import LorafleetError
from lorafleet_store.tenants.usage import UsageCounts, UsageKey, UsageLedger, UsageSpool

logger = logging.getLogger(__name__)

PERIOD_S = 1
REDIS_PATIENCE_S = 0.5  # then a batch is spooled, which does no harm if Redis has it too
SPOOL_PERIOD_S = 5
LAST_FLUSH_S = 10
MIXES_AN_HOUR = 100  # of one tenant that get rows of their own, since scales are without number
OTHER_MIXES = "(other mixes)"


class UsageMeter:
    def __init__(self, ledger: UsageLedger, spool: UsageSpool) -> None:
        self._ledger = ledger
        self._spool = spool
        self._sender, self._number = uuid.uuid4().hex, 1
        self._batch: Mapping[UsageKey, UsageCounts] = {}  # sent perhaps, but not known to be stored
        self._unsent: defaultdict[UsageKey, UsageCounts] = defaultdict(Counter)
        self._mixes: TTLCache[tuple[str, str], set[UsageKey]] = TTLCache(100_000, ttl=3600)
        self._sending = asyncio.Lock()
        self._num_spooled = self._num_delivered = 0

    def add(self, account: UsageKey, counts: Mapping[str, int]) -> None:
        if account.adapter and not account.version:
            mixes = self._mixes.setdefault((account.hour, account.tenant), set())
            if len(mixes) < MIXES_AN_HOUR:
                mixes.add(account)
            elif account not in mixes:
                account = account._replace(adapter=OTHER_MIXES)
        self._unsent[account].update(counts)

    async def flush(self) -> None:
        """Brings all that has been added into the ledger, if Redis takes it."""
        await self._store()
        if self._num_delivered < self._num_spooled:
            await self._deliver()

    async def close(self) -> None:
        """What neither Redis nor the blob store takes in time is logged, to be billed by hand."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_FLUSH_S):
                await self._store()
                while self._batch:
                    await asyncio.sleep(LAST_FLUSH_S / 20)
                    await self._store()
        for account, counts in self._batch.items():
            logger.error("Usage that may not be recorded: %s %s", account, dict(counts))
        for account, counts in self._unsent.items():
            logger.error("Usage that is not recorded: %s %s", account, dict(counts))

    async def flush_forever(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            await self._store()

    async def deliver_forever(self) -> None:
        """Records what this gateway or any other has spooled."""
        while True:
            await self._deliver()
            await asyncio.sleep(SPOOL_PERIOD_S)

    async def _store(self) -> None:
        try:
            async with self._sending:
                await self._send()  # one that failed goes again as it was, under its old number
                self._batch, self._unsent = self._unsent, defaultdict(Counter)
                await self._send()
        except LorafleetError as error:
            logger.warning("Holding usage, as Redis and the blob store both failed: %s", error)

    async def _send(self) -> None:
        if not self._batch:
            return
        if await self._is_recorded():
            self._number += 1
        else:
            await self._spool.put(self._sender, self._number, self._batch)
            self._sender, self._number = uuid.uuid4().hex, 1
            self._num_spooled += 1
        self._batch = {}

    async def _is_recorded(self) -> bool:
        # In a task, because redis-py can swallow a timeout's cancellation.
        sending = asyncio.create_task(self._ledger.record(self._sender, self._number, self._batch))
        try:
            await asyncio.wait([sending], timeout=REDIS_PATIENCE_S)
        finally:
            is_unanswered = sending.cancel()
        if is_unanswered or isinstance(sending.exception(), redis.RedisError):
            return False
        sending.result()
        return True

    async def _deliver(self) -> None:
        num_spooled = self._num_spooled
        try:
            await self._spool.deliver()
            self._num_delivered = num_spooled
        except (redis.RedisError, LorafleetError) as error:
            logger.warning("Usage that is in the blob store could not be recorded yet: %s", error)
