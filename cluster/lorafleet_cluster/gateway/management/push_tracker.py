"""Runs a push to its end, whether or not its caller stays, and records how it went."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

import redis

from lorafleet.errors import (
    LorafleetError,
)
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.records import (
    Push,
    Version,
)

logger = logging.getLogger(__name__)

RUNNING_TTL_S = 30  # unless renewed, so that the state "running" does not outlast a dead gateway

PushWork = Callable[[], Awaitable[Version]]


class PushTracker:
    """Runs each push to its end and records its state, whether or not its caller stays."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._running: set[asyncio.Task[Version]] = set()

    async def run(
        self, tenant: str, name: str, work: PushWork, resources: AsyncExitStack
    ) -> Version:
        """Runs the work in a task of its own, and closes `resources` when that ends in any way."""

        async def run() -> Version:
            async with resources:
                return await self._run_and_record(tenant, name, work)

        task = asyncio.create_task(run())
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return await asyncio.shield(task)

    async def record_failure(self, tenant: str, name: str, error: LorafleetError) -> None:
        await self._record_outcome(tenant, Push(name=name, state="failed", error=str(error)))

    async def drain(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)

    def _on_done(self, task: asyncio.Task[Version]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio logs it, if the caller has left

    async def _run_and_record(self, tenant: str, name: str, work: PushWork) -> Version:
        await self._catalog.pushes.record(tenant, Push(name=name, state="running"), RUNNING_TTL_S)
        renewing = asyncio.create_task(self._renew_forever(tenant, name))
        try:
            with sanitize_errors():
                version = await work()
        except LorafleetError as error:
            await self.record_failure(tenant, name, error)
            raise
        finally:
            renewing.cancel()
        succeeded = Push(name=name, state="succeeded", version=version.number)
        await self._record_outcome(tenant, succeeded)
        return version

    async def _record_outcome(self, tenant: str, push: Push) -> None:
        """Records how a push ended. If Redis fails, the outcome stands and "running" expires."""
        try:
            await self._catalog.pushes.record(tenant, push)
        except redis.RedisError as error:
            logger.warning("Could not note that a push to %s %s: %s", push.name, push.state, error)

    async def _renew_forever(self, tenant: str, name: str) -> None:
        while True:
            await asyncio.sleep(RUNNING_TTL_S / 6)
            with suppress(redis.RedisError):
                await self._catalog.pushes.extend(tenant, name, RUNNING_TTL_S)
