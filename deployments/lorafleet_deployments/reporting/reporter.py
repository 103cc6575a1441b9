"""Keeps a replica's lease up to date."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import redis

from lorafleet_store.placement import Lease, Report

logger = logging.getLogger(__name__)

HEARTBEAT_S = 1.0
GAP_S = 0.05


class Reporter:
    def __init__(self, lease: Lease, describe: Callable[[], Report]) -> None:
        self.changed = asyncio.Event()
        self._lease = lease
        self._describe = describe
        self._writing = asyncio.Lock()

    async def report(self) -> bool:
        """Returns whether Redis took it. If not, gateways soon ask the replica itself."""
        async with self._writing:
            self.changed.clear()
            report = self._describe()
            try:
                await self._lease.renew(report.tiers, report.status)
            except redis.RedisError as error:
                logger.warning("Could not report this replica's adapters: %s", error)
                return False
            return True

    async def withdraw(self) -> None:
        with suppress(redis.RedisError):  # the lease lapses by itself
            await self._lease.give_up()

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self.changed.wait()
            if not await self.report():
                await asyncio.sleep(HEARTBEAT_S)
