"""The gateway's own gRPC socket. Serve's proxy costs six times the CPU, and damages errors."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from cluster.gateway.grpc_api.adapters import AdapterService
from cluster.gateway.grpc_api.fleet import FleetService
from cluster.gateway.grpc_api.inference import InferenceService
from cluster.gateway.request import MAX_BODY_BYTES
from lorafleet.v1 import adapters_pb2_grpc, fleet_pb2_grpc, inference_pb2_grpc

SERVICES = [f"lorafleet.v1.{name}Service" for name in ("Inference", "Adapter", "Fleet")]


@asynccontextmanager
async def serving_grpc(
    address: str,
    inference: InferenceService,
    adapters: AdapterService,
    fleet: FleetService,
    drain_s: float,
) -> AsyncIterator[None]:
    # With port reuse on, a second fleet would silently take half of the first one's connections.
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_BODY_BYTES)]
    server = grpc.aio.server(options=options)
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(inference, server)
    adapters_pb2_grpc.add_AdapterServiceServicer_to_server(adapters, server)
    fleet_pb2_grpc.add_FleetServiceServicer_to_server(fleet, server)

    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for service in SERVICES:
        await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    listed = [*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(listed, server)

    server.add_insecure_port(address)
    await server.start()
    try:
        yield
    finally:
        await checks.enter_graceful_shutdown()
        await server.stop(drain_s)
