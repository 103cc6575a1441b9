"""The gateway's deployment as it starts and stops, before scripted replicas."""

import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial
from unittest.mock import Mock

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from lorafleet.errors import ConfigurationError, UnavailableError
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.gateway import deployment
from lorafleet_cluster.gateway.access.metering import UsageMeter
from lorafleet_cluster.gateway.api.port_claims import PortOwner, claim_port
from lorafleet_deployments.config import Storage
from lorafleet_store.archive.usage import UsageArchive
from lorafleet_store.database import iter_pages
from lorafleet_store.tenants.api_keys import hash_key
from tests.cluster.gateway import scripted
from tests.cluster.gateway.api.test_drain import grpc_channel
from tests.cluster.gateway.scripted import KEY, running_gateway, until
from tests.fleet import free_ports

pytestmark = pytest.mark.slow

PORTS = ("grpc_port", "http_port", "metrics_port")
ENDLESS = 90_000  # tokens


class Gateway(deployment.Gateway):
    """Serve awaits the constructor and the destructor, which Python alone does not."""

    leave = deployment.Gateway.__del__

    def __del__(self):
        pass


@pytest.fixture
async def deployed(store, redis_url, tmp_path, monkeypatch):
    async with running_gateway(store, tmp_path) as earlier:  # which fills the catalog
        replicas = earlier.replicas
    monkeypatch.setattr(deployment, "PoolHandle", lambda handle: handle)
    monkeypatch.setattr(deployment.logs, "configure", Mock())
    monkeypatch.setattr(deployment, "DRAIN_POLL_S", 0.2)
    monkeypatch.setattr("lorafleet_deployments.runtime.identity.cluster_id", lambda: "c")
    monkeypatch.setattr("lorafleet_deployments.runtime.identity.replica_id", lambda: "g")
    monkeypatch.setattr(replicas, "generate", partial(paced, replicas.generate))
    storage = Storage(redis_url, str(tmp_path / "blobs"), {}, tmp_path)

    @asynccontextmanager
    async def deployed(ports=None, **settings):
        ports = ports or dict(zip(PORTS, free_ports(3), strict=True))
        bases = [{"model": "b", "pools": [{"name": "p"}]}]
        config = FleetConfig(bases=bases, gateway=settings, **ports)
        gateway = Gateway.__new__(Gateway)
        try:
            await gateway.__init__(config, storage, hash_key(KEY), None, {"p": replicas}, True)
            outside = scripted.Gateway(store, None, replicas, (config.grpc_port, config.http_port))
            async with outside.http() as http, outside.client() as client:
                while (await http.get("/readyz")).is_error:
                    pass
                yield gateway, outside, http, client
        finally:
            await gateway.leave()

    return deployed


async def paced(generate, *arguments, **options):
    async for reply in generate(*arguments, **options):
        yield reply
        await asyncio.sleep(0.002)


async def stream_by_http(http, max_tokens, delivered):
    body = {"model": "b", "prompt": "Hi", "max_tokens": max_tokens, "stream": True}
    async with http.stream("POST", "/v1/completions", json=body) as reply:
        async for line in reply.aiter_lines():
            if line.startswith('data: {"error"'):
                raise UnavailableError(line)
            if line.startswith('data: {"id"'):
                delivered["http"] += len(json.loads(line[6:])["choices"][0]["text"])


async def stream_by_grpc(client, max_tokens, delivered):
    async for part in client.model("b").stream_complete("Hi", max_tokens=max_tokens):
        delivered["grpc"] += len(part.token_ids)


def streams(http, client, max_tokens, delivered):
    both = (
        stream_by_http(http, max_tokens, delivered),
        stream_by_grpc(client, max_tokens, delivered),
    )
    return asyncio.gather(*both, return_exceptions=True)


async def billed(store):
    rows = iter_pages(partial(UsageArchive(store, None).page, None, None, None))
    return sum([counts["output_tokens"] async for _, counts in rows])


async def test_a_drain_refuses_new_work_and_finishes_and_bills_the_rest(deployed, store):
    delivered = Counter()
    async with deployed() as (gateway, outside, http, client), grpc_channel(outside) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        assert (await watch.read()).status == HealthCheckResponse.SERVING
        outside.replicas.go.clear()
        running = streams(http, client, 50, delivered)
        await until(lambda: outside.replicas.num_running == 2)

        assert not await gateway.drain()
        assert (await watch.read()).status == HealthCheckResponse.NOT_SERVING
        paths = ("/readyz", "/healthz", "/v1/models")
        assert [(await http.get(path)).status_code for path in paths] == [503, 200, 503]
        with pytest.raises(UnavailableError, match="is stopping"):
            await client.model("b").complete("Hi")

        outside.replicas.go.set()
        async with asyncio.timeout(30):  # the watch and the idle connections hold nothing up
            while not await gateway.drain():
                pass
            await gateway.stop()
        assert await running == [None, None]
        assert (delivered.total(), await billed(store)) == (100, 100)


async def test_a_drain_waits_for_a_push_whose_caller_has_left(deployed, monkeypatch):
    has_ended = asyncio.Event()
    monkeypatch.setattr(
        "lorafleet_cluster.gateway.management.push.AdapterPusher.drain",
        lambda _: has_ended.wait(),
    )
    async with deployed() as (gateway, *_):
        assert not await gateway.drain()
        has_ended.set()
        while not await gateway.drain():
            pass
        await gateway.stop()


@pytest.mark.parametrize("ending", ["stop", "leave"])
async def test_streams_that_are_cut_have_ended_before_the_last_flush(
    deployed, store, monkeypatch, ending
):
    async def close_and_count(meter):
        running_at_the_flush.append(outside.replicas.num_running)
        await close(meter)

    delivered, running_at_the_flush, close = Counter(), [], UsageMeter.close
    monkeypatch.setattr(UsageMeter, "close", close_and_count)
    async with deployed(notice_s=0.01, drain_s=1) as (gateway, outside, http, client):
        running = streams(http, client, ENDLESS, delivered)
        await until(lambda: delivered["http"] and delivered["grpc"])
        await getattr(gateway, ending)()
        assert running_at_the_flush == [0]
        assert all("is stopping" in str(each) for each in await running)
        assert delivered.total() <= await billed(store)


@pytest.mark.parametrize("ending", ["stop", "leave"])
async def test_a_whole_answer_that_is_cut_is_not_billed(deployed, store, ending):
    async with deployed(notice_s=0.01, drain_s=1) as (gateway, outside, http, client):
        running = asyncio.gather(
            http.post(
                "/v1/completions", json={"model": "b", "prompt": "Hi", "max_tokens": ENDLESS}
            ),
            client.model("b").complete("Hi", max_tokens=ENDLESS),
            return_exceptions=True,
        )
        await until(lambda: outside.replicas.num_running == 2)
        await client.model("b").complete("Hi", max_tokens=5)  # by when they have tokens too
        await getattr(gateway, ending)()
        reply, error = await running
        assert (reply.status_code, type(error), await billed(store)) == (503, UnavailableError, 5)


@pytest.mark.parametrize("setting", PORTS)
async def test_another_fleets_port_is_refused(deployed, setting):
    ports = dict(zip(PORTS, free_ports(3), strict=True))
    async with claim_port("127.0.0.1", ports[setting], "", PortOwner("theirs", "theirs"), True):
        with pytest.raises(ConfigurationError, match=f"another fleet.*`{setting}`"):
            async with deployed(ports, notice_s=0.01, drain_s=1):
                pass
