"""The gateway's own gRPC server, with health checks and reflection.

Serve's gRPC proxy is not used, since it costs six times the CPU and loses an error's details.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer
from grpc_reflection.v1alpha import reflection

from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.gateway.api.drain import (
    CLEAN_UP_S,
    LINGER_S,
    InFlightRequests,
    Readiness,
    drain_port,
    stopping_error,
)
from lorafleet_cluster.gateway.api.grpc.calls import Context, errors_as_status
from lorafleet_cluster.gateway.api.grpc.inference import InferenceService
from lorafleet_cluster.gateway.api.grpc.management import add_management_services
from lorafleet_cluster.gateway.management.verbs import ManagementContext
from lorafleet_cluster.gateway.request import MAX_BODY_BYTES

SERVICES = [
    f"lorafleet.v1.{name}Service" for name in ("Inference", "Adapter", "Batch", "Fleet", "Tenant")
]
# Calls not yet read. gRPC cancels the rest with no reason, by default past 1,000.
MAX_PENDING_CALLS = 20_000
HEALTH_POLL_S = 0.2


@dataclass(frozen=True)
class GrpcServices:
    """What the server serves."""

    inference: InferenceService
    management: ManagementContext
    readiness: Readiness


@asynccontextmanager
async def serve_grpc(
    config: FleetConfig, services: GrpcServices, is_shared: bool
) -> AsyncIterator[InFlightRequests]:
    """Serves gRPC on the configured port. `is_shared` lets other gateways listen there too.

    On exit it drains the port, unless it is refusing calls already, and then ends every call.
    """
    address, tls = f"{config.gateway.host}:{config.grpc_port}", config.tls
    options = {
        "grpc.so_reuseport": int(is_shared),
        "grpc.max_receive_message_length": MAX_BODY_BYTES,
        # Brings clients to a new gateway, and takes them off one that is stopping. Streams go on.
        "grpc.max_connection_age_ms": round(config.gateway.connection_age_s * 1000),
        # Or a client's keepalive pings would end a call that is quiet for long, as a push can be.
        "grpc.http2.max_ping_strikes": 0,
        "grpc.server.max_pending_requests": MAX_PENDING_CALLS,
        "grpc.server.max_pending_requests_hard_limit": MAX_PENDING_CALLS,
    }
    in_flight = InFlightRequests()
    interceptors = [DrainInterceptor(in_flight)]
    server = grpc.aio.server(options=list(options.items()), interceptors=interceptors)
    services.inference.add_to(server)
    add_management_services(server, services.management)

    health_service = HealthService(services.readiness, SERVICES)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    listed = [*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(listed, server)

    if tls:
        pair = (tls.key_file.read_bytes(), tls.cert_file.read_bytes())
        server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    else:
        server.add_insecure_port(address)
    await server.start()
    polling = asyncio.create_task(health_service.poll_forever())
    try:
        yield in_flight
    finally:
        if not in_flight.is_refusing:
            left_s = await drain_port(config.grpc_port, config.gateway, services.readiness.fail)
            await in_flight.wait(left_s)
        await in_flight.fail()
        polling.cancel()
        await server.stop(LINGER_S)
        await in_flight.wait(CLEAN_UP_S)


class DrainInterceptor(grpc.aio.ServerInterceptor):
    """Counts calls to the fleet's own services, or refuses them. It runs in each call's task."""

    def __init__(self, in_flight: InFlightRequests) -> None:
        self._in_flight = in_flight

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if handler_call_details.method.startswith("/lorafleet.") and not self._in_flight.admit():
            return grpc.stream_stream_rpc_method_handler(_refuse)  # which suits any kind of call
        return await continuation(handler_call_details)


async def _refuse(requests: object, context: Context) -> None:
    async with errors_as_status(context):
        raise stopping_error()


class HealthService(HealthServicer):
    """grpc.health.v1.Health, which says what `/readyz` says."""

    def __init__(self, readiness: Readiness, services: Collection[str]) -> None:
        self._readiness = readiness
        self._known = {"", *services}
        self._changed = asyncio.Event()
        self._is_ready = False  # as watchers have been told

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if request.service not in self._known:
            await context.abort(grpc.StatusCode.NOT_FOUND)
        self._refresh()
        return self._reply(request.service)

    async def Watch(self, request: HealthCheckRequest, context: Context) -> None:
        self._refresh()
        sent = None
        while True:
            changed = self._changed
            if (reply := self._reply(request.service)) != sent:
                await context.write(sent := reply)
            await changed.wait()

    async def poll_forever(self) -> None:
        """Polls readiness once for all watchers, since a watch needs no key and must be cheap."""
        while True:
            await asyncio.sleep(HEALTH_POLL_S)
            self._refresh()

    def _refresh(self) -> None:
        is_ready = not self._readiness.why_not_ready()
        if is_ready != self._is_ready:
            self._changed.set()
            self._changed, self._is_ready = asyncio.Event(), is_ready

    def _reply(self, service: str) -> HealthCheckResponse:
        if service not in self._known:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        if not self._is_ready:
            return HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING)
        return HealthCheckResponse(status=HealthCheckResponse.SERVING)
