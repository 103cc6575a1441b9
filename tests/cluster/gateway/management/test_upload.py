"""A client that stalls on a real connection."""

import asyncio

import grpc
import pytest

from lorafleet.v1.adapters_pb2 import PushAdapterRequest, PushHeader
from lorafleet.v1.adapters_pb2_grpc import AdapterServiceStub
from lorafleet_cluster.gateway.management import upload
from tests.cluster.gateway.scripted import KEY, running_gateway

HEADER = PushHeader(name="a", files=[{"path": "adapter.gguf", "size_bytes": 100}])
MESSAGES = [PushAdapterRequest(header=HEADER), PushAdapterRequest(chunk=b"a part")]


@pytest.mark.parametrize("num_sent", [0, 2])
async def test_it_is_told_why_its_push_has_ended(store, tmp_path, monkeypatch, num_sent):
    async def stalling():
        for message in MESSAGES[:num_sent]:
            yield message
        await asyncio.Future()

    monkeypatch.setattr(upload, "IDLE_S", 0.2)
    async with (
        running_gateway(store, tmp_path) as gateway,
        grpc.aio.insecure_channel(f"127.0.0.1:{gateway.grpc_port}") as channel,
    ):
        metadata = [("authorization", f"Bearer {KEY}")]
        with pytest.raises(grpc.aio.AioRpcError, match="upload stalled") as ending:
            await AdapterServiceStub(channel).PushAdapter(stalling(), metadata=metadata)
    assert ending.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
