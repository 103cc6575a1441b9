"""A model replica: one engine, and the adapters that it keeps near."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import redis
from cachetools import TTLCache

from adapter_store import database
from adapter_store.catalog import Catalog
from adapter_store.placement import Lease, Tier
from adapter_store.records import Base, Content
from deployments import identity, tensor_parallel
from deployments.engines.contract import EngineSettings, Output, Request
from deployments.engines.kinds import ENGINES
from deployments.pinning import open_base
from deployments.residency.folder import claim_folder
from deployments.residency.tiers import Residency
from deployments.settings import BaseSource, Pool, Storage

logger = logging.getLogger(__name__)

COALESCE_S = 0.02  # a message costs far more than a token in it, so fast tokens travel together
HEARTBEAT_S = 1.0
REPORT_GAP_S = 0.05


@dataclass(frozen=True)
class Reply:
    replica: str  # may differ from the one asked for, if that has just gone
    tier: Tier | None  # where the adapter was found
    output: Output


class Replica:
    async def __init__(  # type: ignore[misc]
        self, source: BaseSource, pool: Pool, storage: Storage, hub_token: str | None
    ) -> None:
        self._id = identity.replica_id()
        self._requests: Counter[str] = Counter()  # by gateway
        self._tasks: dict[str, asyncio.Task[Any] | None] = {}  # by request
        self._aborted: TTLCache[str, bool] = TTLCache(maxsize=10_000, ttl=60)
        self._changed = asyncio.Event()
        self._cleanup = AsyncExitStack()

        store = await database.connect(storage.redis_url)
        catalog, blobs = Catalog(store), storage.open_blobs()
        base, folder = await open_base(source, hub_token, catalog, blobs)
        tensor_parallel.check_size(pool, base)
        cache_folder = self._cleanup.enter_context(claim_folder(storage.cache_dir))
        settings = _engine_settings(pool, base, folder)
        self._engine = await asyncio.to_thread(ENGINES[pool.engine].start, settings)
        self._cleanup.push_async_callback(self._engine.close)
        self._residency = Residency(
            self._engine,
            blobs,
            cache_folder,
            slots=pool.slots,
            host_bytes=pool.host_bytes,
            disk_bytes=pool.disk_cache,
            on_change=self._changed.set,
        )
        if (names := pool.capabilities.fixed_set) is not None:
            # One that its tenant has deleted since is left out, rather than fail the whole pool.
            fixed = [version.content for name in names if (version := await catalog.find(name))]
            await self._cleanup.enter_async_context(self._residency.fixed_to(fixed))
        lease = Lease(store, identity.cluster_id(), self._id)
        self._cleanup.push_async_callback(lease.give_up)
        self._cleanup.callback(asyncio.create_task(self._keep_reporting(lease)).cancel)

    async def generate(
        self, request: Request, content: Content | None, *, gateway: str, target: str
    ) -> AsyncIterator[Reply]:
        """`target` is read by the router that brings the call here."""
        with self._tracking(request.id, gateway):
            async with (
                self._residency.hold(content) if content else nullcontext() as tier,
                aclosing(self._engine.generate(request)) as outputs,
            ):
                async for output in outputs:
                    yield Reply(self._id, tier, output)
                    if not output.finish_reason:
                        await asyncio.sleep(COALESCE_S)

    async def abort(self, request_id: str, *, target: str) -> None:
        if task := self._tasks.get(request_id):
            task.cancel()
        else:
            self._aborted[request_id] = True  # it may have overtaken its request

    async def check_health(self) -> None:
        await self._engine.check_health()

    async def __del__(self) -> None:
        """Serve awaits this once the last request has ended."""
        await self._cleanup.aclose()

    @contextmanager
    def _tracking(self, request_id: str, gateway: str) -> Iterator[None]:
        if request_id in self._aborted:
            raise asyncio.CancelledError
        self._tasks[request_id] = asyncio.current_task()
        self._requests += Counter([gateway])
        self._changed.set()
        try:
            yield
        finally:
            del self._tasks[request_id]
            self._requests -= Counter([gateway])  # drops a gateway that has reached zero
            self._changed.set()

    async def _keep_reporting(self, lease: Lease) -> None:
        while True:
            self._changed.clear()
            counters = self._engine.counters() | self._residency.counters()
            try:
                await lease.renew(self._residency.tiers(), dict(self._requests), counters)
            except redis.RedisError as error:
                logger.warning("Could not report this replica's adapters: %s", error)
                await asyncio.sleep(HEARTBEAT_S)
            await asyncio.sleep(REPORT_GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._changed.wait()


def _engine_settings(pool: Pool, base: Base, folder: Path) -> EngineSettings:
    return EngineSettings(
        model=folder,
        device=pool.hardware,
        dtype=pool.dtype,
        slots=pool.slots,
        max_rank=pool.max_rank,
        context_length=pool.context_for(base),
        threads=pool.num_cpus,
        tensor_parallel=pool.tensor_parallel,
        kv_cache_bytes=pool.kv_cache and int(pool.kv_cache),
        options=pool.engine_options,
    )
