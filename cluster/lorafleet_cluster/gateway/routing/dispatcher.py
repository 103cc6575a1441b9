"""How much a gateway takes on for one base, and the refusal of the rest."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace

from lorafleet.errors import OverloadedError, UnavailableError
from lorafleet.v1.inference_pb2 import Route
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.access.rate_limits import InFlightCounter
from lorafleet_cluster.gateway.access.resolver import ResolvedModel
from lorafleet_cluster.gateway.api.grpc.convert import route_message
from lorafleet_cluster.gateway.routing.replica_client import ReplicaClient
from lorafleet_cluster.ray_compat import PoolHandle
from lorafleet_cluster.scheduling.routing import hash_prefixes
from lorafleet_cluster.scheduling.scheduler import GatewayScheduler
from lorafleet_cluster.scheduling.view import PoolView, ReplicaView, ScheduledRequest
from lorafleet_deployments.config import BaseSource, Pool
from lorafleet_deployments.protocol import EngineRequest
from lorafleet_deployments.replica.reporting import QUEUE_REPORT_PERIOD_S
from lorafleet_deployments.replica.requests import ReplicaOutput
from lorafleet_store.fleet.load import ReplicaLoad
from lorafleet_store.fleet.placement import ReplicaReport

QUEUED_BATCHES, LEAST_QUEUE = 8, 256  # for a queue's size, unless it is configured
LONGEST_RETRY_S = 10


class QueueLimit:
    def __init__(
        self, source: BaseSource, scheduler: GatewayScheduler, max_queued: int | None
    ) -> None:
        self._open = InFlightCounter()
        self._scheduler = scheduler
        self._max_queued = max_queued
        self.fit(source)

    def fit(self, source: BaseSource) -> None:
        batch = sum(pool.max_requests * pool.max_replicas for pool in source.pools)
        self._queue_size = self._max_queued or max(QUEUED_BATCHES * batch, LEAST_QUEUE)
        self._most_open = self._queue_size + batch

    def check(self, tenant: str, model: ResolvedModel, num_answers: int) -> None:
        if self._scheduler.has_room(tenant, self._queue_size, num_answers):
            return
        # The queue may be full of requests for the base's other pools.
        if not any(
            r.accepts_any for p in model.pools for r in self._scheduler.pools[p.name].serving
        ):
            raise self._refusal(f"The queue for {model.base.id} is too full for this tenant", model)

    @contextmanager
    def holding(self, tenant: str, model: ResolvedModel) -> Iterator[None]:
        """A request takes memory outside the queue too: in planning, and until it is read."""
        with self._open.track(tenant) as num_open:
            if num_open > self._most_open:
                raise self._refusal(f"This tenant has {self._most_open} requests open", model)
            yield

    def _refusal(self, cause: str, model: ResolvedModel) -> OverloadedError:
        hold_s = min(self._scheduler.pools[pool.name].latency.request_s for pool in model.pools)
        wait_s = min(math.ceil(hold_s), LONGEST_RETRY_S)  # a whole batch has ended by then
        return OverloadedError(f"{cause}. Try again in {wait_s} s.", retry_after=wait_s)


# Carries out the scheduler's decisions: waits for a request's turn, and streams its replies.


PATIENCE = 4  # start-ups for which a request waits while its pools have no replica


@dataclass(frozen=True)
class Terms:
    caller: Caller  # is told when the answer runs
    weight: float  # its tenant's
    explain: bool
    on_tokens: Callable[[int], None]  # as they come, however slowly they are read
    room_for: int  # answers. 0: its request has been let in already


@dataclass(frozen=True)
class Dispatch:
    pool: Pool
    replies: AsyncIterator[ReplicaOutput]
    route: Route | None
    queued_s: float


@dataclass
class _Ticket:
    scheduler: GatewayScheduler
    caller: Caller
    route: Route | None
    replica: asyncio.Future[ReplicaView] = field(default_factory=asyncio.Future)
    since: float = field(default_factory=time.monotonic)
    queued_s: float = 0


class Dispatcher:
    def __init__(
        self,
        sources: Iterable[BaseSource],
        handles: Mapping[str, PoolHandle],
        gateway: str,
        max_queued: int | None,
    ) -> None:
        self.pools: dict[str, Pool] = {}
        self.views: dict[str, PoolView] = {}
        self.queue_limits: dict[str, QueueLimit] = {}  # by base
        self._handles = handles
        self._gateway = gateway
        self._relay = ReplicaClient(handles, gateway)
        self._schedulers: dict[
            str, GatewayScheduler
        ] = {}  # by base, since only its pools are shared
        self._tickets: dict[ScheduledRequest, _Ticket] = {}
        self._to_wake: set[str] = set()
        self._has_news = asyncio.Event()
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
        self.queue_limits[source.id].fit(source)
        for pool in source.pools:
            self.pools[pool.name] = pool
            self.views[pool.name].rank_class = pool.rank_class

    @asynccontextmanager
    async def dispatch(
        self, model: ResolvedModel, request: EngineRequest, terms: Terms
    ) -> AsyncIterator[Dispatch]:
        if terms.room_for:
            self.queue_limits[model.base.id].check(request.tenant, model, terms.room_for)
        job, scheduler = _job(model, request, terms.weight), self._schedulers[model.base.id]
        route = Route(gateway=self._gateway) if terms.explain else None
        ticket = self._tickets[job] = _Ticket(scheduler, terms.caller, route)
        try:
            scheduler.submit(job)
            self._wake_the_best_pool(model)
            if not ticket.replica.done():
                await self._wait_in_the_queue(job, ticket, model.label)
            terms.caller.raise_if_revoked()  # its turn may have come from others that were stopped with it
            replica = ticket.replica.result()
            async with aclosing(self._replies(job, replica, request, model, terms)) as replies:
                yield Dispatch(self.pools[replica.pool], replies, route, ticket.queued_s)
        finally:
            del self._tickets[job]
            scheduler.finish(job)

    def observe(self, reports: Mapping[str, Mapping[str, ReplicaReport]]) -> None:
        for name, view in self.views.items():
            view.can_grow = len(reports[name]) < self.pools[name].max_replicas
        for scheduler in self._schedulers.values():
            scheduler.observe(reports)

    def is_ready(self) -> bool:
        """Whether a request would be served, if need be by waking a pool."""
        return any(
            self.views[name].serving or not pool.min_replicas for name, pool in self.pools.items()
        )

    def queued(self) -> dict[str, ReplicaLoad]:
        """By the pool that should grow to take it."""
        return {p: work for each in self._schedulers.values() for p, work in each.queued().items()}

    async def report_queues_loop(self) -> None:
        """Autoscaling counts them, and the telling wakes a pool that has no replica."""
        while await self._has_news.wait():
            queues = {pool: ReplicaLoad() for pool in self._to_wake} | self.queued()
            self._to_wake.clear()
            for pool, work in queues.items():
                listener = min(self.views[pool].replicas, default="")
                self._handles[pool].notify("report_queue", listener, self._gateway, work)
            if not queues:
                self._has_news.clear()
            await asyncio.sleep(QUEUE_REPORT_PERIOD_S)

    def _wake_the_best_pool(self, model: ResolvedModel) -> None:
        """Even if a larger rank class has taken the request, or that would grow in its place."""
        best = min(
            model.pools, key=lambda pool: (pool.rank_class, not self.views[pool.name].serving)
        )
        if model.content and not best.min_replicas and not self.views[best.name].replicas:
            self._to_wake.add(best.name)
            self._has_news.set()

    def _send(self, job: ScheduledRequest, replica: ReplicaView) -> None:
        ticket = self._tickets[job]
        ticket.replica.set_result(replica)
        if replica.has_room_for(job.digest):  # or it waits there, for all we know until a token
            ticket.caller.mark_running()
        ticket.queued_s = time.monotonic() - ticket.since
        if ticket.route is not None:
            ticket.route.queued_seconds = ticket.queued_s
            ticket.route.MergeFrom(route_message(job, ticket.scheduler.costs(job), replica))

    async def _wait_in_the_queue(self, job: ScheduledRequest, ticket: _Ticket, label: str) -> None:
        self._has_news.set()
        patience_s = PATIENCE * max(self.pools[name].startup_s for name in job.pools)
        last_seen = time.monotonic()
        while not ticket.replica.done():
            if any(self.views[name].serving for name in job.pools):
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > patience_s:
                raise UnavailableError(
                    f"No replica for {label} has taken requests for {patience_s:.0f} s. Try again "
                    "later, or ask the operator to look at `lorafleet status`."
                )
            await asyncio.wait([ticket.replica], timeout=patience_s / 16)

    async def _replies(
        self,
        job: ScheduledRequest,
        replica: ReplicaView,
        request: EngineRequest,
        model: ResolvedModel,
        terms: Terms,
    ) -> AsyncGenerator[ReplicaOutput, None]:
        pool, scheduler = self.pools[replica.pool], self._schedulers[model.base.id]
        room = pool.context_for(model.base) - len(request.prompt)
        request = replace(request, max_tokens=min(request.max_tokens, room), weight=job.weight)
        content = model.content and model.content.for_replicas()
        replies = self._relay.replies(scheduler, pool, replica.id, request, content)
        async with aclosing(replies):
            async for reply in replies:
                if not job.output_tokens:
                    terms.caller.mark_running()
                scheduler.advance(job, len(reply.output.tokens))
                terms.on_tokens(len(reply.output.tokens))
                yield reply


def _job(model: ResolvedModel, request: EngineRequest, weight: float) -> ScheduledRequest:
    return ScheduledRequest(
        digest=request.digest,
        prompt_tokens=request.num_input_tokens,
        tenant=request.tenant,
        pools=tuple(pool.name for pool in model.pools),
        size_bytes=model.content.size_bytes if model.content else 0,
        weight=weight,
        prefixes=hash_prefixes(request.tenant, request.digest, request.prompt),
    )
