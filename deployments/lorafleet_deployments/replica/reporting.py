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

logger = logging.getLogger(__name__)

HEARTBEAT_S = 1.0  # the lease is renewed at least this often
MIN_REPORT_GAP_S = 0.05  # and at most this often
QUEUE_REPORT_PERIOD_S = 1.0  # how often a gateway reports its queue
QUEUE_REPORT_TTL_S = 2.5 * QUEUE_REPORT_PERIOD_S
# A replica counts as in use for this long after a request. That is longer than the gap between the
# autoscaler's samples, which a short request could fall into.
IN_USE_S = 3.0
# Any amount of background work is this much of a replica: it keeps one, and never adds another.
BACKGROUND_DEMAND = 1e-6


@dataclass(frozen=True, slots=True)
class Demand:
    """Load in units of whole replicas. The autoscaler adds up each replica's."""

    busy: float = 0.0  # replicas' worth of work that is running
    backlog_s: float = 0.0  # how long one replica would take over the work that is waiting

    def __add__(self, other: "Demand") -> "Demand":
        return Demand(self.busy + other.busy, self.backlog_s + other.backlog_s)


def estimate_demand(load: ReplicaLoad, limits: ReplicaLimits, latency: LatencyEstimates) -> Demand:
    """Measure a load against the scarcest of a replica's resources.

    A replica gets through one full batch in about `latency.request_s`.
    """
    batches = max(
        load.requests / limits.requests,
        load.kv_tokens / limits.kv_tokens,
        len(load.adapters) / limits.slots,
    )
    # Prefill counts towards `busy` alone. Its measured latency includes waits behind other prompts,
    # so it would square a backlog.
    prefilling = load.prefill_tokens * latency.prefill_s / latency.request_s
    return Demand(min(max(batches, prefilling), 1), max(batches - 1, 0) * latency.request_s)


class LoadTracker:
    """Counts a replica's requests, and those that gateways have queued for its pool."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.by_gateway: dict[str, ReplicaLoad] = {}
        self.background: dict[str, ReplicaLoad] = {}  # by gateway too, and not in `by_gateway`
        self._queued: TTLCache[str, ReplicaLoad] = TTLCache(math.inf, ttl=QUEUE_REPORT_TTL_S)
        self._last_use = {False: -math.inf, True: -math.inf}  # by `is_background`
        self._on_change = on_change

    @contextmanager
    def track(self, gateway: str, progress: RequestProgress) -> Iterator[Callable[[int], None]]:
        """Count a request during the block. Yield the function that adds its new tokens."""

        def add_tokens(num_tokens: int) -> None:
            if not progress.output_tokens:  # later tokens can wait for the next report
                self._on_change()
            load.advance(progress, num_tokens)

        loads = self.background if progress.is_background else self.by_gateway
        load = loads.setdefault(gateway, ReplicaLoad())
        load.add(progress)
        self._on_change()
        try:
            yield add_tokens
        finally:
            load.remove(progress)
            if not load.requests:
                del loads[gateway]
            self._last_use[progress.is_background] = time.monotonic()
            self._on_change()

    def report_queue(self, gateway: str, load: ReplicaLoad) -> None:
        """Record a gateway's queue, which is forgotten unless it is reported again."""
        self._queued[gateway] = load

    def demand(self, limits: ReplicaLimits, latency: LatencyEstimates) -> Demand:
        load = ReplicaLoad.total([*self.by_gateway.values(), *self._queued.values()])
        if self._was_just_used(is_background=False):
            load.requests = max(load.requests, 1)
        if not load.requests and (self.background or self._was_just_used(is_background=True)):
            return Demand(BACKGROUND_DEMAND)
        return estimate_demand(load, limits, latency)

    def _was_just_used(self, is_background: bool) -> bool:
        return time.monotonic() - self._last_use[is_background] < IN_USE_S


class LeaseReporter:
    """Publishes a replica's report to Redis under its lease. Set `changed` to publish it soon."""

    def __init__(self, lease: PlacementLease, describe: Callable[[], ReplicaReport]) -> None:
        self.changed = asyncio.Event()
        self._lease = lease
        self._describe = describe
        self._lock = asyncio.Lock()

    async def report(self) -> bool:
        """Publish now, and return whether Redis took it. If not, gateways soon ask the replica."""
        async with self._lock:
            self.changed.clear()
            report = self._describe()
            try:
                await self._lease.renew(report.tiers, report.status)
            except redis.RedisError as error:
                logger.warning("Could not report this replica's adapters: %s", error)
                return False
            return True

    async def report_forever(self) -> None:
        while True:
            await asyncio.sleep(MIN_REPORT_GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self.changed.wait()
            if not await self.report():
                await asyncio.sleep(HEARTBEAT_S)

    async def release(self) -> None:
        with suppress(redis.RedisError):  # the lease lapses by itself
            await self._lease.release()
