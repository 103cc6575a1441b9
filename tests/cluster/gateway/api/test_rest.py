"""How REST mounts the verbs, and what it does when a transfer goes wrong on the wire."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

from lorafleet.errors import CorruptDataError, InvalidRequestError
from lorafleet_cluster.gateway.api.openai.batches import BATCH_ENDPOINTS
from lorafleet_cluster.gateway.api.rest.routes import ENDPOINTS
from lorafleet_cluster.gateway.management import adapters, batches, fleet, tenants, upload
from lorafleet_cluster.gateway.management.arguments import MAX_VALUES
from lorafleet_cluster.gateway.management.pull import AdapterPuller
from lorafleet_cluster.gateway.management.verbs import Verb
from lorafleet_deployments.intake import sources
from tests.cluster.gateway.scripted import KEY, running_gateway

CHUNKED = "transfer-encoding: chunked"
CHUNK = b"400\r\n" + bytes(1024) + b"\r\n"


@pytest.fixture
async def gateway(store, tmp_path):
    async with running_gateway(store, tmp_path) as gateway:
        yield gateway


@asynccontextmanager
async def pushing(gateway, header, start=b""):
    """Begins a push that never ends, and gives what reads the error that it gets."""

    async def answer():
        async with asyncio.timeout(60):
            return (await reader.readuntil(b"}}")).decode()

    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.http_port)
    lines = ["POST /v1/adapters/a/versions HTTP/1.1", "host: a", f"authorization: Bearer {KEY}"]
    writer.write("\r\n".join([*lines, header, "", ""]).encode() + start)
    try:
        yield answer
    finally:
        writer.close()


def test_every_verb_has_one_endpoint():
    modules = (adapters, batches, fleet, tenants)
    verbs = [v.name for module in modules for v in vars(module).values() if isinstance(v, Verb)]
    assert sorted(verbs) == sorted(endpoint.verb.name for endpoint in ENDPOINTS + BATCH_ENDPOINTS)


async def test_too_many_values_are_refused_before_each_is_checked(gateway):
    many = MAX_VALUES + 1
    async with gateway.http() as http:
        for path, body in {
            "/v1/adapters/a/merge": {"adapters": [{}] * many},
            "/v1/adapters/a/versions": {"accept": [1] * many},
            "/v1/tenants": {"settings": dict.fromkeys(map(str, range(many)))},
        }.items():
            assert "over 8,192 values" in (await http.post(path, json=body)).text
    async with gateway.client() as client:
        with pytest.raises(InvalidRequestError, match="over 8,192 values"):
            await client.tenant("default").create_key(["infer"] * many)


async def test_an_upload_that_is_too_large_is_refused_before_it_is_sent(gateway):
    async with pushing(gateway, f"content-length: {5 << 30}\r\nexpect: 100-continue") as answer:
        said = await answer()
    assert said.startswith("HTTP/1.1 400")
    assert "the limits are" in said


async def test_an_upload_of_unknown_size_is_stopped_at_the_limit(gateway, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 2000)
    async with pushing(gateway, CHUNKED, 2 * CHUNK) as answer:
        assert "the limits are" in await answer()


async def test_an_upload_of_unknown_size_is_stopped_at_the_quota(gateway, monkeypatch):
    monkeypatch.setattr(upload, "DECLARE_EVERY_BYTES", 1024)
    async with gateway.client() as client:
        await client.tenant("default").update(quotas={"stored_bytes": 2000})
    async with pushing(gateway, CHUNKED, 2 * CHUNK) as answer:
        assert '"quota":"stored_bytes"' in await answer()


@pytest.mark.parametrize("header", [CHUNKED, "content-length: 1000000"])
async def test_an_upload_that_stalls_is_told_so(gateway, monkeypatch, header):
    monkeypatch.setattr(upload, "IDLE_S", 0.2)
    async with pushing(gateway, header, CHUNK) as answer:
        assert "upload stalled" in await answer()


async def test_a_pull_that_fails_midway_does_not_look_whole(gateway, monkeypatch):
    async def failing(*_):
        yield "adapter_model.safetensors", b"a part"
        raise CorruptDataError("The rest is damaged.")

    monkeypatch.setattr(AdapterPuller, "pull", failing)
    async with gateway.http() as http:
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
            await http.get("/v1/adapters/a/files")
