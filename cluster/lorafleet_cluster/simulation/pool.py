"""A pool of modelled replicas, and what the product's scaler does to its size."""

import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.scheduling.scaling import Scaler
from lorafleet_cluster.simulation.replica import Replica, Surroundings
from lorafleet_deployments.reporting.demand import Demand, demand
from lorafleet_store.pace import Pace
from lorafleet_store.work import Limits, Work


@dataclass(frozen=True)
class Pool:
    replicas: int  # at the start
    slots: int
    max_rank: int = 64
    bounds: tuple[int, int] | None = None  # the fewest and most replicas, if it scales
    scale_down_after_s: float | None = None  # None: five start-ups, as in a real fleet


@dataclass(frozen=True)
class Size:
    """A pool's size, from this time on."""

    time_s: float
    running: int
    starting: int


class RunningPool:
    def __init__(self, name: str, pool: Pool, surroundings: Surroundings) -> None:
        hardware = surroundings.hardware
        kv_tokens = hardware.kv_tokens - pool.slots * pool.max_rank * hardware.rank_kv_tokens
        if kv_tokens <= 0:
            raise ConfigurationError(
                f"{pool.slots} slots of rank {pool.max_rank} leave no memory for the KV cache. "
                "Use fewer slots, or raise the hardware's kv_tokens."
            )
        self.name, self.pool = name, pool
        self.limits = Limits(pool.slots, hardware.requests, kv_tokens)
        self.replicas: dict[str, Replica] = {}
        self.sizes = [Size(0, pool.replicas, 0)]
        self._around = surroundings
        self._numbers = itertools.count()
        self._serving: list[str] = []
        self._ready_at: deque[float] = deque()  # of those that are starting
        self._draining: dict[str, float] = {}  # and when every gateway will have heard so
        self._scaler = Scaler(hardware.startup_s, pool.scale_down_after_s or 5 * hardware.startup_s)
        for _ in range(pool.replicas):
            self._add()

    def scale(self, queued: Iterable[Work], pace: Pace) -> None:
        """`queued` is what waits for this pool in each gateway."""
        assert self.pool.bounds
        now, hardware = self._around.clock.now, self._around.hardware
        while self._ready_at and self._ready_at[0] <= now:
            self._ready_at.popleft()
            self._add()
        work = {name: Work.total(each.work.values()) for name, each in self.replicas.items()}
        for name, heard_at in list(self._draining.items()):
            if now > heard_at and not work[name].requests:
                del self._draining[name], self.replicas[name]

        first, *others = list(work.values()) or [Work()]
        first = Work.total([first, *queued])  # gateways tell one replica of their queues
        parts = (demand(each, self.limits, pace) for each in (first, *others))
        running, starting = len(self._serving), len(self._ready_at)
        wanted = self._scaler.decide(now, sum(parts, Demand()), running, running + starting)
        change = min(max(wanted, self.pool.bounds[0]), self.pool.bounds[1]) - running - starting
        self._ready_at.extend([now + hardware.startup_s] * change)
        for _ in range(-change):
            if self._ready_at:
                self._ready_at.pop()
            else:
                name = self._serving.pop()
                self.replicas[name].cordon()
                self._draining[name] = now + 2 * hardware.report_s + hardware.delay_s

        size, last = Size(now, len(self._serving), len(self._ready_at)), self.sizes[-1]
        if (size.running, size.starting) != (last.running, last.starting):
            self.sizes.append(size)

    def _add(self) -> None:
        name = f"{self.name}/{next(self._numbers)}"
        self.replicas[name] = Replica(self._around, self.limits)
        self._serving.append(name)
