"""The HTTP application and its server, which belong to no API dialect."""

import asyncio
import select
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorafleet.errors import LorafleetError
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.gateway.api.drain import (
    CLEAN_UP_S,
    LINGER_S,
    InFlightRequests,
    Readiness,
    drain_port,
    stopping_error,
)
from lorafleet_cluster.gateway.api.errors import error_response, no_route_response
from lorafleet_cluster.gateway.request import CLIENT_TIMEOUT_S, client_request_id, new_request_id

NEVER_REFUSED = ("/healthz", "/health", "/readyz", "/metrics")  # even by a stopping gateway
EXPOSED_HEADERS = ("x-request-id", "retry-after", "retry-after-ms", "x-should-retry")  # to scripts


def create_app(routes: Sequence[BaseRoute], readiness: Readiness) -> FastAPI:
    """Returns an application with these routes, and the liveness and readiness probes."""

    async def healthz(request: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def readyz(request: Request) -> Response:
        if reason := readiness.why_not_ready():
            return PlainTextResponse(f"{reason}\n", status_code=503)
        return PlainTextResponse("ready\n")

    app = FastAPI(
        openapi_url=None,  # which also leaves out /docs
        middleware=[Middleware(RequestIdMiddleware)],
        exception_handlers={LorafleetError: error_response, HTTPException: no_route_response},
    )
    # A plain `Route` skips FastAPI's parsing and dependencies, which generation must not pay for.
    app.router.routes += [
        *routes,
        Route("/healthz", healthz),
        Route("/health", healthz),  # vLLM's name for it, which load tools try first
        Route("/readyz", readyz),
    ]
    app.state.readiness = readiness  # for the server to fail as it stops
    return app


@asynccontextmanager
async def serve_http(
    fleet: FleetConfig, app: FastAPI, is_shared: bool
) -> AsyncIterator[InFlightRequests]:
    """Serves HTTP on the configured port. `is_shared` lets other gateways listen there too.

    On exit it drains the port, unless it is refusing requests already, and then ends them all.
    """
    address, tls = (fleet.gateway.host, fleet.http_port), fleet.tls
    in_flight = InFlightRequests(lambda: server.is_sending())
    server: EmbeddedServer = EmbeddedServer(
        _with_cors(DrainMiddleware(app, in_flight), fleet.gateway.cors_origins),
        timeout_keep_alive=75,  # above clients' and load balancers' own, so that they close first
        ssl_certfile=tls.cert_file if tls else None,
        ssl_keyfile=tls.key_file if tls else None,
    )
    config = server.config
    # Bound here, so that a port in use fails the start rather than a task in the background.
    with socket.create_server(address, backlog=config.backlog, reuse_port=is_shared) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # uvicorn would keep a connection, and what it has yet to send, until the client read it.
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):
            listener.setsockopt(socket.IPPROTO_TCP, option, int(1000 * CLIENT_TIMEOUT_S))
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield in_flight
        finally:
            if not in_flight.is_refusing:
                config.encoded_headers.append((b"connection", b"close"))
                left_s = await drain_port(fleet.http_port, fleet.gateway, app.state.readiness.fail)
                await in_flight.wait(left_s)
            await in_flight.fail()
            server.should_exit = True
            await asyncio.wait([running], timeout=LINGER_S)
            server.abort_connections()
            in_flight.cancel()
            await in_flight.wait(CLEAN_UP_S)
            server.force_exit = True
            await running


def _with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Lets pages from these origins call the API. They send a key, so cookies stay barred."""
    if not origins:
        return app
    return CORSMiddleware(
        app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=EXPOSED_HEADERS
    )


@dataclass(frozen=True)
class RequestIdMiddleware:
    """Gives each request an id, and its response an `x-request-id` header.

    The header repeats a client's own id. That never replaces ours, by which replicas tell
    requests apart.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = new_request_id()
        clients_id = client_request_id(Headers(scope=scope).get("x-request-id", ""))
        header = (b"x-request-id", (clients_id or request_id).encode())

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], header]
            await send(message)

        ids = {"request_id": request_id, "client_request_id": clients_id}
        await self.app({**scope, **ids}, receive, send_with_id)


@dataclass(frozen=True)
class DrainMiddleware:
    """Counts the requests in flight, or refuses new ones while the gateway stops."""

    app: ASGIApp
    in_flight: InFlightRequests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in NEVER_REFUSED or self.in_flight.admit():
            with suppress(asyncio.CancelledError):  # or uvicorn logs each cut as a crash
                await self.app(scope, receive, send)
        else:
            response = await error_response(Request(scope), stopping_error())
            response.headers["connection"] = "close"
            await RequestIdMiddleware(response)(scope, receive, send)


class EmbeddedServer(uvicorn.Server):
    """A uvicorn server that runs inside a Ray worker, on its event loop."""

    def __init__(self, app: ASGIApp, **settings: Any) -> None:
        config = uvicorn.Config(
            app,
            # httptools takes headers of any size, and drops the body of a request that offers to
            # upgrade to HTTP/2, as Java's client does.
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,  # its own would close Serve's log file, whose lines then pile up
            log_level="warning",
            **settings,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # this process and its signals are Ray's

    def is_sending(self) -> bool:
        """Returns whether a client has yet to make room for the rest of a reply."""
        sockets, count = select.poll(), 0
        for connection in self.server_state.connections:
            if connection.transport.get_write_buffer_size():
                return True
            # Under TLS the buffer is in a transport that is hidden, so a full socket must tell.
            if (each := connection.transport.get_extra_info("socket")) and each.fileno() >= 0:
                sockets.register(each.fileno(), select.POLLOUT)
                count += 1
        return len(sockets.poll(0)) < count

    def abort_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
