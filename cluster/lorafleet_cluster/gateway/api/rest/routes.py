"""Gives each management verb a method and a path."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from lorafleet.errors import LorafleetError
from lorafleet_cluster.gateway.api.rest.endpoint import JSON, Endpoint
from lorafleet_cluster.gateway.api.rest.openapi import describe
from lorafleet_cluster.gateway.api.rest.transfers import PullEndpoint, PushEndpoint
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_cluster.gateway.management import adapters, fleet, tenants
from lorafleet_cluster.gateway.management.verbs import ManagementContext

logger = logging.getLogger(__name__)

ENDPOINTS = (
    Endpoint("GET", "/v1/adapters", adapters.list_adapters),
    Endpoint("GET", "/v1/adapters/{name}", adapters.get_adapter),
    Endpoint("DELETE", "/v1/adapters/{name}", adapters.delete_adapter),
    PushEndpoint("POST", "/v1/adapters/{name}/versions", adapters.push_adapter),
    Endpoint("DELETE", "/v1/adapters/{name}/versions/{number}", adapters.delete_version),
    Endpoint("GET", "/v1/adapters/{name}/push", adapters.get_push),
    Endpoint("POST", "/v1/adapters/{name}/merge", adapters.merge_adapters),
    Endpoint("POST", "/v1/adapters/{name}/prune", adapters.prune_versions),
    Endpoint("PUT", "/v1/adapters/{name}/retention", adapters.set_retention),
    PullEndpoint("GET", "/v1/adapters/{model}/files", adapters.pull_adapter),
    Endpoint("POST", "/v1/adapters/{model}/warm", adapters.warm_adapter),
    Endpoint("PUT", "/v1/adapters/{model}/keep-warm", fleet.keep_warm),
    Endpoint("PUT", "/v1/aliases/{alias}", adapters.set_alias),
    Endpoint("DELETE", "/v1/aliases/{alias}", adapters.delete_alias),
    Endpoint("POST", "/v1/aliases/{alias}/rollback", adapters.roll_back_alias),
    Endpoint("GET", "/v1/tenants", tenants.list_tenants),
    Endpoint("POST", "/v1/tenants", tenants.create_tenant),
    Endpoint("GET", "/v1/tenants/{name}", tenants.get_tenant),
    Endpoint("PATCH", "/v1/tenants/{name}", tenants.update_tenant),
    Endpoint("DELETE", "/v1/tenants/{name}", tenants.delete_tenant),
    Endpoint("GET", "/v1/keys", tenants.list_keys),
    Endpoint("POST", "/v1/keys", tenants.create_key),
    Endpoint("DELETE", "/v1/keys/{id}", tenants.revoke_key),
    Endpoint("GET", "/v1/usage", tenants.list_usage),
    Endpoint("GET", "/v1/audit", tenants.list_audit_events),
    Endpoint("GET", "/v1/bases", fleet.list_bases),
    Endpoint("GET", "/v1/status", fleet.get_fleet_status),
    Endpoint("POST", "/v1/replicas/{replica}/cordon", fleet.cordon_replica),
)


def rest_routes(context: ManagementContext) -> list[Route]:
    """Returns a route for each path, and one for their description, which needs no key."""
    return [*mount(context, ENDPOINTS), Route("/openapi.json", _send_document)]


def mount(context: ManagementContext, endpoints: Iterable[Endpoint]) -> list[Route]:
    """Returns a route for each of the endpoints' paths."""
    paths: dict[str, dict[str, Endpoint]] = {}
    for endpoint in endpoints:
        paths.setdefault(endpoint.path, {})[endpoint.method] = endpoint
    return [
        Route(path, _Resource(context, each), methods=list(each)) for path, each in paths.items()
    ]


@dataclass(frozen=True)
class _Resource:
    """Serves one path. It checks the key before anything of the request is read."""

    context: ManagementContext
    endpoints: dict[str, Endpoint]  # by method

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, has_begun = Request(scope, receive), False
        endpoint = self.endpoints["GET" if request.method == "HEAD" else request.method]

        async def send_and_note(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            with sanitize_errors():
                key = request.headers.get("authorization")
                caller = await endpoint.verb.authenticate(self.context, key)
                await endpoint.respond(self.context, caller, request, send_and_note)
        except LorafleetError as error:
            if not has_begun:
                raise
            # The server cuts a reply that is left unfinished, which tells the client.
            logger.warning("The reply to %s was cut short: %s", endpoint.verb.name, error)


async def _send_document(request: Request) -> Response:
    return Response(_document(), media_type=JSON)


@cache
def _document() -> bytes:
    return to_json(describe(ENDPOINTS))
