"""A client that stalls on a real connection."""

import asyncio

import grpc
import pytest

from lorafleet.v1.adapters_pb2 import PushAdapterRequest, PushHeader
from lorafleet.v1.adapters_pb2_grpc import AdapterServiceStub
from lorafleet.v1.batches_pb2 import FileHeader, UploadFileRequest
from lorafleet.v1.batches_pb2_grpc import BatchServiceStub
from lorafleet_cluster.gateway.management import upload
from tests.cluster.gateway.scripted import KEY, running_gateway

HEADER = PushHeader(name="a", files=[{"path": "adapter.gguf", "size_bytes": 100}])
PUSH = [PushAdapterRequest(header=HEADER), PushAdapterRequest(chunk=b"a part")]
FILE = [UploadFileRequest(header=FileHeader(filename="rows")), UploadFileRequest(chunk=b"a part")]


@pytest.mark.parametrize(
    ("service", "method", "sent", "remedy"),
    [
        (AdapterServiceStub, "PushAdapter", [], "its header"),
        (AdapterServiceStub, "PushAdapter", PUSH, "from the hub"),
        (BatchServiceStub, "UploadFile", FILE, "smaller files"),
    ],
)
async def test_it_is_told_why_its_upload_has_ended(
    store, tmp_path, monkeypatch, service, method, sent, remedy
):
    async def stalling():
        for message in sent:
            yield message
        await asyncio.Future()

    monkeypatch.setattr(upload, "IDLE_S", 0.2)
    async with (
        running_gateway(store, tmp_path) as gateway,
        grpc.aio.insecure_channel(f"127.0.0.1:{gateway.grpc_port}") as channel,
    ):
        metadata = [("authorization", f"Bearer {KEY}")]
        with pytest.raises(grpc.aio.AioRpcError, match=f"upload stalled.*{remedy}") as ending:
            await getattr(service(channel), method)(stalling(), metadata=metadata)
    assert ending.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
