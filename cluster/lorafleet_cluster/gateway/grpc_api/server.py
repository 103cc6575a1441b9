"""The gateway's own gRPC socket. Serve's proxy costs six times the CPU, and damages errors."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from lorafleet.v1 import adapters_pb2_grpc, fleet_pb2_grpc, tenants_pb2_grpc
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.gateway.grpc_api.adapters import AdapterService
from lorafleet_cluster.gateway.grpc_api.calls import Context, ending_in_a_status
from lorafleet_cluster.gateway.grpc_api.fleet import FleetService
from lorafleet_cluster.gateway.grpc_api.health import Health
from lorafleet_cluster.gateway.grpc_api.inference import InferenceService
from lorafleet_cluster.gateway.grpc_api.tenants import TenantService
from lorafleet_cluster.gateway.in_flight import CLEAN_UP_S, LINGER_S, InFlight, refusal
from lorafleet_cluster.gateway.leaving import leave
from lorafleet_cluster.gateway.readiness import Readiness
from lorafleet_cluster.gateway.request import MAX_BODY_BYTES

SERVICES = [f"lorafleet.v1.{name}Service" for name in ("Inference", "Adapter", "Fleet", "Tenant")]
# Calls not yet read. gRPC cancels the rest with no reason, by default past 1,000.
MAX_BURST = 20_000


@dataclass(frozen=True)
class Services:
    inference: InferenceService
    adapters: AdapterService
    fleet: FleetService
    tenants: TenantService
    readiness: Readiness


class Admitting(grpc.aio.ServerInterceptor):
    """Counts or refuses calls to the fleet's own services. It runs in each call's task."""

    def __init__(self, in_flight: InFlight) -> None:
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
    async with ending_in_a_status(context):
        raise refusal()


@asynccontextmanager
async def serving_grpc(
    config: FleetConfig, services: Services, is_shared: bool
) -> AsyncIterator[InFlight]:
    """Every call has ended when it exits. Unless it is refusing calls, it lets clients leave."""
    address, tls = f"{config.gateway.host}:{config.grpc_port}", config.tls
    options = {
        "grpc.so_reuseport": int(is_shared),
        "grpc.max_receive_message_length": MAX_BODY_BYTES,
        # Brings clients to a new gateway, and takes them off one that is stopping. Streams go on.
        "grpc.max_connection_age_ms": round(config.gateway.connection_age_s * 1000),
        # Or a client's keepalive pings would end a call that is quiet for long, as a push can be.
        "grpc.http2.max_ping_strikes": 0,
        "grpc.server.max_pending_requests": MAX_BURST,
        "grpc.server.max_pending_requests_hard_limit": MAX_BURST,
    }
    in_flight = InFlight()
    server = grpc.aio.server(options=list(options.items()), interceptors=[Admitting(in_flight)])
    services.inference.add_to(server)
    adapters_pb2_grpc.add_AdapterServiceServicer_to_server(services.adapters, server)
    fleet_pb2_grpc.add_FleetServiceServicer_to_server(services.fleet, server)
    tenants_pb2_grpc.add_TenantServiceServicer_to_server(services.tenants, server)

    checks = Health(services.readiness, SERVICES)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    listed = [*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(listed, server)

    if tls:
        pair = (tls.key_file.read_bytes(), tls.cert_file.read_bytes())
        server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    else:
        server.add_insecure_port(address)
    await server.start()
    waking = asyncio.create_task(checks.keep_waking_watchers())
    try:
        yield in_flight
    finally:
        if not in_flight.is_refusing:
            left_s = await leave(config.grpc_port, config.gateway, services.readiness.fail)
            await in_flight.wait(left_s)
        await in_flight.fail()
        waking.cancel()
        await server.stop(LINGER_S)
        await in_flight.wait(CLEAN_UP_S)
