"""What every RPC shares: a key on the way in, and a rich status on the way out."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from adapter_store.tenants import Grant, Scope
from cluster.gateway.auth import Authenticator
from cluster.gateway.failures import for_the_caller
from lorafleet.errors import LorafleetError

Context: TypeAlias = grpc.aio.ServicerContext[Any, Any]

MAX_MESSAGE_BYTES = 1500  # a status travels in metadata, which clients drop beyond 8 KiB


@asynccontextmanager
async def call(auth: Authenticator, context: Context, scope: Scope) -> AsyncIterator[str]:
    """Gives the caller's tenant."""
    async with granted(auth, context, scope) as grant:
        yield grant.tenant


@asynccontextmanager
async def granted(auth: Authenticator, context: Context, scope: Scope) -> AsyncIterator[Grant]:
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    try:
        with for_the_caller():
            yield await auth.grant(metadata.get("authorization"), scope)
    except LorafleetError as error:
        status = status_pb2.Status(
            code=grpc.StatusCode[error.grpc_code].value[0],
            message=str(error).encode(errors="replace")[:MAX_MESSAGE_BYTES].decode(errors="ignore"),
        )
        info = error_details_pb2.ErrorInfo(reason=error.reason, domain="lorafleet")
        status.details.add().Pack(info)
        rich = rpc_status.to_status(status)
        await context.abort(rich.code, rich.details, rich.trailing_metadata)
