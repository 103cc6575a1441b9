"""What every RPC shares: reading its metadata, writing its stream, and ending in a rich status."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any, TypeAlias

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from lorafleet.errors import DeadlineExceededError, LorafleetError
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_cluster.gateway.request import CLIENT_TIMEOUT_S

Context: TypeAlias = grpc.aio.ServicerContext[Any, Any]

FIRST_WRITE_GRACE_S = 0.5
MAX_STATUS_BYTES = 1500  # a status travels in metadata, which clients drop beyond 8 KiB


def header(context: Context, name: str) -> str:
    """Returns a value of the call's metadata, or an empty string."""
    return str(dict(context.invocation_metadata() or ()).get(name, ""))


@asynccontextmanager
async def errors_as_status(context: Context) -> AsyncIterator[None]:
    """Ends the call with a status that has the error's reason, parameter and delay."""
    try:
        with sanitize_errors():
            yield
    except LorafleetError as error:
        rich = rpc_status.to_status(_status(error))
        await context.abort(rich.code, rich.details, rich.trailing_metadata)


async def write_all(context: Context, messages: AsyncIterator[object]) -> None:
    """Writes a stream. Its headers wait for the first message, so clients can retry a refusal."""
    write = _write_first
    async for message in messages:
        await write(context, message)
        write = _write


async def _write_first(context: Context, message: object) -> None:
    """Writes the headers and the first message, and outlasts a cancellation for a moment.

    The message has been billed. And if the headers were cut short, gRPC would send them again with
    the status, which then never arrives.
    """

    async def write() -> None:
        await context.send_initial_metadata(())
        await _write(context, message)

    writing = asyncio.create_task(write())
    try:
        await asyncio.shield(writing)
    except asyncio.CancelledError:
        with suppress(Exception):  # the caller may have left
            await asyncio.wait_for(writing, FIRST_WRITE_GRACE_S)
        raise


async def _write(context: Context, message: object) -> None:
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_S):
            await context.write(message)
    except TimeoutError:
        raise DeadlineExceededError(
            f"The client read nothing for {CLIENT_TIMEOUT_S} s. Read streams as they come."
        ) from None


def _status(error: LorafleetError) -> status_pb2.Status:
    message = _truncate(str(error))
    status = status_pb2.Status(code=grpc.StatusCode[error.grpc_code].value[0], message=message)
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain="lorafleet")
    if error.param:
        info.metadata["param"] = _truncate(error.param[:100])
    if error.quota:
        info.metadata["quota"] = error.quota
    status.details.add().Pack(info)
    if error.retry_after is not None:
        delay = timedelta(seconds=error.retry_after)
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=delay))
    return status


def _truncate(text: str) -> str:
    return text.encode(errors="replace")[:MAX_STATUS_BYTES].decode(errors="ignore")
