"""The HTTP routes."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from adapter_store.catalog import Catalog
from cluster.gateway.auth import Authenticator
from cluster.gateway.directory import Directory
from cluster.gateway.failures import for_the_caller
from cluster.gateway.inference import Generating, Inference
from cluster.gateway.openai_api.bodies import Body, ChatBody, CompletionBody
from cluster.gateway.openai_api.replies import Json, Replies, error_reply
from cluster.gateway.request import MAX_BODY_BYTES
from cluster.validation import checking_a_request
from lorafleet.errors import InvalidRequestError, LorafleetError
from lorafleet.v1.inference_pb2 import Generation


class OpenAiApi:
    def __init__(
        self,
        auth: Authenticator,
        directory: Directory,
        catalog: Catalog,
        inference: Inference,
        is_ready: Callable[[], bool],
    ) -> None:
        self._auth = auth
        self._directory = directory
        self._catalog = catalog
        self._inference = inference
        self._is_ready = is_ready
        self.app = Starlette(
            routes=[
                Route("/v1/completions", self._completions, methods=["POST"]),
                Route("/v1/chat/completions", self._chat, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/healthz", self._healthz),
                Route("/readyz", self._readyz),
            ],
            exception_handlers={LorafleetError: _error_response},
        )

    async def _completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody)

    async def _chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody)

    async def _generate(self, request: Request, kind: type[CompletionBody | ChatBody]) -> Response:
        with for_the_caller():
            grant = await self._auth.grant(request.headers.get("authorization"), "infer")
            with checking_a_request():
                body = kind.model_validate_json(await _read_body(request))
            prompt, options = body.to_prompt(), body.to_options()
            generating = await self._inference.start(grant, body.model, prompt, options)
            return await _while_connected(request, _respond(body, generating))

    async def _models(self, request: Request) -> Response:
        with for_the_caller():
            grant = await self._auth.grant(request.headers.get("authorization"), "infer")
            versions = await self._catalog.current_versions(grant.tenant)
        bases = [
            {"id": base_id, "object": "model", "created": 0, "owned_by": "lorafleet"}
            for base_id in self._directory.sources
        ]
        adapters = [
            {
                "id": version.name,
                "object": "model",
                "created": int(version.created.timestamp()),
                "owned_by": grant.tenant,
                "parent": version.content.base,
            }
            for version in versions
        ]
        return JSONResponse({"object": "list", "data": bases + adapters})

    async def _healthz(self, request: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def _readyz(self, request: Request) -> Response:
        if self._is_ready():
            return PlainTextResponse("ready\n")
        return PlainTextResponse("no replica is running\n", status_code=503)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise InvalidRequestError(f"The body is over {MAX_BODY_BYTES:,} bytes. Shorten it.")
    except ClientDisconnect:
        raise InvalidRequestError("The connection closed before the body ended.") from None
    return bytes(body)


async def _while_connected(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Starlette notices a lost client only once a stream has begun."""
    responding = asyncio.create_task(work)
    disconnected = asyncio.ensure_future(request.receive())  # the body has been read
    try:
        await asyncio.wait([responding, disconnected], return_when=asyncio.FIRST_COMPLETED)
        return responding.result() if responding.done() else Response(status_code=499)
    finally:
        responding.cancel()
        disconnected.cancel()


async def _respond(body: Body, generating: Generating) -> Response:
    replies = Replies(body, generating.prompt_ids)
    if not body.stream:
        return JSONResponse(replies.whole(await generating.whole()))

    async def events(part: Generation) -> AsyncIterator[str]:
        try:
            with for_the_caller():
                async with aclosing(generating.parts) as parts:
                    yield _event(replies.chunk(part))
                    async for part in parts:
                        yield _event(replies.chunk(part))
        except LorafleetError as error:
            yield _event(error_reply(error))
            return
        if body.stream_options.include_usage:
            yield _event(replies.usage_chunk(part))
        yield "data: [DONE]\n\n"

    first = await anext(generating.parts)  # until it comes, a failure can still set the status
    headers = {"cache-control": "no-cache"}
    return StreamingResponse(events(first), media_type="text/event-stream", headers=headers)


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


async def _error_response(request: Request, error: Exception) -> Response:
    assert isinstance(error, LorafleetError)
    headers = {"www-authenticate": "Bearer"} if error.http_status == 401 else None
    return JSONResponse(error_reply(error), error.http_status, headers)
