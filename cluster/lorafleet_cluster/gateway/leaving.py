"""How a stopping gateway gives up a port without failing a request.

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

import psutil

from lorafleet_cluster.config import Gateways

POLL_S = 0.2


async def leave(port: int, settings: Gateways, warn: Callable[[], Awaitable[None]]) -> float:
    """Returns what is left of `drain_s`. `warn` makes this port's readiness check fail."""
    # With another gateway on the port, a warning would send load balancers away from both.
    if not await asyncio.to_thread(_has_another_listener, port):
        await warn()
        await asyncio.sleep(settings.notice_s)
    deadline = time.monotonic() + settings.drain_s
    with suppress(TimeoutError):
        async with asyncio.timeout(settings.drain_s):
            while sockets := await asyncio.to_thread(_own_sockets, port):
                for descriptor, status in sockets.items():
                    if status == psutil.CONN_LISTEN:
                        await _stop_listening(descriptor)
                await asyncio.sleep(POLL_S)
    return max(deadline - time.monotonic(), 0)


async def _stop_listening(descriptor: int) -> None:
    """gRPC has no call for this, and must still find a socket there when it stops."""
    waiting = select.poll()
    waiting.register(descriptor, select.POLLIN)
    with socket.socket() as stand_in:
        while waiting.poll(0):  # noqa: ASYNC110 (connections not yet accepted would be reset)
            await asyncio.sleep(0)
        os.dup2(stand_in.fileno(), descriptor, inheritable=False)


def _own_sockets(port: int) -> dict[int, str]:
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
