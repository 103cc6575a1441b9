"""Runs first in each of a local fleet's workers."""

from grpc.aio._server import Server


def bind_to_loopback() -> None:
    """Serve opens a port on every interface in each replica, and has no setting for it."""
    bind = Server.add_insecure_port

    def bind_locally(self: Server, address: str) -> int:
        return int(bind(self, address.replace("[::]:", "127.0.0.1:")))

    Server.add_insecure_port = bind_locally  # type: ignore[method-assign]
