"""The routes that the page calls. They are no public API, and may change with it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lorafleet.errors import DeadlineExceededError, InvalidRequestError
from lorafleet.v1 import adapters_pb2, fleet_pb2, tenants_pb2
from lorafleet_cluster.gateway.console import load, usage
from lorafleet_cluster.gateway.console.files import HEADERS, file_routes
from lorafleet_cluster.gateway.console.placement import Placement
from lorafleet_cluster.gateway.console.rpc import as_json, call, read_json
from lorafleet_cluster.gateway.failures import for_the_caller
from lorafleet_cluster.gateway.grpc_api.server import Services
from lorafleet_cluster.gateway.lookup.auth import Authenticator, Need
from lorafleet_cluster.gateway.request import Json
from lorafleet_store.activity import STEPS_S, Activity
from lorafleet_store.keys import SCOPES, Grant

PAGE_SIZE = 25
SEARCHED_AT_ONCE = 200


@dataclass(frozen=True)
class Console:
    auth: Authenticator
    services: Services
    placement: Placement
    activity: Activity

    def routes(self) -> list[Route]:
        return [
            _route("GET", "key", self._key),
            _route("GET", "placement", self._placement),
            _route("GET", "load", self._load),
            _route("GET", "requests", self._requests),
            _route("GET", "usage", self._usage),
            _route("GET", "adapters", self._adapters),
            _route("GET", "adapters/{name:path}", self._adapter),
            _route("POST", "rollback/{name:path}", self._roll_back),
            *file_routes(),
        ]

    async def _key(self, request: Request) -> Json:
        grant = await self._grant(request, *SCOPES)
        listed = await call(self.services.fleet.ListBases, fleet_pb2.ListBasesRequest(), request)
        about = grant.model_dump(mode="json", include={"tenant", "scopes", "adapter", "label"})
        return about | {"is_operator": grant.is_operator, "bases": [b.id for b in listed.bases]}

    async def _placement(self, request: Request) -> Json:
        search = request.query_params.get("search", "")
        return {"pools": await self.placement.pools(await self._whose(request), search)}

    async def _load(self, request: Request) -> Json:
        tenant, step = await self._whose(request), request.query_params.get("step", "5")
        if step not in map(str, STEPS_S):
            raise InvalidRequestError(f"The steps are {STEPS_S} seconds.", param="step")
        return load.chart(*await self.activity.steps(tenant, int(step)), int(step))

    async def _requests(self, request: Request) -> Json:
        return {"requests": await self.activity.requests(await self._whose(request))}

    async def _usage(self, request: Request) -> Json:
        async def read(wanted: tenants_pb2.ListUsageRequest) -> tenants_pb2.ListUsageResponse:
            if await request.is_disconnected():  # a long period may have a thousand pages
                raise DeadlineExceededError("The page left before its usage was added up.")
            return await call(self.services.tenants.ListUsage, wanted, request)

        query = request.query_params
        return await usage.add_up(read, query.get("tenant", ""), query.get("period", "day"))

    async def _adapters(self, request: Request) -> Json:
        """A page of those after the name `after` that have `search` in their names."""
        search, after = (request.query_params.get(name, "") for name in ("search", "after"))
        size = SEARCHED_AT_ONCE if search else PAGE_SIZE + 1
        found: list[adapters_pb2.Adapter] = []
        while True:
            wanted = adapters_pb2.ListAdaptersRequest(page_size=size, page_token=after)
            page = await call(self.services.adapters.ListAdapters, wanted, request)
            found += [each for each in page.adapters if search.lower() in each.name.lower()]
            if len(found) > PAGE_SIZE or not (after := page.next_page_token):
                shown = found[:PAGE_SIZE]
                return {"adapters": list(map(as_json, shown)), "has_more": shown != found}

    async def _adapter(self, request: Request) -> Json:
        wanted = adapters_pb2.GetAdapterRequest(name=request.path_params["name"])
        return as_json(await call(self.services.adapters.GetAdapter, wanted, request))

    async def _roll_back(self, request: Request) -> Json:
        wanted = adapters_pb2.RollBackAliasRequest(alias=request.path_params["name"])
        if expected := request.query_params.get("expected"):
            read_json(expected, wanted.expected)
        return as_json(await call(self.services.adapters.RollBackAlias, wanted, request))

    async def _whose(self, request: Request) -> str | None:
        """Activity is for the keys that may read usage. None is everybody's."""
        grant = await self._grant(request, "manage", "admin")
        return None if grant.is_operator else grant.reach("")

    async def _grant(self, request: Request, *any_of: Need) -> Grant:
        return await self.auth.grant(request.headers.get("authorization"), *any_of)


def _route(verb: str, path: str, answer: Callable[[Request], Awaitable[Json]]) -> Route:
    async def respond(request: Request) -> Response:
        with for_the_caller():
            return JSONResponse(await answer(request), headers=HEADERS)

    return Route(f"/console/api/{path}", respond, methods=[verb])
