import asyncio

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from lorafleet.v1.fleet_pb2 import ListBasesRequest
from lorafleet.v1.fleet_pb2_grpc import FleetServiceStub
from lorafleet_cluster.gateway.api.grpc.server import serve_grpc
from tests.cluster.gateway.api.test_drain import configuration, grpc_channel, mock_services

pytestmark = pytest.mark.slow


async def test_a_quiet_call_outlasts_its_clients_keepalive_pings():
    """By default, gRPC hangs up at the fourth."""

    async def hang(*_):
        await asyncio.Future()

    config, services = (
        configuration(connection_age_s=60, drain_s=1),
        mock_services(**{"management.auth.authenticate": hang}),
    )
    pinging = {"grpc.keepalive_time_ms": 1000, "grpc.http2.max_pings_without_data": 0}
    async with serve_grpc(config, services, False), grpc_channel(config, pinging) as channel:
        call = FleetServiceStub(channel).ListBases(ListBasesRequest(), timeout=6)
        assert await call.code() == grpc.StatusCode.DEADLINE_EXCEEDED


async def test_no_call_of_a_burst_is_cancelled():
    config = configuration(connection_age_s=60)
    async with serve_grpc(config, mock_services(), False), grpc_channel(config) as channel:
        check = HealthStub(channel).Check
        replies = await asyncio.gather(*(check(HealthCheckRequest()) for _ in range(3500)))
    assert {reply.status for reply in replies} == {HealthCheckResponse.SERVING}
