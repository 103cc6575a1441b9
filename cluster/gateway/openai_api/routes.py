"""The HTTP routes."""

import asyncio
from collections.abc import Callable
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from adapter_store.keys import Grant
from adapter_store.paging import every
from adapter_store.records import Version
from cluster.gateway.auth import Authenticator
from cluster.gateway.directory import Directory
from cluster.gateway.failures import for_the_caller
from cluster.gateway.inference import Inference
from cluster.gateway.openai_api.bodies import Body, ChatBody, CompletionBody
from cluster.gateway.openai_api.errors import error_response, no_route_response
from cluster.gateway.openai_api.request_ids import RequestIds
from cluster.gateway.openai_api.responding import AnswerResponse
from cluster.gateway.request import CLIENT_PATIENCE_S, MAX_BODY_BYTES, Json
from cluster.validation import checking_a_request
from lorafleet.errors import InvalidRequestError, LorafleetError


class OpenAiApi:
    def __init__(
        self,
        auth: Authenticator,
        directory: Directory,
        inference: Inference,
        why_not_ready: Callable[[], str | None],
    ) -> None:
        self._auth = auth
        self._directory = directory
        self._inference = inference
        self._why_not_ready = why_not_ready
        self.app = Starlette(
            routes=[
                Route("/v1/completions", self._completions, methods=["POST"]),
                Route("/v1/chat/completions", self._chat, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._model),  # a base's id has a slash
                Route("/healthz", self._healthz),
                Route("/health", self._healthz),  # vLLM's name for it, which load tools try first
                Route("/readyz", self._readyz),
            ],
            middleware=[Middleware(RequestIds)],
            exception_handlers={LorafleetError: error_response, HTTPException: no_route_response},
        )
        self.app.state.is_stopping = False

    async def _completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody)

    async def _chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody)

    async def _generate(self, request: Request, kind: type[Body]) -> Response:
        with for_the_caller():
            grant = await self._grant(request)
            with checking_a_request():
                body = kind.model_validate_json(await _read_body(request))
                order = body.to_order(request.scope["request_id"])
            return AnswerResponse(body, await self._inference.start(grant, order))

    async def _models(self, request: Request) -> Response:
        with for_the_caller():
            grant = await self._grant(request)
            adapters = [
                _adapter_entry(adapter.name, adapter.current)
                async for adapter in every(partial(self._directory.adapters, grant))
                if adapter.current
            ]
        bases = [] if grant.adapter else list(map(_base_entry, self._directory.sources))
        return JSONResponse({"object": "list", "data": bases + adapters})

    async def _model(self, request: Request) -> Response:
        if not (name := request.path_params["name"]):
            return await self._models(request)
        with for_the_caller():
            grant = await self._grant(request)
            grant.check_use(name)
            version = (await self._directory.resolve(grant.tenant, name)).version
        return JSONResponse(_adapter_entry(name, version) if version else _base_entry(name))

    async def _healthz(self, request: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def _readyz(self, request: Request) -> Response:
        if self.app.state.is_stopping:
            return PlainTextResponse("this gateway is stopping\n", status_code=503)
        if reason := self._why_not_ready():
            return PlainTextResponse(f"{reason}\n", status_code=503)
        return PlainTextResponse("ready\n")

    async def _grant(self, request: Request) -> Grant:
        return await self._auth.grant(request.headers.get("authorization"), "infer")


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


def _base_entry(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "lorafleet"}


def _adapter_entry(name: str, version: Version) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": int(version.created.timestamp()),
        "owned_by": version.content.tenant,
        "parent": version.content.base,
    }
