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


@dataclass(frozen=True)
class LatencyTarget:
    """A service-level objective. It is met if `share` of the requests are within both times."""

    first_token_s: float = 1.0
    per_token_s: float = 0.05
    share: float = 0.95


@dataclass
class SimulationResults:
    """What one run measured."""

    target: LatencyTarget
    num_requests: int  # that were to be measured
    finished: list[SimulatedRequest] = field(default_factory=list)  # in the order that they ended
    num_late: int = 0
    loads: Counter[Tier] = field(default_factory=Counter)  # by the tier that was loaded into

    def add(self, request: SimulatedRequest) -> None:
        self.finished.append(request)
        self.num_late += (
            request.first_token_s > self.target.first_token_s
            or request.per_token_s > self.target.per_token_s
        )

    @property
    def on_time(self) -> float:
        """The share of the finished requests that met the target."""
        return 1 - self.num_late / len(self.finished)

    @property
    def is_complete(self) -> bool:
        return len(self.finished) == self.num_requests

    @property
    def meets_target(self) -> bool:
        return self.is_complete and self.on_time >= self.target.share

    @property
    def seconds(self) -> float:
        return self.finished[-1].ended - min(request.arrived for request in self.finished)

    @property
    def output_tokens_per_s(self) -> float:
        return sum(request.output_tokens for request in self.finished) / self.seconds

    def first_token_s(self, percent: float) -> float:
        return percentile((request.first_token_s for request in self.finished), percent)

    def per_token_s(self, percent: float) -> float:
        return percentile((request.per_token_s for request in self.finished), percent)


@dataclass(frozen=True)
class PoolSpec:
    """The settings of a simulated pool."""

    replicas: int  # at the start
    slots: int
    max_rank: int = 64
    bounds: tuple[int, int] | None = None  # the fewest and most replicas, if it scales
    scale_down_after_s: float | None = None  # None: five start-ups, as in a real fleet


@dataclass(frozen=True)
class PoolSize:
    """A pool's size from `time_s` on."""

    time_s: float
    running: int
    starting: int


class SimulatedPool:
    """A pool of modelled replicas, which the product's autoscaler resizes."""

    def __init__(self, name: str, pool: PoolSpec, context: SimulationContext) -> None:
        hardware = context.hardware
        kv_tokens = hardware.kv_tokens - pool.slots * pool.max_rank * hardware.rank_kv_tokens
        if kv_tokens <= 0:
            raise ConfigurationError(
                f"{pool.slots} slots of rank {pool.max_rank} leave no memory for the KV cache. "
                "Use fewer slots, or raise the hardware's kv_tokens."
            )
        self.name, self.spec = name, pool
        self.limits = ReplicaLimits(pool.slots, hardware.requests, kv_tokens)
        self.replicas: dict[str, SimulatedReplica] = {}
        self.sizes = [PoolSize(0, pool.replicas, 0)]
        self._context = context
        self._numbers = itertools.count()
        self._serving: list[str] = []
        self._ready_at: deque[float] = deque()  # of those that are starting
        self._draining: dict[str, float] = {}  # when every gateway will have seen each cordon
        self._autoscaler = Autoscaler(
            hardware.startup_s, pool.scale_down_after_s or 5 * hardware.startup_s
        )
        for _ in range(pool.replicas):
            self._add()

    def scale(self, queued: Iterable[ReplicaLoad], latency: LatencyEstimates) -> None:
        """Run one autoscaling step. `queued` is what waits for this pool in each gateway."""
        assert self.spec.bounds
        now, hardware = self._context.clock.now, self._context.hardware
        while self._ready_at and self._ready_at[0] <= now:
            self._ready_at.popleft()
            self._add()
        loads = {
            name: ReplicaLoad.total(each.work.values()) for name, each in self.replicas.items()
        }
        for name, heard_at in list(self._draining.items()):
            if now > heard_at and not loads[name].requests:
                del self._draining[name], self.replicas[name]

        first, *others = list(loads.values()) or [ReplicaLoad()]
        first = ReplicaLoad.total([first, *queued])  # gateways tell one replica of their queues
        parts = (estimate_demand(each, self.limits, latency) for each in (first, *others))
        running, starting = len(self._serving), len(self._ready_at)
        wanted = self._autoscaler.decide(now, sum(parts, Demand()), running, running + starting)
        change = min(max(wanted, self.spec.bounds[0]), self.spec.bounds[1]) - running - starting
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
        self.replicas[name] = SimulatedReplica(self._context, self.limits)
        self._serving.append(name)


class SimulatedFleet:
    """Gateways, pools and clients on one clock.

    It starts cold. Each run finds it as the last one left it, so a first run can warm it.
    """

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
        self._context = SimulationContext(
            self.clock, hardware, self._emit, Counter(), policy.has_plain_replicas
        )
        self.pools = {
            f"p{n}": SimulatedPool(f"p{n}", p, self._context) for n, p in enumerate(pools)
        }
        self._routers = {}
        for name in (f"g{number}" for number in range(gateways)):
            views = [
                PoolView(p.name, p.spec.max_rank, bool(p.spec.bounds)) for p in self.pools.values()
            ]
            self._routers[name] = policy.router(
                SimulatedGateway(name, views, self._send, self.clock)
            )
        self._views = views  # any one gateway's, for its latency estimates
        self._rng = random.Random(0)
        self._unsent: Iterator[tuple[WorkloadRequest, bool]] = iter(())
        self._num_unfinished = 0
        self._mirrored: dict[str, dict[str, ReplicaReport]] = {}
        self._reports = self._collect_reports()
        self._mirror_reports()
        self.clock.every(hardware.report_s, self._mirror_reports)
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
        """Send requests at their arrival times or, with `clients`, that many at once in order.

        The first `unmeasured` do not count. The run stops when the share `give_up_at` of the others
        have ended late, and the fleet is then of no further use.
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
            self._schedule_next()
        max_late = give_up_at * results.num_requests
        while self._num_unfinished and results.num_late <= max_late:
            self.clock.tick()
        results.loads = self._context.loads.copy()
        return results

    def _schedule_next(self) -> None:
        if following := next(self._unsent, None):
            delay = 0 if self._is_closed_loop else following[0].arrival_s
            self.clock.at(self._start + delay, partial(self._arrive, *following))

    def _arrive(self, spec: WorkloadRequest, is_measured: bool) -> None:
        if is_measured and not self._is_measuring:
            self._is_measuring = True
            self._context.loads.clear()
        size_bytes = int(spec.rank * self._hardware.rank_bytes) if spec.adapter else 0
        request = SimulatedRequest(
            spec.adapter,
            spec.prompt_tokens,
            tenant=spec.tenant,
            weight=spec.weight,
            pools=self._pools_for(spec, size_bytes),
            size_bytes=size_bytes,
            spec=spec,
            gateway=self._rng.choice(list(self._routers)),
            progress=RequestProgress(spec.adapter, spec.prompt_tokens),
            share=DEFAULT_SHARE if self._context.is_plain_lru else Share(spec.tenant, spec.weight),
            is_measured=is_measured,
            arrived=self.clock.now,
        )
        self._routers[request.gateway].submit(request)
        if not self._is_closed_loop:
            self._schedule_next()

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
            if (rank <= each.spec.max_rank or not request.adapter)
            and tokens <= each.limits.kv_tokens
            and (each.spec.bounds[1] if each.spec.bounds else each.spec.replicas)
        ):
            return pools
        raise ConfigurationError(
            f"No replica can serve a request of {tokens:,} tokens and rank {rank}. "
            "Use fewer slots or shorter requests, or raise the hardware's kv_tokens."
        )

    def _send(self, request: ScheduledRequest, view: ReplicaView) -> None:
        assert isinstance(request, SimulatedRequest)
        replica = self.pools[view.pool].replicas[view.id]
        self.clock.after(self._hardware.delay_s, partial(replica.receive, request))

    def _emit(self, request: SimulatedRequest, num_tokens: int) -> None:
        router = self._routers[request.gateway]
        if not request.output_tokens:
            request.first_token = self.clock.now
        router.advance(request, num_tokens)
        if request.output_tokens == request.spec.output_tokens:
            request.ended = self.clock.now
            router.finish(request)
            self._num_unfinished -= 1
            if request.is_measured:
                self._results.add(request)
            if self._is_closed_loop:
                self._schedule_next()

    def _collect_reports(self) -> dict[str, dict[str, ReplicaReport]]:
        return {
            pool.name: {name: replica.report() for name, replica in pool.replicas.items()}
            for pool in self.pools.values()
        }

    def _mirror_reports(self) -> None:
        """Give gateways the last period's reports, so their view is one to two periods old."""
        if self._reports != self._mirrored:
            for router in self._routers.values():
                router.observe(self._reports)
        self._mirrored, self._reports = self._reports, self._collect_reports()

    def _scale(self) -> None:
        queues = [router.queued() for router in self._routers.values()]
        for view in self._views:
            if view.can_grow:
                queued = [queue.get(view.name, ReplicaLoad()) for queue in queues]
                self.pools[view.name].scale(queued, view.latency)
