"""The gateway as a Serve deployment: puts its parts together, and opens its two sockets."""

import asyncio
import time
from contextlib import AsyncExitStack
from typing import Any

from ray.serve.handle import DeploymentHandle

from adapter_store import database
from adapter_store.catalog import Catalog
from adapter_store.mixing.live import LiveMixes
from adapter_store.tenants import Tenants
from adapter_store.warmth import Warmth
from cluster.config import FleetConfig
from cluster.gateway.auth import Authenticator
from cluster.gateway.codecs import Codecs
from cluster.gateway.controls import Controls
from cluster.gateway.directory import Directory
from cluster.gateway.dispatcher import Dispatcher
from cluster.gateway.grpc_api.adapters import AdapterService
from cluster.gateway.grpc_api.fleet import FleetService
from cluster.gateway.grpc_api.inference import InferenceService
from cluster.gateway.grpc_api.server import serving_grpc
from cluster.gateway.grpc_api.tenants import TenantService
from cluster.gateway.inference import Inference
from cluster.gateway.mirror import Mirror
from cluster.gateway.mixer import Mixer
from cluster.gateway.openai_api.routes import OpenAiApi
from cluster.gateway.openai_api.server import serving_http
from cluster.gateway.pushes import Pushes
from cluster.ray_internals import PoolHandle
from deployments import identity
from deployments.settings import Storage

FULL_SHARE = 0.7  # of a core. Beyond it, the one event loop makes every stream wait


class Gateway:
    async def __init__(  # type: ignore[misc]
        self,
        config: FleetConfig,
        storage: Storage,
        admin_key_hash: str,
        intake: DeploymentHandle[Any],
        pools: dict[str, DeploymentHandle[Any]],
    ) -> None:
        self._running = AsyncExitStack()
        store = await database.connect(storage.redis_url)
        catalog, tenants, blobs = Catalog(store), Tenants(store), storage.open_blobs()
        await tenants.set_admin_key(admin_key_hash)

        auth = Authenticator(tenants)
        directory = Directory(config.bases, catalog, tenants)
        handles = {name: PoolHandle(handle) for name, handle in pools.items()}
        dispatcher = Dispatcher(config.bases, handles, identity.replica_id())
        mirror = Mirror(handles, store, identity.cluster_id(), dispatcher.observe)
        controls = Controls(directory, Warmth(store), mirror, dispatcher.views, handles)
        mixer, codecs = Mixer(directory, LiveMixes(store)), Codecs(blobs)
        self._running.push_async_callback(codecs.close)
        inference = Inference(directory, mixer, codecs, dispatcher)
        pushes = Pushes(directory, mixer, catalog, tenants, blobs, intake)
        loops = (mirror.keep_refreshing, dispatcher.keep_telling_of_queues, controls.keep_keeping)
        self._loops = [asyncio.create_task(loop()) for loop in loops]
        for task in self._loops:
            self._running.callback(task.cancel)

        host, is_shared = config.gateway.host, config.gateway.max_replicas > 1
        drain_s = config.gateway.drain_s
        grpc_server = serving_grpc(
            f"{host}:{config.grpc_port}",
            InferenceService(auth, inference),
            AdapterService(auth, directory, catalog, pushes, controls),
            FleetService(auth, directory, catalog, mirror, dispatcher.views, controls),
            TenantService(auth, tenants),
            is_shared,
            drain_s,
        )
        await self._running.enter_async_context(grpc_server)
        api = OpenAiApi(auth, directory, catalog, inference, dispatcher.is_ready)
        http_server = serving_http((host, config.http_port), api.app, is_shared, drain_s)
        await self._running.enter_async_context(http_server)
        self._clocks = (time.thread_time(), time.monotonic())

    async def record_autoscaling_stats(self) -> dict[str, float]:
        (worked, elapsed), self._clocks = self._clocks, (time.thread_time(), time.monotonic())
        return {"busy": (self._clocks[0] - worked) / (self._clocks[1] - elapsed) / FULL_SHARE}

    async def check_health(self) -> None:
        for task in self._loops:
            if task.done():
                task.result()

    async def __del__(self) -> None:
        """Serve awaits this, which lets open streams finish."""
        await self._running.aclose()
