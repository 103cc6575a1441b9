"""Runs a push to its end and records how that went, whether or not its caller stays."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

import redis

from lorafleet.errors import LorafleetError
from lorafleet_cluster.gateway.failures import for_the_caller
from lorafleet_store.catalog import Catalog
from lorafleet_store.records import Push, Version

logger = logging.getLogger(__name__)

RUNNING_KEPT_S = 30  # unless renewed, so that "running" does not outlast a gateway's death

Work = Callable[[], Awaitable[Version]]


class PushStates:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._running: set[asyncio.Task[Version]] = set()

    async def run(self, tenant: str, name: str, work: Work, holds: AsyncExitStack) -> Version:
        """`holds` is closed when the work has ended, in any way."""

        async def run() -> Version:
            async with holds:
                return await self._recorded(tenant, name, work)

        task = asyncio.create_task(run())
        self._running.add(task)
        task.add_done_callback(self._forget)
        return await asyncio.shield(task)

    async def note_failure(self, tenant: str, name: str, error: LorafleetError) -> None:
        await self._note_ending(tenant, Push(name=name, state="failed", error=str(error)))

    async def drain(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)

    def _forget(self, task: asyncio.Task[Version]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio logs it, if the caller has left

    async def _recorded(self, tenant: str, name: str, work: Work) -> Version:
        await self._catalog.note_push(tenant, Push(name=name, state="running"), RUNNING_KEPT_S)
        renewing = asyncio.create_task(self._keep_renewing(tenant, name))
        try:
            with for_the_caller():
                version = await work()
        except LorafleetError as error:
            await self.note_failure(tenant, name, error)
            raise
        finally:
            renewing.cancel()
        await self._note_ending(tenant, Push(name=name, state="succeeded", version=version.number))
        return version

    async def _note_ending(self, tenant: str, push: Push) -> None:
        """The outcome stands even if it cannot be noted. Then "running" just lapses."""
        try:
            await self._catalog.note_push(tenant, push)
        except redis.RedisError as error:
            logger.warning("Could not note that a push to %s %s: %s", push.name, push.state, error)

    async def _keep_renewing(self, tenant: str, name: str) -> None:
        while True:
            await asyncio.sleep(RUNNING_KEPT_S / 6)
            with suppress(redis.RedisError):
                await self._catalog.keep_push(tenant, name, RUNNING_KEPT_S)
