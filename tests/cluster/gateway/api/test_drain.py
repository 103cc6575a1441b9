"""A gateway's real sockets as it stops, with no other gateway on its ports."""

import asyncio
from contextlib import AsyncExitStack
from unittest.mock import Mock

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from starlette.responses import StreamingResponse

from lorafleet_cluster.config import FleetConfig, GatewayConfig
from lorafleet_cluster.gateway.api import drain
from lorafleet_cluster.gateway.api.drain import Readiness
from lorafleet_cluster.gateway.api.grpc.server import serve_grpc
from lorafleet_cluster.gateway.api.http import create_app, serve_http
from lorafleet_cluster.serve.app import gateway_placement
from tests.fleet import free_ports

pytestmark = pytest.mark.slow


def configuration(**gateway):
    grpc_port, http_port = free_ports(2)
    gateway = {"notice_s": 0.01, "connection_age_s": 0.1} | gateway
    return FleetConfig(
        bases=[{"model": "any"}], grpc_port=grpc_port, http_port=http_port, gateway=gateway
    )


async def started(server):
    stack = AsyncExitStack()
    await stack.enter_async_context(server)
    return stack


def http_client(config):
    return httpx.AsyncClient(base_url=f"http://127.0.0.1:{config.http_port}", trust_env=False)


def grpc_channel(config, options=None):
    options = [("grpc.enable_http_proxy", 0), *(options or {}).items()]
    return grpc.aio.insecure_channel(f"127.0.0.1:{config.grpc_port}", options)


def mock_services(readiness=None, **methods):
    return Mock(readiness=readiness or Readiness(lambda: None), **methods)


def bare_app():
    return create_app([], Readiness(lambda: None))


def app_with_a_stream(may_end):
    async def parts():
        yield "begun, "
        await may_end.wait()
        yield "ended"

    app = bare_app()
    app.add_route("/stream", lambda request: StreamingResponse(parts()))
    return app


async def test_readiness_fails_while_both_ports_still_answer(monkeypatch):
    async def held_in_notice(port, settings, warn):
        async def warn_and_hold():
            await warn()
            await warned.wait()
            await seen.wait()

        return await drain.drain_port(port, settings, warn_and_hold)

    for api in ("grpc.server", "http"):
        monkeypatch.setattr(f"lorafleet_cluster.gateway.api.{api}.drain_port", held_in_notice)
    config, warned, seen = configuration(), asyncio.Barrier(3), asyncio.Event()
    app = app_with_a_stream(seen)
    servers = [
        serve_grpc(config, mock_services(app.state.readiness), True),
        serve_http(config, app, True),
    ]
    stacks = [await started(server) for server in servers]

    async with http_client(config) as http, grpc_channel(config) as channel:

        async def checks():
            health = await HealthStub(channel).Check(HealthCheckRequest())
            codes = [(await http.get(path)).status_code for path in ("/readyz", "/healthz")]
            return health.status, codes

        assert await checks() == (HealthCheckResponse.SERVING, [200, 200])
        stopping = asyncio.gather(*(stack.aclose() for stack in stacks))
        await warned.wait()
        assert await checks() == (HealthCheckResponse.NOT_SERVING, [503, 200])
        seen.set()
    await stopping


async def test_a_kept_connection_outlives_the_listener_until_a_reply_closes_it():
    config, may_end = configuration(), asyncio.Event()
    stack = await started(serve_http(config, app_with_a_stream(may_end), True))
    async with http_client(config) as http:
        async with http.stream("GET", "/stream") as reply:
            stopping = asyncio.create_task(stack.aclose())
            with pytest.raises(httpx.TransportError):  # noqa: PT012
                while True:
                    await http.get("/healthz", headers={"connection": "close"})
            may_end.set()
            assert await reply.aread() == b"begun, ended"
        while (await http.get("/healthz")).headers.get("connection") != "close":
            pass
        await stopping


async def test_a_stream_that_never_ends_is_cut_after_drain_s():
    config = configuration(drain_s=1)
    stack = await started(serve_http(config, app_with_a_stream(asyncio.Event()), True))
    async with http_client(config) as http, http.stream("GET", "/stream") as reply:
        await stack.aclose()
        with pytest.raises(httpx.RemoteProtocolError):
            await reply.aread()


async def test_no_grpc_call_is_cancelled_as_the_server_stops():
    async def call_until_refused():
        try:
            while True:
                await check(HealthCheckRequest())
        except grpc.RpcError as error:
            return error.code()

    config = configuration()
    stack = await started(serve_grpc(config, mock_services(), True))
    async with grpc_channel(config) as channel:
        check = HealthStub(channel).Check
        await check(HealthCheckRequest())
        *codes, _ = await asyncio.gather(*(call_until_refused() for _ in range(16)), stack.aclose())
    assert set(codes) == {grpc.StatusCode.UNAVAILABLE}


@pytest.mark.parametrize(
    ("size", "running", "starts_first"),
    [
        ({}, 1, True),
        ({}, 2, True),
        ({"max_replicas": 3}, 1, True),
        ({"max_replicas": 3}, 3, False),
        ({"replicas": 2}, 1, False),
    ],
)
def test_a_successor_starts_first_unless_it_might_find_no_node(size, running, starts_first):
    options = gateway_placement(GatewayConfig(**size), running, is_local=False)
    assert ("max_surge_percent" in options) == starts_first
