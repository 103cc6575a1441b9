"""A small gRPC server on loopback that speaks the contract and does as each test tells it."""

# ruff: noqa: N802  (gRPC names the methods)

import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf import any_pb2, empty_pb2
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

import lorafleet
from lorafleet.v1 import (
    adapters_pb2,
    adapters_pb2_grpc,
    fleet_pb2,
    fleet_pb2_grpc,
    inference_pb2,
    inference_pb2_grpc,
)


class ScriptedFleet(fleet_pb2_grpc.FleetServiceServicer, adapters_pb2_grpc.AdapterServiceServicer):
    def __init__(self):
        self.address = None
        self.parts = [
            inference_pb2.Generation(text="Ahoy"),
            inference_pb2.Generation(text="!", finish_reason=inference_pb2.FINISH_REASON_STOP),
        ]
        self.names = []
        self.warnings = []
        self.fleet_status = fleet_pb2.FleetStatus()
        self.refusal = None  # (status code, reason or None, message)
        self.hangs = False
        self.requests = []
        self.headers = {}
        self.chunks = []
        self.call_began = threading.Event()
        self.call_ended = threading.Event()

    def _begin(self, request, context):
        self.requests.append(request)
        self.headers = dict(context.invocation_metadata())
        if not context.add_callback(self.call_ended.set):
            self.call_ended.set()
        self.call_began.set()
        if self.refusal:
            code, reason, message = self.refusal
            status = status_pb2.Status(code=code.value[0], message=message)
            if reason:
                detail = any_pb2.Any()
                detail.Pack(error_details_pb2.ErrorInfo(reason=reason))
                status.details.append(detail)
            context.abort_with_status(rpc_status.to_status(status))

    def _hang_if_told(self, context):
        while self.hangs and context.is_active():
            time.sleep(0.01)

    def Generate(self, request, context):
        self._begin(request, context)
        self._hang_if_told(context)
        return inference_pb2.GenerateResponse(generations=self.parts[-1:])

    def StreamGenerate(self, request, context):
        self._begin(request, context)
        yield from self.parts
        self._hang_if_told(context)

    def PushAdapter(self, messages, context):
        header = next(messages).header
        self._begin(header, context)
        for message in messages:
            self.chunks.append(message.chunk)
        self._hang_if_told(context)
        return adapters_pb2.Version(name=header.name, number=1, warnings=self.warnings)

    def GetPush(self, request, context):
        self._begin(request, context)
        return adapters_pb2.Push(name=request.name, state="STATE_FAILED", error="truncated")

    def GetAdapter(self, request, context):
        self._begin(request, context)
        version = adapters_pb2.Version(name=request.name, number=3, create_time={"seconds": 60})
        return adapters_pb2.Adapter(name=request.name, current=version, versions=[version])

    def ListAdapters(self, request, context):
        self._begin(request, context)
        start = int(request.page_token or 0)
        return adapters_pb2.ListAdaptersResponse(
            adapters=[adapters_pb2.Adapter(name=name) for name in self.names[start : start + 2]],
            next_page_token=str(start + 2) if start + 2 < len(self.names) else "",
        )

    def DeleteAdapter(self, request, context):
        self._begin(request, context)
        self.names.remove(request.name)
        return empty_pb2.Empty()

    def GetFleetStatus(self, request, context):
        self._begin(request, context)
        return self.fleet_status


@pytest.fixture(autouse=True)
def no_ambient_fleet(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data-home"))
    monkeypatch.delenv("LORAFLEET_ADDRESS", raising=False)
    monkeypatch.delenv("LORAFLEET_API_KEY", raising=False)


@pytest.fixture
def scripted(no_ambient_fleet, monkeypatch):
    """A running ScriptedFleet, which LORAFLEET_ADDRESS points at."""
    fleet = ScriptedFleet()
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads)
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(fleet, server)
        adapters_pb2_grpc.add_AdapterServiceServicer_to_server(fleet, server)
        fleet_pb2_grpc.add_FleetServiceServicer_to_server(fleet, server)
        fleet.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        monkeypatch.setenv("LORAFLEET_ADDRESS", fleet.address)
        server.start()
        yield fleet
        server.stop(None).wait()


@pytest.fixture
def client(scripted):
    with lorafleet.Client(timeout=30) as client:
        yield client


@pytest.fixture
def dead_address():
    """A port that is ours, and that refuses every connection."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def folder(tmp_path):
    """A trainer's output, with weights of two and a half chunks."""
    folder = tmp_path / "adapter"
    folder.mkdir()
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_bytes(random.Random(0).randbytes(5 << 19))
    (folder / "optimizer.pt").write_text("large")
    return folder
