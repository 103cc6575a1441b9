"""What a replica reports to gateways and the autoscaler: its adapters and its load."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import redis
from cachetools import TTLCache

from lorafleet_store.fleet.load import LatencyEstimates, ReplicaLimits, ReplicaLoad, RequestProgress
from lorafleet_store.fleet.placement import PlacementLease, ReplicaReport

# How many replicas' worth of work a replica has. Autoscaling adds these up.


@dataclass(frozen=True, slots=True)
class Demand:
    busy: float = 0.0  # replicas' worth of work that is running
    backlog_s: float = 0.0  # how long one replica would take over the work that is waiting

    def __add__(self, other: "Demand") -> "Demand":
        return Demand(self.busy + other.busy, self.backlog_s + other.backlog_s)


def estimate_demand(work: ReplicaLoad, limits: ReplicaLimits, latency: LatencyEstimates) -> Demand:
    """By whichever is scarcest. A replica gets through one full load in about `latency.request_s`."""
    loads = max(
        work.requests / limits.requests,
        work.kv_tokens / limits.kv_tokens,
        len(work.adapters) / limits.slots,
    )
    # The measured prefill pace includes waits behind other prompts, so it would square a backlog.
    prefilling = work.prefill_tokens * latency.prefill_s / latency.request_s
    return Demand(min(max(loads, prefilling), 1), max(loads - 1, 0) * latency.request_s)


# A replica's requests, and those that gateways have queued for its pool.


QUEUE_REPORT_PERIOD_S = 1.0  # how often a gateway tells of its queue
IN_USE_S = 3.0  # longer than the gap between two samples, which a short request can fall into


class LoadTracker:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.by_gateway: dict[str, ReplicaLoad] = {}
        self._queued: TTLCache[str, ReplicaLoad] = TTLCache(
            math.inf, ttl=2.5 * QUEUE_REPORT_PERIOD_S
        )
        self._last_use = -math.inf
        self._on_change = on_change

    @contextmanager
    def counting(self, gateway: str, task: RequestProgress) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with each number of new tokens."""

        def advance(num_tokens: int) -> None:
            if not task.output_tokens:  # later tokens can wait for the next report
                self._on_change()
            work.advance(task, num_tokens)

        work = self.by_gateway.setdefault(gateway, ReplicaLoad())
        work.add(task)
        self._on_change()
        try:
            yield advance
        finally:
            work.remove(task)
            if not work.requests:
                del self.by_gateway[gateway]
            self._last_use = time.monotonic()
            self._on_change()

    def report_queue(self, gateway: str, work: ReplicaLoad) -> None:
        self._queued[gateway] = work

    def demand(self, limits: ReplicaLimits, latency: LatencyEstimates) -> Demand:
        work = ReplicaLoad.total([*self.by_gateway.values(), *self._queued.values()])
        if time.monotonic() - self._last_use < IN_USE_S:
            work.requests = max(work.requests, 1)
        return estimate_demand(work, limits, latency)


# Keeps a replica's lease up to date.


logger = logging.getLogger(__name__)

HEARTBEAT_S = 1.0
GAP_S = 0.05


class LeaseReporter:
    def __init__(self, lease: PlacementLease, describe: Callable[[], ReplicaReport]) -> None:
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
            await self._lease.release()

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self.changed.wait()
            if not await self.report():
                await asyncio.sleep(HEARTBEAT_S)
