"""Serves the console's page, and the JSON routes that it calls.

Those routes are no public API, and may change with the page. Where a management verb does the job,
they call it, so its permission checks hold for the page too.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import to_jsonable_python
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lorafleet.errors import DeadlineExceededError, InvalidRequestError
from lorafleet.types import Adapter, Alias, UsageRow
from lorafleet_cluster.gateway.access.auth import RequiredAccess
from lorafleet_cluster.gateway.api.console.activity import load_chart
from lorafleet_cluster.gateway.api.console.reports import PlacementMap, usage_report
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_cluster.gateway.management.adapters import (
    SeenAlias,
    get_adapter,
    list_adapters,
    roll_back_alias,
)
from lorafleet_cluster.gateway.management.fleet import list_bases
from lorafleet_cluster.gateway.management.tenants import list_usage
from lorafleet_cluster.gateway.management.verbs import Arguments, ManagementContext, Result, Verb
from lorafleet_cluster.gateway.request import Json
from lorafleet_store.database import Page, PageRequest
from lorafleet_store.fleet.activity import STEPS_S, Activity
from lorafleet_store.tenants.api_keys import SCOPES, Grant

STATIC_FOLDER = Path(__file__).with_name("static")
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # the browser then refuses to parse any text as markup
)
HEADERS = {
    "content-security-policy": "; ".join(CONTENT_SECURITY_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}
PAGE_SIZE = 25
SEARCH_BATCH_SIZE = 200


@dataclass(frozen=True)
class Console:
    management: ManagementContext
    placement: PlacementMap
    activity: Activity

    def routes(self) -> list[Route]:
        return [
            _json_route("GET", "key", self._key),
            _json_route("GET", "placement", self._placement),
            _json_route("GET", "load", self._load),
            _json_route("GET", "requests", self._requests),
            _json_route("GET", "usage", self._usage),
            _json_route("GET", "adapters", self._adapters),
            _json_route("GET", "adapters/{name:path}", self._adapter),
            _json_route("POST", "rollback/{name:path}", self._roll_back),
            *file_routes(),
        ]

    async def _key(self, request: Request) -> Json:
        grant = await self._grant(request, *SCOPES)
        bases = await self._call(request, list_bases)
        about = grant.model_dump(mode="json", include={"tenant", "scopes", "adapter", "label"})
        return about | {"is_operator": grant.is_operator, "bases": [base.id for base in bases]}

    async def _placement(self, request: Request) -> Json:
        search = request.query_params.get("search", "")
        return {"pools": await self.placement.pools(await self._visible_tenant(request), search)}

    async def _load(self, request: Request) -> Json:
        tenant, step = await self._visible_tenant(request), request.query_params.get("step", "5")
        if step not in map(str, STEPS_S):
            raise InvalidRequestError(f"The steps are {STEPS_S} seconds.", param="step")
        return load_chart(*await self.activity.steps(tenant, int(step)), int(step))

    async def _requests(self, request: Request) -> Json:
        return {"requests": await self.activity.requests(await self._visible_tenant(request))}

    async def _usage(self, request: Request) -> Json:
        async def read(start: datetime, end: datetime, page: PageRequest) -> Page[UsageRow]:
            if await request.is_disconnected():  # a long period may have a thousand pages
                raise DeadlineExceededError("The page left before its usage was added up.")
            return await self._call(request, list_usage, tenant, start, end, page.size, page.token)

        tenant = request.query_params.get("tenant", "")
        return await usage_report(read, request.query_params.get("period", "day"))

    async def _adapters(self, request: Request) -> Json:
        """Returns a page of the adapters after the name `after` whose names contain `search`."""
        search, after = (request.query_params.get(name, "") for name in ("search", "after"))
        size = SEARCH_BATCH_SIZE if search else PAGE_SIZE + 1
        found: list[Adapter] = []
        while True:
            page = await self._call(request, list_adapters, size, after)
            found += [each for each in page.items if search.lower() in each.name.lower()]
            if len(found) > PAGE_SIZE or not (after := page.next_token):
                return {"adapters": found[:PAGE_SIZE], "has_more": len(found) > PAGE_SIZE}

    async def _adapter(self, request: Request) -> Adapter:
        return await self._call(request, get_adapter, request.path_params["name"])

    async def _roll_back(self, request: Request) -> Alias:
        text = request.query_params.get("expected")
        try:
            expected = SeenAlias.model_validate_json(text) if text else None
        except ValidationError:
            raise InvalidRequestError("The page sent an unreadable Alias. Reload it.") from None
        return await self._call(request, roll_back_alias, request.path_params["name"], expected)

    async def _call(
        self,
        request: Request,
        verb: Verb[Arguments, Awaitable[Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Calls a management verb with the request's key."""
        caller = await verb.authenticate(self.management, request.headers.get("authorization"))
        return await verb(self.management, caller, *args, **kwargs)

    async def _visible_tenant(self, request: Request) -> str | None:
        """Returns whose activity the key may see, or None for all. It needs what usage needs."""
        grant = await self._grant(request, *list_usage.scopes)
        return None if grant.is_operator else grant.target_tenant("")

    async def _grant(self, request: Request, *any_of: RequiredAccess) -> Grant:
        return await self.management.auth.grant(request.headers.get("authorization"), *any_of)


def _json_route(method: str, path: str, handler: Callable[[Request], Awaitable[object]]) -> Route:
    async def respond(request: Request) -> Response:
        with sanitize_errors():
            return JSONResponse(to_jsonable_python(await handler(request)), headers=HEADERS)

    return Route(f"/console/api/{path}", respond, methods=[method])


def file_routes() -> list[Route]:
    """Returns a route for each static file, so that no request's path reaches the file system.

    The files hold no data, so they need no key.
    """
    files = {
        f"/console/{file.name}": file
        for file in STATIC_FOLDER.iterdir()
        if file.suffix in MEDIA_TYPES
    }
    files["/console"] = files.pop("/console/index.html")
    return [_file_route(path, file) for path, file in files.items()]


def _file_route(path: str, file: Path) -> Route:
    content = file.read_bytes()

    async def send(request: Request) -> Response:
        return Response(content, headers=HEADERS, media_type=MEDIA_TYPES[file.suffix])

    return Route(path, send)
