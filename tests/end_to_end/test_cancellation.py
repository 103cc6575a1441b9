"""However a caller leaves, the engine stops working for it."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import lorafleet
from tests.fleet import wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture(autouse=True)
def ends_early(fleet):
    fleet.wait_until_idle()
    before = fleet.total("output_tokens")
    yield
    wait_until(lambda: fleet.total("output_tokens") > before)
    fleet.wait_until_idle()
    assert fleet.total("output_tokens") - before < ENDLESS["max_tokens"]
    assert fleet.total("kv_pages_used") == 0


def test_a_closed_stream(client):
    parts = client.model("support").stream_complete([5], **ENDLESS)
    next(parts)
    parts.close()


def test_a_deadline(client):
    with pytest.raises(lorafleet.DeadlineExceededError):
        client.model("support").complete([5], timeout=2, **ENDLESS)


def test_a_stop_string(client):
    assert (
        client.model("support").complete([5], stop="e", seed=0, **ENDLESS).finish_reason == "stop"
    )


def send(fleet, stream):
    body = json.dumps({"model": "support", "prompt": [5], "stream": stream, **ENDLESS})
    connection = socket.create_connection(("127.0.0.1", fleet.http_port))
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nhost: fleet\r\nauthorization: Bearer {fleet.key}\r\n"
        f"content-length: {len(body)}\r\n\r\n{body}".encode()
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_http_connection(fleet, stream):
    with send(fleet, stream):
        wait_until(lambda: fleet.total("running_requests"))


def test_many_streams_dropped_at_every_stage(fleet):
    def drop(index):
        with send(fleet, stream=True) as connection:
            for _ in range(index % 4):
                connection.recv(4096)

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(drop, range(400)))
    assert "Internal error" not in fleet.log.read_text()
