"""Serves the console's page, and the JSON routes that it calls."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TypeVar, cast

from google.protobuf.json_format import MessageToDict, Parse, ParseError
from google.protobuf.message import Message
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lorafleet.errors import DeadlineExceededError, InvalidRequestError
from lorafleet.v1 import adapters_pb2, fleet_pb2, tenants_pb2
from lorafleet_cluster.gateway.access.auth import Authenticator, Need
from lorafleet_cluster.gateway.api.console import activity as load
from lorafleet_cluster.gateway.api.console import reports
from lorafleet_cluster.gateway.api.console.reports import PlacementMap
from lorafleet_cluster.gateway.api.grpc.calls import Context
from lorafleet_cluster.gateway.api.grpc.server import GrpcServices
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_cluster.gateway.request import Json
from lorafleet_store.fleet.activity import STEPS_S, Activity
from lorafleet_store.tenants.api_keys import SCOPES, Grant

# Serves the page. Its files hold no data, so they need no key.


FOLDER = Path(__file__).with_name("static")
TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # the browser then refuses to parse any text as markup
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


def file_routes() -> list[Route]:
    """One for each file, so that no request's path ever reaches the file system."""
    files = {f"/console/{file.name}": file for file in FOLDER.iterdir() if file.suffix in TYPES}
    files["/console"] = files.pop("/console/index.html")
    return [_file_route(path, file) for path, file in files.items()]


def _file_route(path: str, file: Path) -> Route:
    content = file.read_bytes()

    async def send(request: Request) -> Response:
        return Response(content, headers=HEADERS, media_type=TYPES[file.suffix])

    return Route(path, send)


# Calls the gRPC services in this process, so that their rules of access hold for the page.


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


# The routes that the page calls. They are no public API, and may change with it.


PAGE_SIZE = 25
SEARCHED_AT_ONCE = 200


@dataclass(frozen=True)
class Console:
    auth: Authenticator
    services: GrpcServices
    placement: PlacementMap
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
        return await reports.add_up(read, query.get("tenant", ""), query.get("period", "day"))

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
        return None if grant.is_operator else grant.target_tenant("")

    async def _grant(self, request: Request, *any_of: Need) -> Grant:
        return await self.auth.grant(request.headers.get("authorization"), *any_of)


def _route(verb: str, path: str, answer: Callable[[Request], Awaitable[Json]]) -> Route:
    async def respond(request: Request) -> Response:
        with sanitize_errors():
            return JSONResponse(await answer(request), headers=HEADERS)

    return Route(f"/console/api/{path}", respond, methods=[verb])
