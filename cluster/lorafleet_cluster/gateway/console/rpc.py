"""Calls the gRPC services in this process, so that their rules of access hold for the page."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn, TypeVar, cast

from google.protobuf.json_format import MessageToDict, Parse, ParseError
from google.protobuf.message import Message
from starlette.requests import Request

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.grpc_api.calls import Context
from lorafleet_cluster.gateway.request import Json

In = TypeVar("In", bound=Message)
Out = TypeVar("Out", bound=Message)


@dataclass(frozen=True)
class _Caller:
    """As much of a call's context as `granted` uses."""

    request: Request

    def invocation_metadata(self) -> list[tuple[str, str]]:
        return [("authorization", self.request.headers.get("authorization", ""))]

    async def abort(self, *status: object) -> NoReturn:
        raise  # the error that is being handled, which HTTP reports in its own shape


async def call(rpc: Callable[[In, Context], Awaitable[Out]], message: In, request: Request) -> Out:
    return await rpc(message, cast(Context, _Caller(request)))


def as_json(message: Message) -> Json:
    return MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def read_json(text: str, into: Message) -> None:
    """Fills in a message from what `as_json` made of one."""
    into.SetInParent()  # even if it is empty
    try:
        Parse(text, into)
    except ParseError:
        raise InvalidRequestError(
            f"The page sent an unreadable {into.DESCRIPTOR.name}. Reload it."
        ) from None
