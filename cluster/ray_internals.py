"""Every use of Ray's alpha and private APIs. Read this file again whenever Ray's pin moves."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator
from typing import Any

from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

# Handle calls go over gRPC and stay on the gateway's own loop, at a third of the CPU a message.
GATEWAY_ENVIRONMENT = {
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}


class PinningRouter(RequestRouter):
    """Sends a call to the replica named by its `target`, or to any if that one has gone."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Serve retries without yielding
        target = pending_request.kwargs.get("target")
        named = [r for r in candidate_replicas if r.replica_id.unique_id == target]
        return [named or candidate_replicas]


def pinning_router() -> RequestRouterConfig:
    return RequestRouterConfig(request_router_class=PinningRouter)  # type: ignore[arg-type]


class PoolHandle:
    """The way to one pool's replicas."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._generate: Any = handle.options(method_name="generate", stream=True)

    def replicas(self) -> list[str]:
        """Those that Serve holds to be running."""
        router = self._generate._init_router()._asyncio_router.request_router
        return [replica.unique_id for replica in router.curr_replicas] if router else []

    async def generate(self, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        # Calls that share a context share Serve's request id, and its router then spins for ever.
        response = contextvars.Context().run(self._generate.remote, *args, **kwargs)
        try:
            async for reply in response:
                yield reply
        finally:
            # Nothing else stops the replica. Serve's own cancel misses a call that has been sent
            # but not yet awaited.
            sent: asyncio.Future[Any] = response._replica_result_future
            response.cancel()
            if sent.done() and not sent.cancelled() and not sent.exception():
                sent.result().cancel()


def bind_replicas_to_loopback() -> None:
    """Run in each worker of a local fleet. Serve has no setting for its replicas' own port."""
    from grpc.aio._server import Server

    bind = Server.add_insecure_port

    def bind_to_loopback(self: Server, address: str) -> int:
        return int(bind(self, address.replace("[::]:", "127.0.0.1:")))

    Server.add_insecure_port = bind_to_loopback  # type: ignore[method-assign]
