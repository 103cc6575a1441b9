"""Mounts the management verbs as AdapterService, BatchService, FleetService and TenantService.

Each RPC calls the verb of the same name in its service's module, so `RollBackAlias` calls
`management.adapters.roll_back_alias`. Only those that stream files have code here.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any, get_args

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from lorafleet.errors import InvalidRequestError
from lorafleet.types import PullFormat
from lorafleet.v1 import adapters_pb2, batches_pb2, fleet_pb2, tenants_pb2
from lorafleet_cluster.gateway.api.grpc.calls import Context, errors_as_status, header, write_all
from lorafleet_cluster.gateway.api.grpc.convert import reply_fields, request_fields, snake_case
from lorafleet_cluster.gateway.management import adapters, batches, fleet, tenants
from lorafleet_cluster.gateway.management.push_request import PushRequest
from lorafleet_cluster.gateway.management.upload import receive_header
from lorafleet_cluster.gateway.management.verbs import ManagementContext, Verb

SERVICE_MODULES = (
    (adapters_pb2.DESCRIPTOR.services_by_name["AdapterService"], adapters),
    (batches_pb2.DESCRIPTOR.services_by_name["BatchService"], batches),
    (fleet_pb2.DESCRIPTOR.services_by_name["FleetService"], fleet),
    (tenants_pb2.DESCRIPTOR.services_by_name["TenantService"], tenants),
)


def add_management_services(server: grpc.aio.Server, context: ManagementContext) -> None:
    """Mounts every RPC of these services. One that has no verb fails the gateway's start."""
    for service, module in SERVICE_MODULES:
        handlers = {
            rpc.name: _handler(context, rpc, getattr(module, snake_case(rpc.name)))
            for rpc in service.methods
        }
        generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
        server.add_generic_rpc_handlers([generic])


def _handler(context: ManagementContext, rpc: Any, verb: Verb[..., Any]) -> Any:
    request_type, reply_type = GetMessageClass(rpc.input_type), GetMessageClass(rpc.output_type)
    codec: tuple[Any, Any] = (request_type.FromString, reply_type.SerializeToString)
    match rpc.name:
        case "PushAdapter":
            return grpc.stream_unary_rpc_method_handler(partial(_push, context), *codec)
        case "PullAdapter":
            return grpc.unary_stream_rpc_method_handler(partial(_pull, context), *codec)
        case "UploadFile":
            return grpc.stream_unary_rpc_method_handler(partial(_upload, context), *codec)
        case "DownloadFile":
            return grpc.unary_stream_rpc_method_handler(partial(_download, context), *codec)
    return grpc.unary_unary_rpc_method_handler(partial(_unary, context, verb, reply_type), *codec)


async def _unary(
    context: ManagementContext,
    verb: Verb[..., Any],
    reply_type: type[Message],
    request: Message,
    call: Context,
) -> Message:
    async with errors_as_status(call):
        caller = await verb.authenticate(context, header(call, "authorization"))
        result = await verb(context, caller, **verb.parse_arguments(request_fields(request)))
        return reply_type(**reply_fields(reply_type.DESCRIPTOR, result))


async def _push(
    context: ManagementContext,
    messages: AsyncIterator[adapters_pb2.PushAdapterRequest],
    call: Context,
) -> adapters_pb2.Version:
    async with errors_as_status(call):
        caller = await adapters.push_adapter.authenticate(context, header(call, "authorization"))
        with caller.cancel_on_revoke():
            first = await receive_header(messages) or adapters_pb2.PushAdapterRequest()
        request = PushRequest.model_validate(request_fields(first.header))
        chunks = (message.chunk async for message in messages)
        version = await adapters.push_adapter(context, caller, request, chunks)
        return adapters_pb2.Version(**reply_fields(adapters_pb2.Version.DESCRIPTOR, version))


async def _pull(
    context: ManagementContext, request: adapters_pb2.PullAdapterRequest, call: Context
) -> None:
    async with errors_as_status(call):
        caller = await adapters.pull_adapter.authenticate(context, header(call, "authorization"))
        format = request_fields(request).get("format", "peft")
        if format not in get_args(PullFormat):
            raise InvalidRequestError("This fleet does not know that format. Choose another.")
        async with aclosing(adapters.pull_adapter(context, caller, request.model, format)) as files:
            with caller.cancel_on_revoke():
                reply = adapters_pb2.PullAdapterResponse
                await write_all(call, (reply(path=path, chunk=data) async for path, data in files))


async def _upload(
    context: ManagementContext,
    messages: AsyncIterator[batches_pb2.UploadFileRequest],
    call: Context,
) -> batches_pb2.File:
    async with errors_as_status(call):
        caller = await batches.upload_file.authenticate(context, header(call, "authorization"))
        with caller.cancel_on_revoke():
            first = await receive_header(messages)
        if not first or not first.HasField("header"):
            raise InvalidRequestError("Begin an upload with its header.")
        fields = request_fields(first.header)
        file = await batches.upload_file(context, caller, chunks=_until_end(messages), **fields)
        return batches_pb2.File(**reply_fields(batches_pb2.File.DESCRIPTOR, file))


async def _until_end(
    messages: AsyncIterator[batches_pb2.UploadFileRequest],
) -> AsyncIterator[bytes]:
    """Yields a file's chunks. A cancelled stream may seem to end, so only `end` counts."""
    async for message in messages:
        if message.HasField("end"):
            return
        yield message.chunk
    raise InvalidRequestError("The upload stopped before its `end`, so nothing was stored.")


async def _download(
    context: ManagementContext, request: batches_pb2.DownloadFileRequest, call: Context
) -> None:
    async with errors_as_status(call):
        caller = await batches.download_file.authenticate(context, header(call, "authorization"))
        async with aclosing(batches.download_file(context, caller, request.id)) as chunks:
            with caller.cancel_on_revoke():
                reply = batches_pb2.DownloadFileResponse
                await write_all(call, (reply(chunk=chunk) async for chunk in chunks))
