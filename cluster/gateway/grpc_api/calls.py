"""What every RPC shares: a key on the way in, and a rich status on the way out."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any, TypeAlias

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from adapter_store.keys import Grant
from cluster.gateway.auth import Authenticator, Need
from cluster.gateway.failures import for_the_caller
from lorafleet.errors import LorafleetError

Context: TypeAlias = grpc.aio.ServicerContext[Any, Any]

MAX_MESSAGE_BYTES = 1500  # a status travels in metadata, which clients drop beyond 8 KiB


@asynccontextmanager
async def granted(auth: Authenticator, context: Context, *any_of: Need) -> AsyncIterator[Grant]:
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    try:
        with for_the_caller():
            yield await auth.grant(metadata.get("authorization"), *any_of)
    except LorafleetError as error:
        rich = rpc_status.to_status(_status(error))
        await context.abort(rich.code, rich.details, rich.trailing_metadata)


def _status(error: LorafleetError) -> status_pb2.Status:
    message = _shortened(str(error))
    status = status_pb2.Status(code=grpc.StatusCode[error.grpc_code].value[0], message=message)
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain="lorafleet")
    if error.param:
        info.metadata["param"] = _shortened(error.param[:100])
    if error.quota:
        info.metadata["quota"] = error.quota
    status.details.add().Pack(info)
    if error.retry_after is not None:
        delay = timedelta(seconds=error.retry_after)
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=delay))
    return status


def _shortened(text: str) -> str:
    return text.encode(errors="replace")[:MAX_MESSAGE_BYTES].decode(errors="ignore")
