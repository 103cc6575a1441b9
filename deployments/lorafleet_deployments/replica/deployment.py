"""The Ray Serve deployment of a model replica: its start-up, and the calls that it answers."""

import asyncio
import gc
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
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
from lorafleet_deployments.replica.compile_cache import CompileCache
from lorafleet_deployments.replica.prefetch import Prefetcher, drop_deleted_forever
from lorafleet_deployments.replica.reporting import LeaseReporter, LoadTracker
from lorafleet_deployments.replica.requests import ReplicaOutput, RequestRunner
from lorafleet_deployments.replica.startup import ByteMeter, StartReporter, recent_stderr
from lorafleet_deployments.runtime import identity, logs
from lorafleet_deployments.runtime.library_pages import release_library_pages
from lorafleet_deployments.runtime.streams import read_ahead
from lorafleet_deployments.runtime.tracing import Tracing
from lorafleet_store import database
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.fleet.load import LatencyEstimates, ReplicaLoad
from lorafleet_store.fleet.placement import PlacementLease, ReplicaReport, ReplicaStats
from lorafleet_store.fleet.starts import Starts
from lorafleet_store.fleet.warm_adapters import WarmAdapters
from lorafleet_store.records import Content


class Replica:
    """One engine and its adapter cache.

    Gateways call it through Serve, whose router sends each call to the replica that `target` names.
    If that one has just gone, another gets the call.
    """

    async def __init__(  # type: ignore[misc]
        self, source: BaseSource, pool: Pool, storage: Storage, hub_token: str | None
    ) -> None:
        self._id = identity.replica_id()
        logs.configure("replica", self._id)
        self._is_cordoned = False
        self._heartbeat_s = pool.stall_s / 4
        self._cleanup = AsyncExitStack()
        with logs.logging_failed_start(recent_stderr):
            store = await database.connect(storage.redis_url)
            starts = Starts(store, identity.cluster_id())
            reporter = StartReporter(starts, pool.name, self._id, ByteMeter())
            async with reporter.reporting():
                await self._start(source, pool, storage, hub_token, store, reporter.begin)

    async def _start(
        self,
        source: BaseSource,
        pool: Pool,
        storage: Storage,
        hub_token: str | None,
        store: database.Database,
        begin: Callable[[str], None],
    ) -> None:
        tracing = Tracing("replica", self._id)
        self._cleanup.push_async_callback(tracing.close)
        cache_folder = self._cleanup.enter_context(claim_cache_folder(storage.cache_dir))
        compiled = None
        if shared := storage.startup_cache:
            begin("fetching compile caches")
            compiled = CompileCache(shared / "compiled", cache_folder / "compiled", source.id, pool)
            await asyncio.to_thread(compiled.restore)

        catalog, blobs = Catalog(store), storage.open_blobs()
        base, folder = await open_base(source, hub_token, catalog, blobs, storage.hashes_dir, begin)
        pinning.check_tensor_parallel(pool, base)
        begin("loading and compiling the model")
        settings = pool.engine_settings(folder, pool.context_for(base))
        settings = replace(settings, checks_dir=storage.checks_dir)
        engine = await asyncio.to_thread(ENGINES[pool.engine].start, settings)
        self._engine = WatchdogEngine(engine, pool.stall_s)
        self._cleanup.push_async_callback(self._engine.close)
        if compiled:
            begin("saving compile caches")
            await asyncio.to_thread(compiled.save)
        await asyncio.to_thread(release_library_pages)
        gc.freeze()  # or each full collection walks all that has been loaded, for 0.3 s

        begin("loading adapters")
        lease = PlacementLease(store, identity.cluster_id(), self._id)
        self._reporter = LeaseReporter(lease, self._describe)
        self._load = LoadTracker(self._reporter.changed.set)
        self._cache = AdapterCache(
            self._engine,
            blobs,
            cache_folder,
            host_bytes=pool.host_bytes,
            disk_bytes=pool.disk_cache,
            on_change=self._reporter.changed.set,
        )
        self._runner = RequestRunner(
            self._id, self._engine, self._cache, self._load, tracing, pool.quantization_for(base)
        )

        self._prefetcher = Prefetcher(self._cache, WarmAdapters(store), pool)
        if (names := pool.capabilities.fixed_set) is not None:
            # One that its tenant has deleted since is left out, rather than fail the whole pool.
            fixed = [version.content for name in names if (version := await catalog.find(name))]
            await self._cleanup.enter_async_context(self._cache.fixed_to(fixed))
        with suppress(redis.RedisError):  # only a hint, and reading it may take a write
            await self._prefetcher.prefetch_hottest(base.id)

        await self._reporter.report()
        self._cleanup.push_async_callback(self._reporter.release)
        self._cleanup.push_async_callback(self._prefetcher.publish_uses)
        self._run_in_background(self._reporter.report_forever())
        self._run_in_background(self._prefetcher.keep_warm_forever())
        self._run_in_background(self._prefetcher.publish_uses_forever())
        self._run_in_background(drop_deleted_forever(self._cache, BlobLeases(store)))

    async def generate(
        self, request: EngineRequest, content: Content | None, *, gateway: str, target: str
    ) -> AsyncIterator[ReplicaOutput | None]:
        """Stream a request's outputs.

        None is a heartbeat: the request is waiting, and the engine is making progress.
        """
        if content and not request.is_background:
            self._prefetcher.uses[content] += 1
        outputs = read_ahead(self._runner.generate(request, content, gateway), self._heartbeat_s)
        async with aclosing(outputs):
            async for output in outputs:
                if output is None:
                    await self._engine.check_health()
                yield output

    async def ping(self, *, target: str) -> str:
        """Return this replica's id, or raise if it is unhealthy."""
        await self._engine.check_health()
        return self._id

    async def report(self, *, target: str) -> ReplicaReport | None:
        """Return the report to a gateway that cannot reach Redis. None if `target` has gone."""
        return self._describe() if target == self._id else None

    async def abort(self, request_id: str, *, target: str) -> None:
        self._runner.abort(request_id)

    async def warm(self, content: Content, *, target: str) -> str:
        """Fetch and prepare an adapter, and return this replica's id."""
        await self._cache.warm(content)
        await self._reporter.report()
        return self._id

    async def warm_if_free(self, content: Content, *, target: str) -> None:
        """Warm an adapter if that needs no wait, and costs no other adapter its slot."""
        if target == self._id:
            await self._cache.warm_if_free(content)
            await self._reporter.report()

    async def keep_warm(self, contents: Sequence[Content], *, target: str) -> None:
        """Replace the list of adapters to keep warm."""
        if target == self._id:
            self._prefetcher.set_kept(contents)

    async def cordon(self, is_cordoned: bool, *, target: str) -> None:
        """Tell gateways to stop, or to resume, sending new requests here."""
        if target != self._id:
            raise NotFoundError(f"The replica {target} has gone.")
        self._is_cordoned = is_cordoned
        await self._reporter.report()

    async def report_queue(self, gateway: str, load: ReplicaLoad, *, target: str) -> None:
        """Count a gateway's queue as demand, since Serve's autoscaler hears only from replicas."""
        self._load.report_queue(gateway, load)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Return this replica's demand. Serve samples it for the autoscaling policy."""
        latency = LatencyEstimates.pooled([self._cache.latency_tracker.measured()])
        limits = self._engine.limits
        if self._cache.is_fixed:  # nobody ever waits for one of its slots
            limits = replace(limits, slots=sys.maxsize)
        demand = self._load.demand(limits, latency)
        return asdict(demand) | {"cordoned": float(self._is_cordoned)}

    async def check_health(self) -> None:
        await self._engine.check_health()

    async def __del__(self) -> None:
        """Shut down. Serve awaits this once the last request has ended."""
        await self._cleanup.aclose()

    def _describe(self) -> ReplicaReport:
        status = ReplicaStats(
            limits=self._engine.limits,
            work=self._load.by_gateway,
            background=self._load.background,
            latency=self._cache.latency_tracker.measured(),
            is_cordoned=self._is_cordoned,
            counters=self._engine.counters() | self._cache.counters() | self._runner.counters(),
        )
        return ReplicaReport(status, self._cache.placement())

    def _run_in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._cleanup.callback(asyncio.create_task(work).cancel)
