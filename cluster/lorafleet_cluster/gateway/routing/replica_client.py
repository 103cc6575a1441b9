"""Calls a replica to generate, and notices when it has died or hung."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress

from lorafleet.errors import UnavailableError
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_cluster.ray_compat import PoolHandle
from lorafleet_cluster.scheduling.scheduler import GatewayScheduler
from lorafleet_cluster.scheduling.view import ReplicaView
from lorafleet_deployments.config import Pool
from lorafleet_deployments.protocol import EngineRequest
from lorafleet_deployments.replica.requests import ReplicaOutput
from lorafleet_store.blobs.disk import StorageError
from lorafleet_store.records import Content

logger = logging.getLogger(__name__)

PING_GAP_S = 0.5


class ReplicaError(UnavailableError):
    """A replica failed an answer, and another may do better."""

    def __init__(self, message: str, pool: str) -> None:
        super().__init__(message)
        self.pool = pool


class ReplicaClient:
    def __init__(self, handles: Mapping[str, PoolHandle], gateway: str) -> None:
        self._handles = handles
        self._gateway = gateway
        self._pinging: set[asyncio.Task[None]] = set()

    async def generate(
        self,
        scheduler: GatewayScheduler,
        pool: Pool,
        target: str,
        request: EngineRequest,
        content: Content | None,
    ) -> AsyncGenerator[ReplicaOutput, None]:
        """Yields the replica's outputs, up to one with a finish reason."""
        replies = self._handles[pool.name].generate(request, content, self._gateway, target)
        try:
            with sanitize_errors():
                async with aclosing(replies):
                    while True:
                        if reply := await _next(replies, pool.stall_s):
                            target = reply.replica
                            yield reply
                            if reply.output.finish_reason:
                                return
        except StorageError:
            raise
        except UnavailableError as error:
            logger.warning("The replica %s of %s failed an answer: %s", target, pool.name, error)
            if replica := scheduler.pools[pool.name].replicas.get(target):
                self._suspect(scheduler, pool, replica)
            raise ReplicaError(str(error), pool.name) from error

    def _suspect(self, scheduler: GatewayScheduler, pool: Pool, replica: ReplicaView) -> None:
        """Sends a replica nothing until it answers a ping. Serve takes seconds to see a death."""

        async def until_it_answers() -> None:
            handle = self._handles[pool.name]
            while replica in scheduler.pools[pool.name].replicas.values():
                with suppress(Exception):
                    async with asyncio.timeout(pool.stall_s):
                        if await handle.call("ping", replica.id) == replica.id:
                            scheduler.set_suspect(replica, False)
                            return
                await asyncio.sleep(PING_GAP_S)

        if not replica.is_suspect:
            scheduler.set_suspect(replica, True)
            self._pinging.add(task := asyncio.create_task(until_it_answers()))
            task.add_done_callback(self._pinging.discard)


async def _next(
    replies: AsyncGenerator[ReplicaOutput | None, None], stall_s: float
) -> ReplicaOutput | None:
    try:
        async with asyncio.timeout(stall_s):
            return await anext(replies)
    except TimeoutError:
        raise UnavailableError(f"A replica was silent for {stall_s:g} s. Try again.") from None
    except StopAsyncIteration:
        raise UnavailableError("The replica ended the answer early. Try again.") from None
