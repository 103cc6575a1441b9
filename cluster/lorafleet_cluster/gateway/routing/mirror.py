"""A gateway's copy of the replicas' reports, which keeps Redis off the routing path.

A replica whose reports have stopped coming through Redis is asked for them directly.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping

import redis

from lorafleet_cluster.ray_compat import PoolHandle
from lorafleet_store.database import Database
from lorafleet_store.fleet.placement import ReplicaReport, read_reports

logger = logging.getLogger(__name__)

REFRESH_PERIOD_S = 0.1
POLL_PERIOD_S = 0.5
POLL_TIMEOUT_S = 10


class PlacementMirror:
    def __init__(
        self,
        handles: Mapping[str, PoolHandle],
        database: Database,
        cluster: str,
        on_change: Callable[[Mapping[str, Mapping[str, ReplicaReport]]], None],
    ) -> None:
        """`on_change` gets the reports by pool, and then by replica."""
        self._handles = handles
        self._database = database
        self._cluster = cluster
        self._on_change = on_change
        self._reports: dict[str, ReplicaReport] = {}
        self._read_at: dict[str, float] = {}  # when Redis last gave each one's report
        self._reading = asyncio.Lock()  # so that an older read never overwrites a newer one

    async def refresh(self) -> None:
        async with self._reading:
            running = [each for handle in self._handles.values() for each in handle.replicas()]
            try:
                fresh = await read_reports(self._database, self._cluster, running, self._reports)
                self._reports |= fresh
                self._read_at |= dict.fromkeys(fresh, time.monotonic())
            finally:
                self._publish()

    async def refresh_forever(self) -> None:
        while True:
            try:
                await self.refresh()
            except redis.RedisError as error:
                logger.warning("Asking replicas for their reports, as Redis failed: %s", error)
                await asyncio.sleep(1)
            await asyncio.sleep(REFRESH_PERIOD_S)

    async def poll_replicas_forever(self) -> None:
        """Asks for stale reports directly, each in a task, so a hung replica delays no other."""
        polling: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(POLL_PERIOD_S)
                polling = {replica: task for replica, task in polling.items() if not task.done()}
                for handle in self._handles.values():
                    for replica in handle.replicas():
                        if replica not in polling and self._is_stale(replica):
                            polling[replica] = group.create_task(self._poll(handle, replica))

    async def _poll(self, handle: PoolHandle, replica: str) -> None:
        try:
            async with asyncio.timeout(POLL_TIMEOUT_S):
                report = await handle.call("report", replica)
        except Exception as error:  # Serve replaces a replica that has died or hung
            logger.debug("The replica %s gave no report: %r", replica, error)
            return
        if isinstance(report, ReplicaReport) and self._is_stale(replica):
            self._reports[replica] = report
            self._publish()

    def _is_stale(self, replica: str) -> bool:
        return time.monotonic() - self._read_at.get(replica, -math.inf) > POLL_PERIOD_S

    def _publish(self) -> None:
        """Passes on the last report of each replica that Serve says is running."""
        by_pool = {
            pool: {each: self._reports[each] for each in handle.replicas() if each in self._reports}
            for pool, handle in self._handles.items()
        }
        self._reports = {each: pool[each] for pool in by_pool.values() for each in pool}
        self._read_at = {each: at for each, at in self._read_at.items() if each in self._reports}
        self._on_change(by_pool)
