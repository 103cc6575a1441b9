"""Gives each HTTP request an id, and its response an `x-request-id` header."""

from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorafleet_cluster.gateway.request import new_request_id


@dataclass(frozen=True)
class RequestIds:
    """Never the client's own id, since replicas tell requests apart by it."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = new_request_id()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        await self.app({**scope, "request_id": request_id}, receive, send_with_id)
