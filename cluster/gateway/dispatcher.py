"""Chooses a replica from a local mirror of the placement, and streams from it."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager

import redis

from adapter_store.database import Database
from adapter_store.placement import NO_REPORT, Report, Tier, read_reports
from adapter_store.records import Content
from cluster.gateway.directory import Model
from cluster.ray_internals import PoolHandle
from cluster.scheduling import routing
from cluster.scheduling.routing import Candidate
from deployments.engines.contract import Request
from deployments.replica import Reply
from deployments.settings import Pool
from lorafleet.errors import UnavailableError

logger = logging.getLogger(__name__)

MIRROR_PERIOD_S = 0.1


class Dispatcher:
    def __init__(
        self, pools: Mapping[str, PoolHandle], database: Database, cluster: str, gateway: str
    ) -> None:
        self.pools = pools
        self._database = database
        self._cluster = cluster
        self._gateway = gateway
        self._reports: dict[str, Report] = {}
        # This gateway's open requests, by replica and digest. They count before any report does.
        self._sent: defaultdict[str, Counter[str | None]] = defaultdict(Counter)

    def choose(self, model: Model, request: Request) -> tuple[Pool, str]:
        """A pool and one of its replicas."""
        length = len(request.prompt) + request.max_tokens
        pool_of = {
            replica: pool
            for pool in model.pools
            if pool.context_for(model.base) >= length
            for replica in self.pools[pool.name].replicas()
        }
        if not pool_of:
            raise UnavailableError(f"No replica for {model.label} is running. Try again shortly.")
        candidates = [self._candidate(r, pool, request.digest) for r, pool in pool_of.items()]
        replica = routing.choose(request.digest, candidates).replica
        return pool_of[replica], replica

    async def generate(
        self, pool: Pool, replica: str, request: Request, content: Content | None
    ) -> AsyncGenerator[Reply, None]:
        """Start it straight after `choose`, so that the next choice counts this request."""
        replies = self.pools[pool.name].generate(request, content, self._gateway, replica)
        with self._counting(replica, request.digest):
            async with aclosing(replies):
                async for reply in replies:
                    if request.digest and (report := self._reports.get(reply.replica)):
                        report.tiers[request.digest] = Tier.SLOT  # ahead of its next report
                    yield reply

    def has_replicas(self) -> bool:
        return any(pool.replicas() for pool in self.pools.values())

    async def read_placement(self, known: Mapping[str, Report] | None = None) -> dict[str, Report]:
        replicas = [replica for pool in self.pools.values() for replica in pool.replicas()]
        return await read_reports(self._database, self._cluster, replicas, known or {})

    async def keep_mirroring(self) -> None:
        while True:
            try:
                self._reports = await self.read_placement(self._reports)
            except redis.RedisError as error:
                logger.warning("Routing by old placement, as Redis failed: %s", error)
                await asyncio.sleep(1)
            await asyncio.sleep(MIRROR_PERIOD_S)

    def _candidate(self, replica: str, pool: Pool, digest: str | None) -> Candidate:
        report = self._reports.get(replica, NO_REPORT)
        sent = self._sent.get(replica, Counter())
        others = sum(n for gateway, n in report.status.requests.items() if gateway != self._gateway)
        tier = Tier.SLOT if sent[digest] else report.tiers.get(digest or "", Tier.STORE)
        rank_class = pool.max_rank if pool.adapters is None else 0
        return Candidate(replica, sent.total() + others, tier, rank_class)

    @contextmanager
    def _counting(self, replica: str, digest: str | None) -> Iterator[None]:
        self._sent[replica][digest] += 1
        try:
            yield
        finally:
            self._sent[replica] -= Counter([digest])
            if not self._sent[replica]:
                del self._sent[replica]
