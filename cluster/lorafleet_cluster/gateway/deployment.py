"""The gateway as a Serve deployment: runs its parts, and opens its sockets."""

import asyncio
import gc
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from ray.serve.handle import DeploymentHandle

from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.gateway.api.port_claims import PortOwner, claim_port
from lorafleet_cluster.ray_compat import PoolHandle
from lorafleet_deployments.config import BaseSource, Storage
from lorafleet_deployments.runtime import identity, logs
from lorafleet_store import database
from lorafleet_store.tenants.api_keys import ApiKeys

MAX_CPU_SHARE = 0.7  # of a core. Beyond it, the one event loop makes every stream wait
DRAIN_POLL_S = 0.5


class Gateway:
    """One gateway replica.

    Serve stops it through `__del__`. A local fleet stops it with `fail_readiness`, `drain` and
    `stop`, in that order.
    """

    async def __init__(  # type: ignore[misc]
        self,
        config: FleetConfig,
        storage: Storage,
        admin_key_hash: str,
        intake: DeploymentHandle[Any],
        pools: dict[str, DeploymentHandle[Any]],
        shares_ports: bool,
    ) -> None:
        self._grpc, self._http, self._metrics = AsyncExitStack(), AsyncExitStack(), AsyncExitStack()
        self._shutdown_steps = AsyncExitStack()  # closed after those three servers
        self._running = AsyncExitStack()  # closed last: pushes, background loops and port claims
        self._stop_throttling: Callable[[], None] = lambda: None  # even a failed start is closed
        logs.configure("gateway", identity.replica_id())
        with logs.logging_failed_start():
            await self._start(config, storage, admin_key_hash, intake, pools, shares_ports)

    async def _start(
        self,
        config: FleetConfig,
        storage: Storage,
        admin_key_hash: str,
        intake: DeploymentHandle[Any],
        pools: dict[str, DeploymentHandle[Any]],
        shares_ports: bool,
    ) -> None:
        # Imported here, since whoever deploys the fleet imports this class and needs none of them.
        from lorafleet_cluster.gateway.api.grpc.server import serve_grpc
        from lorafleet_cluster.gateway.api.http import serve_http
        from lorafleet_cluster.gateway.api.metrics import serving_metrics
        from lorafleet_cluster.gateway.app import assemble

        if config.tls:
            config.tls.check()
        store = await database.connect(storage.redis_url)
        owner = PortOwner(identity.cluster_id(), storage.redis_url + await database.fleet_id(store))
        for setting in ("grpc_port", "http_port", "metrics_port"):
            if port := getattr(config, setting):
                claim = claim_port(config.gateway.host, port, setting, owner, shares_ports)
                await self._running.enter_async_context(claim)
        await ApiKeys(store).set_admin_key(admin_key_hash)
        handles = {name: PoolHandle(handle) for name, handle in pools.items()}
        parts = assemble(config, store, storage.open_blobs(), intake, handles)

        gc.freeze()  # or each full collection walks all that has been imported, for 0.1 s

        self._parts, self._stop_throttling = parts, parts.stop_throttling
        self._loops = [asyncio.create_task(loop()) for loop in parts.loops]
        for task in self._loops:
            self._running.callback(task.cancel)
        self._running.push_async_callback(parts.wait_for_pushes)
        for step in reversed(parts.shutdown_steps):
            self._shutdown_steps.push_async_callback(step)

        self._draining: asyncio.Task[None] | None = None
        self._in_flight = [
            await self._grpc.enter_async_context(serve_grpc(config, parts.services, shares_ports)),
            await self._http.enter_async_context(serve_http(config, parts.app, shares_ports)),
        ]
        for each in self._in_flight:
            each.abort_requests = parts.abort_requests
        if port := config.metrics_port:
            metrics = serving_metrics(config.gateway.host, port, parts.metrics, shares_ports)
            await self._metrics.enter_async_context(metrics)
        self._clocks = (time.thread_time(), time.monotonic())

    async def reconfigure(self, bases: list[dict[str, Any]]) -> None:
        """Takes on pools' new settings. Serve calls this in place of a restart."""
        for base in bases:
            self._parts.reconfigure(BaseSource.model_validate(base))

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Tells the autoscaler how busy the event loop has been since the last call. 1 is full."""
        (worked, elapsed), self._clocks = self._clocks, (time.thread_time(), time.monotonic())
        return {"busy": (self._clocks[0] - worked) / (self._clocks[1] - elapsed) / MAX_CPU_SHARE}

    async def fail_readiness(self) -> None:
        """Fails the readiness checks, and goes on serving."""
        await self._parts.services.readiness.fail()

    async def drain(self) -> bool:
        """Refuses new work, and waits a moment for the rest. Returns whether that has finished."""
        await self._refuse_work()
        self._draining = self._draining or asyncio.create_task(self._finish_work())
        await asyncio.wait([self._draining], timeout=DRAIN_POLL_S)
        return self._draining.done()

    async def stop(self) -> None:
        """Ends the requests that are still open, and records their usage."""
        await self._refuse_work()
        await self._close()

    async def check_health(self) -> None:
        """Raises the error of any background loop that has died, so Serve replaces the replica."""
        for task in self._loops:
            if task.done():
                task.result()

    async def __del__(self) -> None:
        """Drains the ports and stops. Serve awaits this, which lets open streams finish."""
        async with self._running:
            await self._close()

    async def _refuse_work(self) -> None:
        await self.fail_readiness()
        self._stop_throttling()
        for each in self._in_flight:
            each.is_refusing = True

    async def _finish_work(self) -> None:
        for each in self._in_flight:
            await each.wait()
        await self._parts.wait_for_pushes()

    async def _close(self) -> None:
        """Closes the servers, and only then flushes usage, when no request can add to it."""
        async with self._shutdown_steps:
            self._stop_throttling()
            await self._metrics.aclose()  # first, or scrapes would flit between it and a successor
            await asyncio.gather(self._grpc.aclose(), self._http.aclose())
