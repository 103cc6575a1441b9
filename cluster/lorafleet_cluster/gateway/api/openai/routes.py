"""OpenAI's routes: completions, chat completions and the list of models."""

from dataclasses import dataclass
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lorafleet_cluster.gateway.access.auth import Authenticator
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_cluster.gateway.api.dialect import Dialect, Renderer, authorization_of
from lorafleet_cluster.gateway.api.errors import error_reply
from lorafleet_cluster.gateway.api.openai.requests import Body, ChatBody, CompletionBody
from lorafleet_cluster.gateway.api.openai.responses import ChatRenderer, CompletionRenderer
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_cluster.gateway.inference.pipeline import InferencePipeline
from lorafleet_cluster.gateway.request import InferenceRequest, Json
from lorafleet_store.database import iter_pages
from lorafleet_store.records import Version
from lorafleet_store.tenants.api_keys import Grant


def _parse(
    body_type: type[Body], renderer_type: type[CompletionRenderer], text: bytes, request_id: str
) -> tuple[InferenceRequest, Renderer]:
    body = body_type.model_validate_json(text)
    request = body.to_request()
    return request, renderer_type(request, request_id, body.stream_options.include_usage)


DIALECTS = (
    Dialect("/v1/completions", partial(_parse, CompletionBody, CompletionRenderer), error_reply),
    Dialect("/v1/chat/completions", partial(_parse, ChatBody, ChatRenderer), error_reply),
)


def openai_routes(pipeline: InferencePipeline) -> list[Route]:
    models = _ModelRoutes(pipeline.auth, pipeline.resolver)
    return [
        *(dialect.route(pipeline) for dialect in DIALECTS),
        Route("/v1/models", models.list_models),
        Route("/v1/models/{name:path}", models.get_model),  # a base's id has a slash
    ]


@dataclass(frozen=True)
class _ModelRoutes:
    auth: Authenticator
    resolver: ModelResolver

    async def list_models(self, request: Request) -> Response:
        with sanitize_errors():
            grant = await self._grant(request)
            adapters = [
                _adapter_entry(adapter.name, adapter.current)
                async for adapter in iter_pages(partial(self.resolver.adapters, grant))
                if adapter.current
            ]
        bases = [] if grant.adapter else list(map(_base_entry, self.resolver.sources))
        return JSONResponse({"object": "list", "data": bases + adapters})

    async def get_model(self, request: Request) -> Response:
        if not (name := request.path_params["name"]):
            return await self.list_models(request)
        with sanitize_errors():
            grant = await self._grant(request)
            grant.check_use(name)
            version = (await self.resolver.resolve(grant.tenant, name)).version
        return JSONResponse(_adapter_entry(name, version) if version else _base_entry(name))

    async def _grant(self, request: Request) -> Grant:
        return await self.auth.grant(authorization_of(request), "infer")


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
