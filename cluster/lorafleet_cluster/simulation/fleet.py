"""Gateways, pools and clients, put together."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.scheduling.job import Job
from lorafleet_cluster.scheduling.view import PoolView, ReplicaView
from lorafleet_cluster.simulation.call import Call, Request
from lorafleet_cluster.simulation.clock import Clock
from lorafleet_cluster.simulation.hardware import Hardware
from lorafleet_cluster.simulation.policy import OURS, Gateway, Policy
from lorafleet_cluster.simulation.pool import Pool, RunningPool
from lorafleet_cluster.simulation.replica import Surroundings
from lorafleet_cluster.simulation.results import Results, Target
from lorafleet_deployments.residency.ledger import ANYONE
from lorafleet_deployments.sharing.shares import Share
from lorafleet_store.placement import Report
from lorafleet_store.work import Task, Work


class Fleet:
    """It starts cold. Each run finds it as the last one left it, so a first run can warm it."""

    def __init__(
        self,
        hardware: Hardware,
        pools: Sequence[Pool],
        policy: Policy = OURS,
        gateways: int = 2,
        target: Target | None = None,
    ) -> None:
        self.clock = Clock()
        self._hardware, self._target = hardware, target or Target()
        self._around = Surroundings(
            self.clock, hardware, self._emit, Counter(), policy.has_plain_replicas
        )
        self.pools = {f"p{n}": RunningPool(f"p{n}", p, self._around) for n, p in enumerate(pools)}
        self._routers = {}
        for name in (f"g{number}" for number in range(gateways)):
            views = [
                PoolView(p.name, p.pool.max_rank, bool(p.pool.bounds)) for p in self.pools.values()
            ]
            self._routers[name] = policy.router(Gateway(name, views, self._send, self.clock))
        self._views = views  # any one gateway's, for the pace that it has learnt
        self._rng = random.Random(0)
        self._unsent: Iterator[tuple[Request, bool]] = iter(())
        self._num_unfinished = 0
        self._mirrored: dict[str, dict[str, Report]] = {}
        self._reports = self._collect()
        self._mirror()
        self.clock.every(hardware.report_s, self._mirror)
        if any(pool.bounds for pool in pools):
            self.clock.every(1, self._scale)

    def run(
        self,
        requests: Sequence[Request],
        *,
        clients: int | None = None,
        unmeasured: int = 0,
        give_up_at: float = math.inf,
    ) -> Results:
        """Requests come at their times or, with `clients`, in order and that many at once.

        The first `unmeasured` do not count. The run stops when the share `give_up_at` of the
        others have ended late, and the fleet is then of no further use.
        """
        if self._num_unfinished:
            raise RuntimeError("This fleet's last run was given up.")
        if len(requests) <= unmeasured:
            raise ValueError("There are no requests to measure.")
        self._results = results = Results(self._target, len(requests) - unmeasured)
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

    def _arrive(self, request: Request, is_measured: bool) -> None:
        if is_measured and not self._is_measuring:
            self._is_measuring = True
            self._around.loads.clear()
        size_bytes = int(request.rank * self._hardware.rank_bytes) if request.adapter else 0
        call = Call(
            request.adapter,
            request.prompt_tokens,
            tenant=request.tenant,
            weight=request.weight,
            pools=self._pools_for(request, size_bytes),
            size_bytes=size_bytes,
            request=request,
            gateway=self._rng.choice(list(self._routers)),
            task=Task(request.adapter, request.prompt_tokens),
            share=ANYONE if self._around.is_plain else Share(request.tenant, request.weight),
            is_measured=is_measured,
            arrived=self.clock.now,
        )
        self._routers[call.gateway].submit(call)
        if not self._is_closed_loop:
            self._call_next()

    def _pools_for(self, request: Request, size_bytes: int) -> tuple[str, ...]:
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

    def _send(self, job: Job, view: ReplicaView) -> None:
        assert isinstance(job, Call)
        replica = self.pools[view.pool].replicas[view.id]
        self.clock.after(self._hardware.delay_s, partial(replica.receive, job))

    def _emit(self, call: Call, num_tokens: int) -> None:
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

    def _collect(self) -> dict[str, dict[str, Report]]:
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
                queued = [queue.get(view.name, Work()) for queue in queues]
                self.pools[view.name].scale(queued, view.pace)
