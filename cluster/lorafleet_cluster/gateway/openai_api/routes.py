"""The HTTP routes."""

from collections.abc import Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from lorafleet.errors import LorafleetError
from lorafleet_cluster.gateway.failures import for_the_caller
from lorafleet_cluster.gateway.lookup.auth import Authenticator
from lorafleet_cluster.gateway.lookup.directory import Directory
from lorafleet_cluster.gateway.openai_api.errors import error_response, no_route_response
from lorafleet_cluster.gateway.openai_api.request_ids import RequestIds
from lorafleet_cluster.gateway.readiness import Readiness
from lorafleet_cluster.gateway.request import Json
from lorafleet_store.keys import Grant
from lorafleet_store.paging import every
from lorafleet_store.records import Version


class OpenAiApi:
    def __init__(
        self,
        auth: Authenticator,
        directory: Directory,
        other_routes: Sequence[BaseRoute],
        readiness: Readiness,
    ) -> None:
        self._auth = auth
        self._directory = directory
        self._readiness = readiness
        self.app = Starlette(
            routes=[
                *other_routes,
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._model),  # a base's id has a slash
                Route("/healthz", self._healthz),
                Route("/health", self._healthz),  # vLLM's name for it, which load tools try first
                Route("/readyz", self._readyz),
            ],
            middleware=[Middleware(RequestIds)],
            exception_handlers={LorafleetError: error_response, HTTPException: no_route_response},
        )
        self.app.state.readiness = readiness  # for the server to fail as it stops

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
        if reason := self._readiness.why_not_ready():
            return PlainTextResponse(f"{reason}\n", status_code=503)
        return PlainTextResponse("ready\n")

    async def _grant(self, request: Request) -> Grant:
        return await self._auth.grant(request.headers.get("authorization"), "infer")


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
