"""The gateway's own HTTP socket."""

import asyncio
import select
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.gateway.in_flight import CLEAN_UP_S, LINGER_S, InFlight, refusal
from lorafleet_cluster.gateway.leaving import leave
from lorafleet_cluster.gateway.openai_api.errors import error_response
from lorafleet_cluster.gateway.openai_api.request_ids import RequestIds
from lorafleet_cluster.gateway.request import CLIENT_PATIENCE_S

NEVER_REFUSED = ("/healthz", "/health", "/readyz", "/metrics")


class EmbeddedServer(uvicorn.Server):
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
        """Whether a client has yet to make room for the rest of a reply."""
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


@dataclass(frozen=True)
class Admitting:
    """Counts or refuses requests."""

    app: ASGIApp
    in_flight: InFlight

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in NEVER_REFUSED or self.in_flight.admit():
            with suppress(asyncio.CancelledError):  # or uvicorn logs each cut as a crash
                await self.app(scope, receive, send)
        else:
            response = await error_response(Request(scope), refusal())
            response.headers["connection"] = "close"
            await RequestIds(response)(scope, receive, send)


@asynccontextmanager
async def serving_http(
    fleet: FleetConfig, app: Starlette, is_shared: bool
) -> AsyncIterator[InFlight]:
    """Every request has ended when it exits. Unless it is refusing them, it lets clients leave."""
    address, tls = (fleet.gateway.host, fleet.http_port), fleet.tls
    in_flight = InFlight(lambda: server.is_sending())
    server: EmbeddedServer = EmbeddedServer(
        Admitting(app, in_flight),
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
            listener.setsockopt(socket.IPPROTO_TCP, option, int(1000 * CLIENT_PATIENCE_S))
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield in_flight
        finally:
            if not in_flight.is_refusing:
                config.encoded_headers.append((b"connection", b"close"))
                left_s = await leave(fleet.http_port, fleet.gateway, app.state.readiness.fail)
                await in_flight.wait(left_s)
            await in_flight.fail()
            server.should_exit = True
            await asyncio.wait([running], timeout=LINGER_S)
            server.abort_connections()
            in_flight.cancel()
            await in_flight.wait(CLEAN_UP_S)
            server.force_exit = True
            await running
