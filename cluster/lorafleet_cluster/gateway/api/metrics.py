"""The `/metrics` route: for an operator's key on the HTTP port, for anyone on `metrics_port`."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from prometheus_client import (
    CollectorRegistry,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from lorafleet_cluster.gateway.access.auth import Authenticator
from lorafleet_cluster.gateway.api.http import EmbeddedServer
from lorafleet_cluster.gateway.errors import sanitize_errors

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


def new_registry() -> CollectorRegistry:
    """Return a registry for one gateway, with its process's CPU and memory in it."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


def metrics_route(registry: CollectorRegistry, auth: Authenticator | None) -> Route:
    """Return the route that Prometheus scrapes. With `auth`, it needs an operator's key."""

    async def scrape(request: Request) -> Response:
        if auth:
            with sanitize_errors():
                await auth.grant(request.headers.get("authorization"), "operator")
        return Response(generate_latest(registry), media_type=TEXT_FORMAT)

    return Route("/metrics", scrape)


@asynccontextmanager
async def serving_metrics(
    host: str, port: int, registry: CollectorRegistry, is_shared: bool
) -> AsyncIterator[None]:
    """Serve `/metrics` on a port of its own during the block.

    It asks for no key, so it still answers when Redis is down and keys cannot be checked.
    """
    app = Starlette(routes=[metrics_route(registry, auth=None)])
    server = EmbeddedServer(app, timeout_graceful_shutdown=1)
    with socket.create_server((host, port), reuse_port=is_shared) as listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await running
