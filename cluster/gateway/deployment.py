"""The gateway as a Serve deployment: puts its parts together, and opens its two sockets."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from ray.serve.handle import DeploymentHandle

from adapter_store import database
from adapter_store.catalog import Catalog
from adapter_store.tenants import Tenants
from cluster.config import FleetConfig
from cluster.gateway.auth import Authenticator
from cluster.gateway.directory import Directory
from cluster.gateway.dispatcher import Dispatcher
from cluster.gateway.grpc_api.adapters import AdapterService
from cluster.gateway.grpc_api.fleet import FleetService
from cluster.gateway.grpc_api.inference import InferenceService
from cluster.gateway.grpc_api.server import serving_grpc
from cluster.gateway.inference import Inference
from cluster.gateway.openai_api.routes import OpenAiApi
from cluster.gateway.openai_api.server import serving_http
from cluster.ray_internals import PoolHandle
from deployments import identity
from deployments.settings import Storage

DRAIN_S = 100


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
        directory = Directory(config.bases, catalog, blobs)
        handles = {name: PoolHandle(handle) for name, handle in pools.items()}
        dispatcher = Dispatcher(handles, store, identity.cluster_id(), identity.replica_id())
        inference = Inference(directory, dispatcher)
        self._mirroring = asyncio.create_task(dispatcher.keep_mirroring())
        self._running.callback(self._mirroring.cancel)

        grpc_server = serving_grpc(
            f"{config.gateway.host}:{config.grpc_port}",
            InferenceService(auth, inference),
            AdapterService(auth, directory, catalog, blobs, intake),
            FleetService(auth, directory, catalog, dispatcher),
            DRAIN_S,
        )
        await self._running.enter_async_context(grpc_server)
        api = OpenAiApi(auth, directory, catalog, inference, dispatcher.has_replicas)
        http_server = serving_http(config.gateway.host, config.http_port, api.app, DRAIN_S)
        await self._running.enter_async_context(http_server)

    async def check_health(self) -> None:
        if self._mirroring.done():
            self._mirroring.result()

    async def __del__(self) -> None:
        """Serve awaits this, which lets open streams finish."""
        await self._running.aclose()
