"""A simulated fleet of gateways, pools and clients, and the results of a run."""

import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.bench.metrics import percentile
from lorafleet_cluster.scheduling.autoscaler import Autoscaler
from lorafleet_cluster.scheduling.view import PoolView, ReplicaView, ScheduledRequest
from lorafleet_cluster.simulator.clock import Clock
from lorafleet_cluster.simulator.hardware import HardwareModel
from lorafleet_cluster.simulator.replica import SimulatedReplica, SimulationContext
from lorafleet_cluster.simulator.routers import OURS, RoutingPolicy, SimulatedGateway
from lorafleet_cluster.simulator.workload import SimulatedRequest, WorkloadRequest
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.replica.allocator import DEFAULT_SHARE
from lorafleet_deployments.replica.reporting import Demand, estimate_demand
from lorafleet_store.fleet.load import LatencyEstimates, ReplicaLimits, ReplicaLoad, RequestProgress
from lorafleet_store.fleet.placement import ReplicaReport, Tier

# What a run measured.


@dataclass(frozen=True)
class LatencyTarget:
    """It is met if `share` of the requests are within both times."""

    first_token_s: float = 1.0
    per_token_s: float = 0.05
    share: float = 0.95


@dataclass
class SimulationResults:
    target: LatencyTarget
    num_requests: int  # that were to be measured
    calls: list[SimulatedRequest] = field(default_factory=list)  # those that ended, in that order
    num_late: int = 0
    loads: Counter[Tier] = field(default_factory=Counter)  # by the tier that was loaded into

    def add(self, call: SimulatedRequest) -> None:
        self.calls.append(call)
        self.num_late += (
            call.first_token_s > self.target.first_token_s
            or call.per_token_s > self.target.per_token_s
        )

    @property
    def on_time(self) -> float:
        """The share of those that ended."""
        return 1 - self.num_late / len(self.calls)

    @property
    def is_complete(self) -> bool:
        return len(self.calls) == self.num_requests

    @property
    def meets_target(self) -> bool:
        return self.is_complete and self.on_time >= self.target.share

    @property
    def seconds(self) -> float:
        return self.calls[-1].ended - min(call.arrived for call in self.calls)

    @property
    def output_tokens_per_s(self) -> float:
        return sum(call.output_tokens for call in self.calls) / self.seconds

    def first_token_s(self, percent: float) -> float:
        return percentile((call.first_token_s for call in self.calls), percent)

    def per_token_s(self, percent: float) -> float:
        return percentile((call.per_token_s for call in self.calls), percent)


# A pool of modelled replicas, and what the product's scaler does to its size.


@dataclass(frozen=True)
class PoolSpec:
    replicas: int  # at the start
    slots: int
    max_rank: int = 64
    bounds: tuple[int, int] | None = None  # the fewest and most replicas, if it scales
    scale_down_after_s: float | None = None  # None: five start-ups, as in a real fleet


@dataclass(frozen=True)
class PoolSize:
    """A pool's size, from this time on."""

    time_s: float
    running: int
    starting: int


class SimulatedPool:
    def __init__(self, name: str, pool: PoolSpec, surroundings: SimulationContext) -> None:
        hardware = surroundings.hardware
        kv_tokens = hardware.kv_tokens - pool.slots * pool.max_rank * hardware.rank_kv_tokens
        if kv_tokens <= 0:
            raise ConfigurationError(
                f"{pool.slots} slots of rank {pool.max_rank} leave no memory for the KV cache. "
                "Use fewer slots, or raise the hardware's kv_tokens."
            )
        self.name, self.pool = name, pool
        self.limits = ReplicaLimits(pool.slots, hardware.requests, kv_tokens)
        self.replicas: dict[str, SimulatedReplica] = {}
        self.sizes = [PoolSize(0, pool.replicas, 0)]
        self._around = surroundings
        self._numbers = itertools.count()
        self._serving: list[str] = []
        self._ready_at: deque[float] = deque()  # of those that are starting
        self._draining: dict[str, float] = {}  # and when every gateway will have heard so
        self._scaler = Autoscaler(
            hardware.startup_s, pool.scale_down_after_s or 5 * hardware.startup_s
        )
        for _ in range(pool.replicas):
            self._add()

    def scale(self, queued: Iterable[ReplicaLoad], latency: LatencyEstimates) -> None:
        """`queued` is what waits for this pool in each gateway."""
        assert self.pool.bounds
        now, hardware = self._around.clock.now, self._around.hardware
        while self._ready_at and self._ready_at[0] <= now:
            self._ready_at.popleft()
            self._add()
        work = {name: ReplicaLoad.total(each.work.values()) for name, each in self.replicas.items()}
        for name, heard_at in list(self._draining.items()):
            if now > heard_at and not work[name].requests:
                del self._draining[name], self.replicas[name]

        first, *others = list(work.values()) or [ReplicaLoad()]
        first = ReplicaLoad.total([first, *queued])  # gateways tell one replica of their queues
        parts = (estimate_demand(each, self.limits, latency) for each in (first, *others))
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

        size, last = PoolSize(now, len(self._serving), len(self._ready_at)), self.sizes[-1]
        if (size.running, size.starting) != (last.running, last.starting):
            self.sizes.append(size)

    def _add(self) -> None:
        name = f"{self.name}/{next(self._numbers)}"
        self.replicas[name] = SimulatedReplica(self._around, self.limits)
        self._serving.append(name)


# Gateways, pools and clients, put together.


class SimulatedFleet:
    """It starts cold. Each run finds it as the last one left it, so a first run can warm it."""

    def __init__(
        self,
        hardware: HardwareModel,
        pools: Sequence[PoolSpec],
        policy: RoutingPolicy = OURS,
        gateways: int = 2,
        target: LatencyTarget | None = None,
    ) -> None:
        self.clock = Clock()
        self._hardware, self._target = hardware, target or LatencyTarget()
        self._around = SimulationContext(
            self.clock, hardware, self._emit, Counter(), policy.has_plain_replicas
        )
        self.pools = {f"p{n}": SimulatedPool(f"p{n}", p, self._around) for n, p in enumerate(pools)}
        self._routers = {}
        for name in (f"g{number}" for number in range(gateways)):
            views = [
                PoolView(p.name, p.pool.max_rank, bool(p.pool.bounds)) for p in self.pools.values()
            ]
            self._routers[name] = policy.router(
                SimulatedGateway(name, views, self._send, self.clock)
            )
        self._views = views  # any one gateway's, for the pace that it has learnt
        self._rng = random.Random(0)
        self._unsent: Iterator[tuple[WorkloadRequest, bool]] = iter(())
        self._num_unfinished = 0
        self._mirrored: dict[str, dict[str, ReplicaReport]] = {}
        self._reports = self._collect()
        self._mirror()
        self.clock.every(hardware.report_s, self._mirror)
        if any(pool.bounds for pool in pools):
            self.clock.every(1, self._scale)

    def run(
        self,
        requests: Sequence[WorkloadRequest],
        *,
        clients: int | None = None,
        unmeasured: int = 0,
        give_up_at: float = math.inf,
    ) -> SimulationResults:
        """Requests come at their times or, with `clients`, in order and that many at once.

        The first `unmeasured` do not count. The run stops when the share `give_up_at` of the
        others have ended late, and the fleet is then of no further use.
        """
        if self._num_unfinished:
            raise RuntimeError("This fleet's last run was given up.")
        if len(requests) <= unmeasured:
            raise ValueError("There are no requests to measure.")
        self._results = results = SimulationResults(self._target, len(requests) - unmeasured)
        self._start, self._is_closed_loop = self.clock.now, clients is not None
        self._unsent = iter([(each, n >= unmeasured) for n, each in enumerate(requests)])
        self._num_unfinished, self._is_measuring = len(requests), False
        for _ in range(clients or 1):
            self._call_next()
        most_late = give_up_at * results.num_requests
        while self._num_unfinished and results.num_late <= most_late:
            self.clock.tick()
        results.loads = self._around.loads.copy()
        return results

    def _call_next(self) -> None:
        if following := next(self._unsent, None):
            delay = 0 if self._is_closed_loop else following[0].arrival_s
            self.clock.at(self._start + delay, partial(self._arrive, *following))

    def _arrive(self, request: WorkloadRequest, is_measured: bool) -> None:
        if is_measured and not self._is_measuring:
            self._is_measuring = True
            self._around.loads.clear()
        size_bytes = int(request.rank * self._hardware.rank_bytes) if request.adapter else 0
        call = SimulatedRequest(
            request.adapter,
            request.prompt_tokens,
            tenant=request.tenant,
            weight=request.weight,
            pools=self._pools_for(request, size_bytes),
            size_bytes=size_bytes,
            request=request,
            gateway=self._rng.choice(list(self._routers)),
            task=RequestProgress(request.adapter, request.prompt_tokens),
            share=DEFAULT_SHARE if self._around.is_plain else Share(request.tenant, request.weight),
            is_measured=is_measured,
            arrived=self.clock.now,
        )
        self._routers[call.gateway].submit(call)
        if not self._is_closed_loop:
            self._call_next()

    def _pools_for(self, request: WorkloadRequest, size_bytes: int) -> tuple[str, ...]:
        if min(request.prompt_tokens, request.output_tokens) < 1:
            raise ValueError(f"{request} needs at least one token in and one out.")
        if size_bytes > min(self._hardware.host_bytes, self._hardware.disk_bytes):
            raise ConfigurationError(
                f"An adapter of rank {request.rank} takes {size_bytes:,} bytes, which no replica "
                "can hold. Raise the hardware's host_bytes and disk_bytes."
            )
        tokens, rank = request.prompt_tokens + request.output_tokens, request.rank
        if pools := tuple(
            name
            for name, each in self.pools.items()
            if (rank <= each.pool.max_rank or not request.adapter)
            and tokens <= each.limits.kv_tokens
            and (each.pool.bounds[1] if each.pool.bounds else each.pool.replicas)
        ):
            return pools
        raise ConfigurationError(
            f"No replica can serve a request of {tokens:,} tokens and rank {rank}. "
            "Use fewer slots or shorter requests, or raise the hardware's kv_tokens."
        )

    def _send(self, job: ScheduledRequest, view: ReplicaView) -> None:
        assert isinstance(job, SimulatedRequest)
        replica = self.pools[view.pool].replicas[view.id]
        self.clock.after(self._hardware.delay_s, partial(replica.receive, job))

    def _emit(self, call: SimulatedRequest, num_tokens: int) -> None:
        router = self._routers[call.gateway]
        if not call.output_tokens:
            call.first_token = self.clock.now
        router.advance(call, num_tokens)
        if call.output_tokens == call.request.output_tokens:
            call.ended = self.clock.now
            router.finish(call)
            self._num_unfinished -= 1
            if call.is_measured:
                self._results.add(call)
            if self._is_closed_loop:
                self._call_next()

    def _collect(self) -> dict[str, dict[str, ReplicaReport]]:
        return {
            pool.name: {name: replica.report() for name, replica in pool.replicas.items()}
            for pool in self.pools.values()
        }

    def _mirror(self) -> None:
        """Gateways get the last period's reports, so their picture is one to two periods old."""
        if self._reports != self._mirrored:
            for router in self._routers.values():
                router.observe(self._reports)
        self._mirrored, self._reports = self._reports, self._collect()

    def _scale(self) -> None:
        queues = [router.queued() for router in self._routers.values()]
        for view in self._views:
            if view.can_grow:
                queued = [queue.get(view.name, ReplicaLoad()) for queue in queues]
                self.pools[view.name].scale(queued, view.latency)
