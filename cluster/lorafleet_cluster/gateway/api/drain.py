"""Readiness and draining: how a stopping gateway gives up its ports without failing a request.

Stopping a server is not enough: gRPC cancels the calls that are on their way, and an HTTP client
may be reusing a connection as it closes. So the clients leave first, and the server stops after.
"""

import asyncio
import os
import select
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from lorafleet.errors import LorafleetError, UnavailableError
from lorafleet_cluster.config import GatewayConfig

REQUEST_POLL_S = 0.05
SOCKET_POLL_S = 0.2
LINGER_S = 0.5  # for connections to close in good order, which an idle client may never answer
CLEAN_UP_S = 5  # for calls that were cut to settle their quotas and their bills


@dataclass
class Readiness:
    """Whether a gateway should be sent requests. `/readyz` and gRPC's health check both ask it."""

    why_not_serving: Callable[[], str | None]
    is_stopping: bool = False

    def why_not_ready(self) -> str | None:
        return "this gateway is stopping" if self.is_stopping else self.why_not_serving()

    async def fail(self) -> None:
        """Tells load balancers that this gateway is stopping."""
        self.is_stopping = True


class InFlightRequests:
    """The calls that one server is handling, so that it can wait for them to end, or end them."""

    def __init__(self, is_sending: Callable[[], bool] = lambda: False) -> None:
        """`is_sending` says whether a reply that has been handled is still on its way."""
        self.is_refusing = False
        self.abort_requests: Callable[[LorafleetError], None] = lambda error: None
        self._is_sending = is_sending
        self._tasks: set[asyncio.Task[Any]] = set()

    def admit(self) -> bool:
        """Counts the current task as a call until it ends, unless new calls are refused."""
        if not self.is_refusing and (task := asyncio.current_task()):
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return not self.is_refusing

    async def fail(self) -> None:
        """Ends the calls with an error, or they would be billed as if their callers had left."""
        if self._tasks:
            self.abort_requests(stopping_error())
            await self.wait(LINGER_S)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def wait(self, timeout_s: float | None = None) -> None:
        """Returns once every call has ended, or when the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._tasks or self._is_sending():  # noqa: ASYNC110 (sockets have no event)
                    await asyncio.sleep(REQUEST_POLL_S)


def stopping_error() -> UnavailableError:
    """Returns the error for a request that a stopping gateway refuses or cuts."""
    return UnavailableError("The fleet is stopping. Try again once it has been started.")


async def drain_port(
    port: int, settings: GatewayConfig, fail_readiness: Callable[[], Awaitable[None]]
) -> float:
    """Stops listening on a port, and waits for its connections to close.

    Returns what is left of `drain_s`. If no other gateway has the port, it first calls
    `fail_readiness`, and gives load balancers `notice_s` to see that.
    """
    # With another gateway on the port, failing readiness would send load balancers away from both.
    if not await asyncio.to_thread(_has_another_listener, port):
        await fail_readiness()
        await asyncio.sleep(settings.notice_s)
    deadline = time.monotonic() + settings.drain_s
    with suppress(TimeoutError):
        async with asyncio.timeout(settings.drain_s):
            while sockets := await asyncio.to_thread(_own_sockets, port):
                for descriptor, status in sockets.items():
                    if status == psutil.CONN_LISTEN:
                        await _stop_listening(descriptor)
                await asyncio.sleep(SOCKET_POLL_S)
    return max(deadline - time.monotonic(), 0)


async def _stop_listening(descriptor: int) -> None:
    """Closes a listening socket by putting an unbound one under its descriptor.

    gRPC has no call to stop listening, and must still find a socket there when it stops.
    """
    waiting = select.poll()
    waiting.register(descriptor, select.POLLIN)
    with socket.socket() as placeholder:
        while waiting.poll(0):  # noqa: ASYNC110 (connections not yet accepted would be reset)
            await asyncio.sleep(0)
        os.dup2(placeholder.fileno(), descriptor, inheritable=False)


def _own_sockets(port: int) -> dict[int, str]:
    """Returns the state of each of this process's sockets on the port, by descriptor."""
    sockets = psutil.Process().net_connections("tcp")
    return {each.fd: each.status for each in sockets if each.laddr and each.laddr.port == port}


def _has_another_listener(port: int) -> bool:
    try:
        sockets = psutil.net_connections("tcp")
    except psutil.AccessDenied:  # macOS
        return False
    return any(
        each.status == psutil.CONN_LISTEN and each.laddr[1:] == (port,) and each.pid != os.getpid()
        for each in sockets
    )
