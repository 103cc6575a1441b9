"""A small gRPC server on loopback that speaks the contract and does as each test tells it."""

# ruff: noqa: N802  (gRPC names the methods)

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.protobuf import empty_pb2, message_factory
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from lorafleet.v1 import adapters_pb2, batches_pb2, fleet_pb2, inference_pb2, tenants_pb2

METHODS = {
    f"/{service.full_name}/{method.name}": method
    for module in (adapters_pb2, batches_pb2, fleet_pb2, inference_pb2, tenants_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class ScriptedFleet(grpc.GenericRpcHandler):
    """An RPC with no method here answers from `replies`, or else with an empty message."""

    def __init__(self):
        self.address = None
        self.parts = [
            inference_pb2.Generation(text="Ahoy"),
            inference_pb2.Generation(text="!", finish_reason=inference_pb2.FINISH_REASON_STOP),
        ]
        self.names = []
        self.aliases = []  # of each adapter in a listing
        self.warnings = []
        self.fleet_status = fleet_pb2.FleetStatus()
        version = {"name": "a", "number": 3, "create_time": {"seconds": 60}}
        # An RPC's name -> the fields of its reply, or a list with those of each page.
        self.replies = {"GetAdapter": {"name": "a", "current": version, "versions": [version]}}
        self.refusal = None  # (status code, reason or None, message, *more details)
        self.refuses = lambda request: True  # which requests get the refusal
        self.hangs = False
        self.requests = []
        self.headers = {}
        self.chunks = []
        self.call_began = threading.Event()
        self.call_ended = threading.Event()

    def service(self, details):
        method = METHODS[details.method]
        request, reply = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )

        def canned(request, context):
            self._begin(request, context)
            fields = self.replies.get(method.name, {})
            if isinstance(fields, list):
                page = int(request.page_token or 0)
                token = str(page + 1) if page + 1 < len(fields) else ""
                return reply(**fields[page], next_page_token=token)
            return iter([reply(**fields)]) if method.server_streaming else reply(**fields)

        ends = (
            "stream" if each else "unary"
            for each in (method.client_streaming, method.server_streaming)
        )
        handler = getattr(grpc, f"{'_'.join(ends)}_rpc_method_handler")
        return handler(
            getattr(self, method.name, canned), request.FromString, reply.SerializeToString
        )

    def _begin(self, request, context):
        self.requests.append(request)
        self.headers = dict(context.invocation_metadata())
        if not context.add_callback(self.call_ended.set):
            self.call_ended.set()
        self.call_began.set()
        if self.refusal and self.refuses(request):
            code, reason, message, *details = self.refusal
            status = status_pb2.Status(code=code.value[0], message=message)
            if reason:
                details.append(error_details_pb2.ErrorInfo(reason=reason))
            for detail in details:
                status.details.add().Pack(detail)
            context.abort_with_status(rpc_status.to_status(status))

    def _hang_if_told(self, context):
        while self.hangs and context.is_active():
            time.sleep(0.01)

    def Generate(self, request, context):
        self._begin(request, context)
        self._hang_if_told(context)
        return inference_pb2.GenerateResponse(
            generations=[part for part in self.parts if part.finish_reason]
        )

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

    def UploadFile(self, messages, context):
        self._begin(next(messages).header, context)
        self.chunks += [message.chunk for message in messages]
        return batches_pb2.File(id="file-1")

    def GetPush(self, request, context):
        self._begin(request, context)
        return adapters_pb2.Push(name=request.name, state="STATE_FAILED", error="truncated")

    def ListAdapters(self, request, context):
        self._begin(request, context)
        start = int(request.page_token or 0)
        return adapters_pb2.ListAdaptersResponse(
            adapters=[
                {"name": name, "aliases": self.aliases} for name in self.names[start : start + 2]
            ],
            next_page_token=str(start + 2) if start + 2 < len(self.names) else "",
        )

    def DeleteAdapter(self, request, context):
        self._begin(request, context)
        self.names.remove(request.name)
        return empty_pb2.Empty()

    def GetFleetStatus(self, request, context):
        self._begin(request, context)
        return self.fleet_status


@contextmanager
def serving(credentials=None):
    fleet = ScriptedFleet()
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads, [fleet])
        if credentials:
            port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        fleet.address = f"127.0.0.1:{port}"
        server.start()
        try:
            yield fleet
        finally:
            server.stop(None).wait()
