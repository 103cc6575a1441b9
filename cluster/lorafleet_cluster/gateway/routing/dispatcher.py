"""Carries out the scheduler's decisions: queues a request, and streams it from its replica."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field, replace

from lorafleet.errors import OverloadedError, UnavailableError
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.access.rate_limits import DebtThrottle, InFlightCounter
from lorafleet_cluster.gateway.access.resolver import ResolvedModel
from lorafleet_cluster.gateway.events import Offer, RouteExplanation
from lorafleet_cluster.gateway.routing.replica_client import ReplicaClient
from lorafleet_cluster.gateway.routing.start_wait import wait_for_replica
from lorafleet_cluster.ray_compat import PoolHandle
from lorafleet_cluster.scheduling.routing import COST_TERMS, hash_prefixes
from lorafleet_cluster.scheduling.scheduler import GatewayScheduler
from lorafleet_cluster.scheduling.view import PoolView, ReplicaView, ScheduledRequest
from lorafleet_deployments.config import BaseSource, Pool
from lorafleet_deployments.fairness.idle_turns import IdleTurns
from lorafleet_deployments.protocol import EngineRequest
from lorafleet_deployments.replica.reporting import QUEUE_REPORT_PERIOD_S
from lorafleet_deployments.replica.requests import ReplicaOutput
from lorafleet_deployments.runtime.tracing import Stage
from lorafleet_store.fleet.load import ReplicaLoad
from lorafleet_store.fleet.placement import ReplicaReport
from lorafleet_store.fleet.starts import Starts

QUEUED_BATCHES, MIN_QUEUE = 8, 256  # for a queue's size, unless it is configured
MAX_RETRY_S = 10
OFFERS_SHOWN = 5


@dataclass(frozen=True)
class RoutingOptions:
    """What routing needs to know of an answer, beside the engine's request."""

    caller: Caller  # is told when the answer runs
    throttle: DebtThrottle  # pauses the answer while its tenant is over a quota
    explain: bool
    on_tokens: Callable[[int], None]  # called as they come, however slowly they are read
    on_failover: Callable[[str], None]  # given the pool whose replica failed
    queue_places: int  # that must be free. 0: another of its request's answers has checked


@dataclass(frozen=True)
class RoutedOutput:
    """A replica's output, with how it was reached."""

    reply: ReplicaOutput
    pool: Pool
    route: RouteExplanation | None
    earlier: dict[Stage, float]  # seconds before this attempt reached its replica

    @property
    def seconds(self) -> dict[Stage, float]:
        """The answer's time so far, in the gateway's queue and on replicas."""
        return add_seconds(self.earlier, self.reply.seconds)


def add_seconds(first: Mapping[Stage, float], second: Mapping[Stage, float]) -> dict[Stage, float]:
    return {stage: first.get(stage, 0) + second.get(stage, 0) for stage in (*first, *second)}


@dataclass
class _Ticket:
    """A request that waits for the scheduler to give it a replica."""

    scheduler: GatewayScheduler
    options: RoutingOptions
    replica: asyncio.Future[ReplicaView] = field(default_factory=asyncio.Future)
    since: float = field(default_factory=time.monotonic)
    queued_s: float = 0
    route: RouteExplanation | None = None


class Dispatcher:
    """Runs a scheduler for each base, and sends requests where it says."""

    def __init__(
        self,
        sources: Iterable[BaseSource],
        handles: Mapping[str, PoolHandle],
        starts: Starts,
        gateway: str,
        max_queued: int | None,
    ) -> None:
        self.pools: dict[str, Pool] = {}
        self.views: dict[str, PoolView] = {}
        self.queue_limits: dict[str, QueueLimit] = {}  # by base
        self.idle_turns = IdleTurns()
        self._handles = handles
        self._starts = starts
        self._gateway = gateway
        self._client = ReplicaClient(handles, gateway)
        self._schedulers: dict[
            str, GatewayScheduler
        ] = {}  # by base, since only its pools are shared
        self._tickets: dict[ScheduledRequest, _Ticket] = {}
        self._to_wake: set[str] = set()
        self._needs_report = asyncio.Event()
        for source in sources:
            views = [PoolView(pool.name, pool.rank_class) for pool in source.pools]
            self._schedulers[source.id] = GatewayScheduler(gateway, views, self._send)
            self.pools |= {pool.name: pool for pool in source.pools}
            self.views |= {view.name: view for view in views}
            self.queue_limits[source.id] = QueueLimit(
                source, self._schedulers[source.id], max_queued
            )

    def reconfigure(self, source: BaseSource) -> None:
        """Takes new settings for pools that it has."""
        self.queue_limits[source.id].resize(source)
        for pool in source.pools:
            self.pools[pool.name] = pool
            self.views[pool.name].rank_class = pool.rank_class

    async def dispatch(
        self,
        model: ResolvedModel,
        request: EngineRequest,
        options: RoutingOptions,
        earlier: dict[Stage, float],
    ) -> AsyncGenerator[RoutedOutput, None]:
        """Makes one attempt at an answer: waits for a replica, and yields its outputs."""
        num_tokens, scheduler = request.num_input_tokens, self._schedulers[model.base.id]
        pools = tuple(pool for pool in model.pools if pool.context_for(model.base) > num_tokens)
        model = replace(model, pools=pools)
        if options.queue_places and not request.is_background:
            self.queue_limits[model.base.id].check(request.tenant, model, options.queue_places)
        job = _to_schedule(model, request)
        ticket = self._tickets[job] = _Ticket(scheduler, options)
        try:
            scheduler.submit(job)
            self._wake_the_best_pool(model)
            if not ticket.replica.done():
                await self._wait_in_the_queue(job, ticket, model.label)
            if request.is_background:
                await self.idle_turns.wait()
            options.caller.raise_if_revoked()  # its turn may come from others revoked with it
            replica = ticket.replica.result()
            pool = self.pools[replica.pool]
            earlier = add_seconds(earlier, {"queued": ticket.queued_s})
            room = pool.context_for(model.base) - len(request.prompt)
            request = replace(request, max_tokens=min(request.max_tokens, room))
            content = model.content and model.content.for_replicas()
            replies = self._client.generate(scheduler, pool, replica.id, request, content)
            async with aclosing(replies):
                async for reply in replies:
                    if not job.output_tokens:
                        options.caller.mark_running()
                    scheduler.advance(job, len(reply.output.tokens))
                    options.on_tokens(len(reply.output.tokens))
                    yield RoutedOutput(reply, pool, ticket.route, earlier)
        finally:
            del self._tickets[job]
            scheduler.finish(job)

    def observe(self, reports: Mapping[str, Mapping[str, ReplicaReport]]) -> None:
        """Takes the replicas' latest reports, by pool and then by replica."""
        for name, view in self.views.items():
            view.can_grow = len(reports[name]) < self.pools[name].max_replicas
        for scheduler in self._schedulers.values():
            scheduler.observe(reports)

    def background_window(self, base_id: str) -> int:
        """Returns how many background answers to keep open, so that a base's replicas stay full."""
        return self._schedulers[base_id].background.window()

    def is_ready(self) -> bool:
        """Whether a request would be served, if need be by waking a pool."""
        return any(
            self.views[name].serving or not pool.min_replicas for name, pool in self.pools.items()
        )

    def queued(self, is_background: bool = False) -> dict[str, ReplicaLoad]:
        """Returns the load in the queues, by the pool that should grow to take it."""
        queues = (each.queued(is_background) for each in self._schedulers.values())
        return {pool: work for queue in queues for pool, work in queue.items()}

    async def report_queues_forever(self) -> None:
        """Tells each pool of its queue, which autoscaling counts. That also wakes an empty pool."""
        while await self._needs_report.wait():
            background = self.queued(is_background=True)  # which wakes a pool, but is no load
            self._to_wake.update(pool for pool in background if not self.views[pool].replicas)
            queues = {pool: ReplicaLoad() for pool in self._to_wake} | self.queued()
            self._to_wake.clear()
            for pool, work in queues.items():
                listener = min(self.views[pool].replicas, default="")
                self._handles[pool].notify("report_queue", listener, self._gateway, work)
            if not (queues or background):
                self._needs_report.clear()
            await asyncio.sleep(QUEUE_REPORT_PERIOD_S)

    def _wake_the_best_pool(self, model: ResolvedModel) -> None:
        """Scales the best pool up from zero, or a larger rank class would grow in its place."""
        best = min(
            model.pools, key=lambda pool: (pool.rank_class, not self.views[pool.name].serving)
        )
        if model.content and not best.min_replicas and not self.views[best.name].replicas:
            self._to_wake.add(best.name)
            self._needs_report.set()

    def _send(self, job: ScheduledRequest, replica: ReplicaView) -> None:
        """Called by the scheduler once it has chosen a request's replica."""
        ticket = self._tickets[job]
        ticket.replica.set_result(replica)
        if replica.has_room_for(job.digest):  # or it waits there, for all we know until a token
            ticket.options.caller.mark_running()
        ticket.queued_s = time.monotonic() - ticket.since
        if ticket.options.explain:
            ticket.route = self._explain(job, ticket, replica)

    def _explain(
        self, job: ScheduledRequest, ticket: _Ticket, chosen: ReplicaView
    ) -> RouteExplanation:
        offers = [
            Offer(
                replica.pool,
                replica.id,
                float(cost),
                dict(zip(COST_TERMS, map(float, terms), strict=True)),
                is_full=not replica.accepts(job.digest),
            )
            for cost, replica, terms in ticket.scheduler.costs(job)
        ]
        best, *others = sorted(offers, key=lambda offer: (offer.replica != chosen.id, offer.cost))
        rival = next((offer for offer in others if not offer.is_full), best)
        lead, term = max((rival.terms[name] - best.terms[name], name) for name in COST_TERMS)
        # Offers show the size of other tenants' requests.
        shown = [best, *others][:OFFERS_SHOWN] if ticket.options.caller.grant.is_operator else []
        deciding_term = term if lead > 0 else ""
        return RouteExplanation(self._gateway, ticket.queued_s, chosen.id, deciding_term, shown)

    async def _wait_in_the_queue(self, job: ScheduledRequest, ticket: _Ticket, label: str) -> None:
        self._needs_report.set()
        pools, views = [self.pools[n] for n in job.pools], [self.views[n] for n in job.pools]
        if not await wait_for_replica(
            ticket.replica, pools, self._starts, lambda: any(view.serving for view in views)
        ):
            raise UnavailableError(
                f"No replica for {label} is taking requests, and none is making progress in "
                "starting. Try again later, or ask the operator to look at `lorafleet status`."
            )


def _to_schedule(model: ResolvedModel, request: EngineRequest) -> ScheduledRequest:
    return ScheduledRequest(
        digest=request.digest,
        prompt_tokens=request.num_input_tokens,
        tenant=request.tenant,
        pools=tuple(pool.name for pool in model.pools),
        size_bytes=model.content.size_bytes if model.content else 0,
        weight=request.weight,
        prefixes=hash_prefixes(request.cache_scope, request.digest, request.prompt),
        priority=request.priority,
        group=request.group,
        is_background=request.is_background,
    )


class QueueLimit:
    """Limits how much a gateway takes on for one base, and refuses the rest as overload."""

    def __init__(
        self, source: BaseSource, scheduler: GatewayScheduler, max_queued: int | None
    ) -> None:
        self._open = InFlightCounter()
        self._scheduler = scheduler
        self._max_queued = max_queued
        self.resize(source)

    def resize(self, source: BaseSource) -> None:
        batch = sum(pool.max_requests * pool.max_replicas for pool in source.pools)
        self._queue_size = self._max_queued or max(QUEUED_BATCHES * batch, MIN_QUEUE)
        self._max_open = self._queue_size + batch

    def check(self, tenant: str, model: ResolvedModel, num_answers: int) -> None:
        """Raises OverloadedError unless this many answers can run or wait."""
        if self._scheduler.has_room(tenant, self._queue_size, num_answers):
            return
        # The queue may be full of requests for the base's other pools.
        if not any(
            r.accepts_any for p in model.pools for r in self._scheduler.pools[p.name].serving
        ):
            raise self._refusal(f"The queue for {model.base.id} is too full for this tenant", model)

    @contextmanager
    def count_open(self, tenant: str, model: ResolvedModel) -> Iterator[None]:
        """Counts a request against its tenant's limit, since it takes memory outside the queue."""
        with self._open.track(tenant) as num_open:
            if num_open > self._max_open:
                raise self._refusal(f"This tenant has {self._max_open} requests open", model)
            yield

    def _refusal(self, cause: str, model: ResolvedModel) -> OverloadedError:
        request_s = min(self._scheduler.pools[pool.name].latency.request_s for pool in model.pools)
        wait_s = min(math.ceil(request_s), MAX_RETRY_S)  # a whole batch has ended by then
        return OverloadedError(f"{cause}. Try again in {wait_s} s.", retry_after=wait_s)
