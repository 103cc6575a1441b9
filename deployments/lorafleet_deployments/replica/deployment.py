"""A model replica: one engine, and the adapters that it keeps near.

Gateways call it through Serve, whose router reads each call's `target`. A request goes on to
`answering.py`, and its adapter comes through `residency/tiers.py`.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import asdict, replace
from typing import Any

import redis

from lorafleet.errors import NotFoundError
from lorafleet_deployments import pinning
from lorafleet_deployments.config import BaseSource, Pool, Storage
from lorafleet_deployments.engines.base import WatchdogEngine
from lorafleet_deployments.engines.registry import ENGINES
from lorafleet_deployments.pinning import open_base
from lorafleet_deployments.protocol import EngineRequest
from lorafleet_deployments.replica.adapter_cache import AdapterCache, claim_cache_folder
from lorafleet_deployments.replica.prefetch import Prefetcher, drop_deleted_forever
from lorafleet_deployments.replica.reporting import LeaseReporter, LoadTracker
from lorafleet_deployments.replica.requests import ReplicaOutput, RequestRunner
from lorafleet_deployments.runtime import identity, logs
from lorafleet_deployments.runtime.streams import read_ahead
from lorafleet_deployments.runtime.tracing import Tracing
from lorafleet_store import database
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.fleet.load import LatencyEstimates, ReplicaLoad
from lorafleet_store.fleet.placement import PlacementLease, ReplicaReport, ReplicaStats
from lorafleet_store.fleet.warm_adapters import WarmAdapters
from lorafleet_store.records import Content


class Replica:
    async def __init__(  # type: ignore[misc]
        self, source: BaseSource, pool: Pool, storage: Storage, hub_token: str | None
    ) -> None:
        self._id = identity.replica_id()
        logs.configure("replica", self._id)
        self._is_cordoned = False
        self._heartbeat_s = pool.stall_s / 4
        tracing = Tracing("replica", self._id)
        self._cleanup = AsyncExitStack()
        self._cleanup.push_async_callback(tracing.close)

        store = await database.connect(storage.redis_url)
        catalog, blobs = Catalog(store), storage.open_blobs()
        base, folder = await open_base(source, hub_token, catalog, blobs)
        pinning.check_tensor_parallel(pool, base)
        cache_folder = self._cleanup.enter_context(claim_cache_folder(storage.cache_dir))
        settings = pool.engine_settings(folder, pool.context_for(base))
        engine = await asyncio.to_thread(ENGINES[pool.engine].start, settings)
        self._engine = WatchdogEngine(engine, pool.stall_s)
        self._cleanup.push_async_callback(self._engine.close)

        lease = PlacementLease(store, identity.cluster_id(), self._id)
        self._reporter = LeaseReporter(lease, self._describe)
        self._workload = LoadTracker(self._reporter.changed.set)
        self._residency = AdapterCache(
            self._engine,
            blobs,
            cache_folder,
            host_bytes=pool.host_bytes,
            disk_bytes=pool.disk_cache,
            on_change=self._reporter.changed.set,
        )
        self._answering = RequestRunner(
            self._id, self._engine, self._residency, self._workload, tracing
        )

        self._warming = Prefetcher(self._residency, WarmAdapters(store), pool)
        if (names := pool.capabilities.fixed_set) is not None:
            # One that its tenant has deleted since is left out, rather than fail the whole pool.
            fixed = [version.content for name in names if (version := await catalog.find(name))]
            await self._cleanup.enter_async_context(self._residency.fixed_to(fixed))
        with suppress(redis.RedisError):  # only a hint, and reading it may take a write
            await self._warming.fetch_hottest(base.id)

        await self._reporter.report()
        self._cleanup.push_async_callback(self._reporter.withdraw)
        self._cleanup.push_async_callback(self._warming.share_uses)
        self._run_until_the_end(self._reporter.keep_reporting())
        self._run_until_the_end(self._warming.keep_warm())
        self._run_until_the_end(self._warming.keep_sharing_uses())
        self._run_until_the_end(drop_deleted_forever(self._residency, BlobLeases(store)))

    async def generate(
        self, request: EngineRequest, content: Content | None, *, gateway: str, target: str
    ) -> AsyncIterator[ReplicaOutput | None]:
        """None is a heartbeat: the request is waiting, and the engine is making progress."""
        if content:
            self._warming.uses[content] += 1
        replies = read_ahead(self._answering.replies(request, content, gateway), self._heartbeat_s)
        async with aclosing(replies):
            async for reply in replies:
                if reply is None:
                    await self._engine.check_health()
                yield reply

    async def ping(self, *, target: str) -> str:
        """Returns this replica's id, if it is well."""
        await self._engine.check_health()
        return self._id

    async def report(self, *, target: str) -> ReplicaReport | None:
        """For a gateway that cannot get it through Redis. None if `target` has gone."""
        return self._describe() if target == self._id else None

    async def abort(self, request_id: str, *, target: str) -> None:
        self._answering.abort(request_id)

    async def warm(self, content: Content, *, target: str) -> str:
        """Returns this replica's id."""
        await self._residency.warm(content)
        await self._reporter.report()
        return self._id

    async def warm_if_free(self, content: Content, *, target: str) -> None:
        if target == self._id:
            await self._residency.warm_if_free(content)
            await self._reporter.report()

    async def keep_warm(self, contents: Sequence[Content], *, target: str) -> None:
        if target == self._id:
            self._warming.keep(contents)

    async def cordon(self, is_cordoned: bool, *, target: str) -> None:
        if target != self._id:
            raise NotFoundError(f"The replica {target} has gone.")
        self._is_cordoned = is_cordoned
        await self._reporter.report()

    async def report_queue(self, gateway: str, work: ReplicaLoad, *, target: str) -> None:
        """Serve hears only from replicas, so one of them speaks for each gateway's queue."""
        self._workload.report_queue(gateway, work)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        latency = LatencyEstimates.pooled([self._residency.latency_tracker.measured()])
        limits = self._engine.limits
        if self._residency.is_fixed:  # nobody ever waits for one of its slots
            limits = replace(limits, slots=sys.maxsize)
        demand = self._workload.demand(limits, latency)
        return asdict(demand) | {"cordoned": float(self._is_cordoned)}

    async def check_health(self) -> None:
        await self._engine.check_health()

    async def __del__(self) -> None:
        """Serve awaits this once the last request has ended."""
        await self._cleanup.aclose()

    def _describe(self) -> ReplicaReport:
        status = ReplicaStats(
            limits=self._engine.limits,
            work=self._workload.by_gateway,
            latency=self._residency.latency_tracker.measured(),
            is_cordoned=self._is_cordoned,
            counters=self._engine.counters()
            | self._residency.counters()
            | self._answering.counters(),
        )
        return ReplicaReport(status, self._residency.tiers())

    def _run_until_the_end(self, work: Coroutine[Any, Any, None]) -> None:
        self._cleanup.callback(asyncio.create_task(work).cancel)
