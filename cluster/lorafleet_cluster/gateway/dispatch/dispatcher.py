"""Carries out the scheduler's decisions: waits for a request's turn, and streams its replies."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace

from lorafleet.errors import UnavailableError
from lorafleet.v1.inference_pb2 import Route
from lorafleet_cluster.gateway.dispatch.relay import Relay
from lorafleet_cluster.gateway.dispatch.room import Room
from lorafleet_cluster.gateway.lookup.directory import Model
from lorafleet_cluster.gateway.lookup.permit import Permit
from lorafleet_cluster.gateway.wire import route_message
from lorafleet_cluster.ray_internals import PoolHandle
from lorafleet_cluster.scheduling.job import Job
from lorafleet_cluster.scheduling.prefixes import hash_prefixes
from lorafleet_cluster.scheduling.scheduler import Scheduler
from lorafleet_cluster.scheduling.view import PoolView, ReplicaView
from lorafleet_deployments.answering import Reply
from lorafleet_deployments.engines.contract import Request
from lorafleet_deployments.reporting.workload import QUEUE_NOTE_S
from lorafleet_deployments.settings import BaseSource, Pool
from lorafleet_store.placement import Report
from lorafleet_store.work import Work

PATIENCE = 4  # start-ups for which a request waits while its pools have no replica


@dataclass(frozen=True)
class Terms:
    permit: Permit  # is told when the answer runs
    weight: float  # its tenant's
    explain: bool
    on_tokens: Callable[[int], None]  # as they come, however slowly they are read
    room_for: int  # answers. 0: its request has been let in already


@dataclass(frozen=True)
class Dispatch:
    pool: Pool
    replies: AsyncIterator[Reply]
    route: Route | None
    queued_s: float


@dataclass
class _Ticket:
    scheduler: Scheduler
    permit: Permit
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
        self.rooms: dict[str, Room] = {}  # by base
        self._handles = handles
        self._gateway = gateway
        self._relay = Relay(handles, gateway)
        self._schedulers: dict[str, Scheduler] = {}  # by base, since only its pools are shared
        self._tickets: dict[Job, _Ticket] = {}
        self._to_wake: set[str] = set()
        self._has_news = asyncio.Event()
        for source in sources:
            views = [PoolView(pool.name, pool.rank_class) for pool in source.pools]
            self._schedulers[source.id] = Scheduler(gateway, views, self._send)
            self.pools |= {pool.name: pool for pool in source.pools}
            self.views |= {view.name: view for view in views}
            self.rooms[source.id] = Room(source, self._schedulers[source.id], max_queued)

    def reconfigure(self, source: BaseSource) -> None:
        """Takes new settings for pools that it has."""
        self.rooms[source.id].fit(source)
        for pool in source.pools:
            self.pools[pool.name] = pool
            self.views[pool.name].rank_class = pool.rank_class

    @asynccontextmanager
    async def dispatch(
        self, model: Model, request: Request, terms: Terms
    ) -> AsyncIterator[Dispatch]:
        if terms.room_for:
            self.rooms[model.base.id].check(request.tenant, model, terms.room_for)
        job, scheduler = _job(model, request, terms.weight), self._schedulers[model.base.id]
        route = Route(gateway=self._gateway) if terms.explain else None
        ticket = self._tickets[job] = _Ticket(scheduler, terms.permit, route)
        try:
            scheduler.submit(job)
            self._wake_the_best_pool(model)
            if not ticket.replica.done():
                await self._wait_in_the_queue(job, ticket, model.label)
            terms.permit.check()  # its turn may have come from others that were stopped with it
            replica = ticket.replica.result()
            async with aclosing(self._replies(job, replica, request, model, terms)) as replies:
                yield Dispatch(self.pools[replica.pool], replies, route, ticket.queued_s)
        finally:
            del self._tickets[job]
            scheduler.finish(job)

    def observe(self, reports: Mapping[str, Mapping[str, Report]]) -> None:
        for name, view in self.views.items():
            view.can_grow = len(reports[name]) < self.pools[name].max_replicas
        for scheduler in self._schedulers.values():
            scheduler.observe(reports)

    def is_ready(self) -> bool:
        """Whether a request would be served, if need be by waking a pool."""
        return any(
            self.views[name].serving or not pool.min_replicas for name, pool in self.pools.items()
        )

    def queued(self) -> dict[str, Work]:
        """By the pool that should grow to take it."""
        return {p: work for each in self._schedulers.values() for p, work in each.queued().items()}

    async def keep_telling_of_queues(self) -> None:
        """Autoscaling counts them, and the telling wakes a pool that has no replica."""
        while await self._has_news.wait():
            queues = {pool: Work() for pool in self._to_wake} | self.queued()
            self._to_wake.clear()
            for pool, work in queues.items():
                listener = min(self.views[pool].replicas, default="")
                self._handles[pool].tell("note_queue", listener, self._gateway, work)
            if not queues:
                self._has_news.clear()
            await asyncio.sleep(QUEUE_NOTE_S)

    def _wake_the_best_pool(self, model: Model) -> None:
        """Even if a larger rank class has taken the request, or that would grow in its place."""
        best = min(
            model.pools, key=lambda pool: (pool.rank_class, not self.views[pool.name].serving)
        )
        if model.content and not best.min_replicas and not self.views[best.name].replicas:
            self._to_wake.add(best.name)
            self._has_news.set()

    def _send(self, job: Job, replica: ReplicaView) -> None:
        ticket = self._tickets[job]
        ticket.replica.set_result(replica)
        if replica.has_room_for(job.digest):  # or it waits there, for all we know until a token
            ticket.permit.note_running()
        ticket.queued_s = time.monotonic() - ticket.since
        if ticket.route is not None:
            ticket.route.queued_seconds = ticket.queued_s
            ticket.route.MergeFrom(route_message(job, ticket.scheduler.quotes(job), replica))

    async def _wait_in_the_queue(self, job: Job, ticket: _Ticket, label: str) -> None:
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
        self, job: Job, replica: ReplicaView, request: Request, model: Model, terms: Terms
    ) -> AsyncGenerator[Reply, None]:
        pool, scheduler = self.pools[replica.pool], self._schedulers[model.base.id]
        room = pool.context_for(model.base) - len(request.prompt)
        request = replace(request, max_tokens=min(request.max_tokens, room), weight=job.weight)
        content = model.content and model.content.for_replicas()
        replies = self._relay.replies(scheduler, pool, replica.id, request, content)
        async with aclosing(replies):
            async for reply in replies:
                if not job.output_tokens:
                    terms.permit.note_running()
                scheduler.advance(job, len(reply.output.tokens))
                terms.on_tokens(len(reply.output.tokens))
                yield reply


def _job(model: Model, request: Request, weight: float) -> Job:
    return Job(
        digest=request.digest,
        prompt_tokens=request.num_given,
        tenant=request.tenant,
        pools=tuple(pool.name for pool in model.pools),
        size_bytes=model.content.size_bytes if model.content else 0,
        weight=weight,
        prefixes=hash_prefixes(request.tenant, request.digest, request.prompt),
    )
