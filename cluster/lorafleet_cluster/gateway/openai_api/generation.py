"""The two routes that generate."""

import asyncio
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.inference import Inference
from lorafleet_cluster.gateway.lookup.auth import Authenticator
from lorafleet_cluster.gateway.lookup.permit import Permit
from lorafleet_cluster.gateway.observing.observer import Observer
from lorafleet_cluster.gateway.openai_api.bodies import Body, ChatBody, CompletionBody
from lorafleet_cluster.gateway.openai_api.responding import AnswerResponse
from lorafleet_cluster.gateway.request import CLIENT_PATIENCE_S, MAX_BODY_BYTES, Order
from lorafleet_cluster.validation import checking_a_request

BODIES: dict[str, type[Body]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
}


def generation_routes(auth: Authenticator, inference: Inference, observer: Observer) -> list[Route]:
    return [
        Route(path, Generation(kind, auth, inference, observer), methods=["POST"])
        for path, kind in BODIES.items()
    ]


@dataclass(frozen=True)
class Generation:
    """An application rather than a handler, so that the watch lasts until the response has gone."""

    kind: type[Body]
    auth: Authenticator
    inference: Inference
    observer: Observer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        traceparent = request.headers.get("traceparent", "")
        with self.observer.watching(scope["request_id"], traceparent) as watch:
            permit = await self.auth.permit(request.headers.get("authorization"), "infer")
            watch.note_tenant(permit.grant.tenant)
            with permit.enforced():
                body, order = await self._read(request, permit, watch.id)
                generating = await self.inference.start(permit, order, watch)
            await AnswerResponse(body, generating, watch.note_failure)(scope, receive, send)

    async def _read(self, request: Request, permit: Permit, request_id: str) -> tuple[Body, Order]:
        def parse() -> tuple[Body, Order]:
            with checking_a_request():
                body = self.kind.model_validate_json(text)
                return body, body.to_order(request_id)

        text = await _read_body(request)
        return await self.inference.processors.parse(permit.share, len(text), parse)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_PATIENCE_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise InvalidRequestError(
                        f"The body is over {MAX_BODY_BYTES:,} bytes. Shorten it."
                    )
    except TimeoutError:
        raise InvalidRequestError(
            f"The body took over {CLIENT_PATIENCE_S} s to arrive. Send it all at once."
        ) from None
    except ClientDisconnect:
        raise InvalidRequestError("The connection closed before the body ended.") from None
    return bytes(body)
