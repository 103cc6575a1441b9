"""gRPC's health check and `/readyz` agree."""

from contextlib import AsyncExitStack

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from lorafleet_cluster.gateway.api.grpc.server import SERVICES
from lorafleet_store.fleet.load import ReplicaLimits
from lorafleet_store.fleet.placement import PlacementLease, ReplicaStats
from tests.cluster.gateway.api.test_drain import grpc_channel
from tests.cluster.gateway.scripted import running_gateway

pytestmark = pytest.mark.slow

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


async def test_every_check_follows_the_replicas(store, tmp_path):
    requests = [HealthCheckRequest(service=name) for name in ("", *SERVICES)]
    async with running_gateway(store, tmp_path) as gateway, AsyncExitStack() as stack:
        http = await stack.enter_async_context(gateway.http())
        health = HealthStub(await stack.enter_async_context(grpc_channel(gateway)))
        watches = [health.Watch(request, timeout=30) for request in requests]
        for names, status, code in [
            (["r1"], SERVING, 200),
            ([], NOT_SERVING, 503),
            (["r2"], SERVING, 200),
        ]:
            gateway.replicas.names[:] = names
            await PlacementLease(store, "c", "r2").renew({}, ReplicaStats(ReplicaLimits(8, 8, 100)))
            assert {(await watch.read()).status for watch in watches} == {status}
            assert {(await health.Check(request)).status for request in requests} == {status}
            assert (await http.get("/readyz")).status_code == code

        unknown = HealthCheckRequest(service="other")
        assert await health.Check(unknown).code() == grpc.StatusCode.NOT_FOUND
        assert (await health.Watch(unknown).read()).status == HealthCheckResponse.SERVICE_UNKNOWN
