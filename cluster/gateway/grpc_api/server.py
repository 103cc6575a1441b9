"""The gateway's own gRPC socket. Serve's proxy costs six times the CPU, and damages errors."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from cluster.gateway.grpc_api.adapters import AdapterService
from cluster.gateway.grpc_api.fleet import FleetService
from cluster.gateway.grpc_api.inference import InferenceService
from cluster.gateway.grpc_api.tenants import TenantService
from cluster.gateway.request import MAX_BODY_BYTES
from cluster.tls import Tls
from lorafleet.v1 import adapters_pb2_grpc, fleet_pb2_grpc, inference_pb2_grpc, tenants_pb2_grpc

CONNECTION_AGE_S = 60
SERVICES = [f"lorafleet.v1.{name}Service" for name in ("Inference", "Adapter", "Fleet", "Tenant")]


@dataclass(frozen=True)
class Services:
    inference: InferenceService
    adapters: AdapterService
    fleet: FleetService
    tenants: TenantService


@asynccontextmanager
async def serving_grpc(
    address: str, services: Services, tls: Tls | None, is_shared: bool, drain_s: float
) -> AsyncIterator[None]:
    # Only where gateways share the port, or a second fleet could silently take its connections.
    options = [("grpc.so_reuseport", int(is_shared))]
    options += [("grpc.max_receive_message_length", MAX_BODY_BYTES)]
    if is_shared:  # clients reconnect now and then, so a new gateway gets some. Streams go on.
        options += [("grpc.max_connection_age_ms", CONNECTION_AGE_S * 1000)]
    server = grpc.aio.server(options=options)
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(services.inference, server)
    adapters_pb2_grpc.add_AdapterServiceServicer_to_server(services.adapters, server)
    fleet_pb2_grpc.add_FleetServiceServicer_to_server(services.fleet, server)
    tenants_pb2_grpc.add_TenantServiceServicer_to_server(services.tenants, server)

    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for service in SERVICES:
        await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    listed = [*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(listed, server)

    if tls:
        pair = (tls.key_file.read_bytes(), tls.cert_file.read_bytes())
        server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    else:
        server.add_insecure_port(address)
    await server.start()
    try:
        yield
    finally:
        await checks.enter_graceful_shutdown()
        await server.stop(drain_s)
