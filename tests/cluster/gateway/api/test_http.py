import asyncio
import logging
from contextlib import closing
from logging.handlers import BufferingHandler, MemoryHandler

import pytest
from starlette.responses import Response

from lorafleet_cluster.gateway.api.http import serve_http
from tests.cluster.gateway.api.test_drain import bare_app, configuration, http_client


@pytest.fixture
async def echoing():
    async def echo(request):
        return Response(await request.body())

    app, config = bare_app(), configuration()
    app.add_route("/", echo, methods=["POST"])
    async with serve_http(config, app, is_shared=False):
        yield config


@pytest.mark.slow
async def test_an_offer_of_http2_does_not_cost_a_request_its_body(echoing):
    offer = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "AAEAAEAA",
    }
    async with http_client(echoing) as http:
        for _ in range(2):
            assert (await http.post("/", content="Hi", headers=offer)).text == "Hi"


@pytest.mark.slow
async def test_headers_without_end_are_not_kept(echoing):
    reader, writer = await asyncio.open_connection("127.0.0.1", echoing.http_port)
    writer.write(b"POST / HTTP/1.1\r\nhost: " + b"a" * 100_000)
    with closing(writer):
        assert b" 400 " in await asyncio.wait_for(reader.readline(), 20)


async def test_it_leaves_serves_log_handlers_working():
    file = BufferingHandler(capacity=10)
    handler = MemoryHandler(capacity=1, target=file)
    async with serve_http(configuration(), bare_app(), is_shared=False):
        handler.handle(logging.makeLogRecord({"msg": "heard", "levelno": logging.WARNING}))
    assert ([record.msg for record in file.buffer], handler.buffer) == (["heard"], [])
