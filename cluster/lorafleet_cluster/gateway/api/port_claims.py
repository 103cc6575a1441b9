"""Keeps two fleets off one port, which SO_REUSEPORT would let them share without a word.

Each gateway names its fleet in an abstract Unix socket for each port. Such a socket belongs to the
network namespace, as the port does, and ends with its process.
"""

import asyncio
import errno
import hashlib
import random
import re
import secrets
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from lorafleet.errors import ConfigurationError

EVERY_ADDRESS = "0.0.0.0"
MAX_ATTEMPTS = 6
MAX_BACKOFF_S = 0.2


@dataclass(frozen=True)
class PortOwner:
    """Identifies a fleet.

    Two gateways are of one fleet if either field is the same, since a deploy can change the other.
    """

    cluster: str  # Ray's name for it
    data: str  # Redis's URL and the fleet's id. A restored copy has the id too

    @property
    def marks(self) -> list[str]:
        """A hash of each field, since anyone on the machine can read a claim."""
        return [
            hashlib.sha256(each.encode()).hexdigest()[:16] for each in (self.cluster, self.data)
        ]


@asynccontextmanager
async def claim_port(
    host: str, port: int, setting: str, owner: PortOwner, is_shared: bool
) -> AsyncIterator[None]:
    """Holds a claim on a port. `setting` names its configuration key in a refusal.

    Raises ConfigurationError unless the port is free, or held only by the owner's other gateways.
    """
    address = await asyncio.to_thread(socket.gethostbyname, host)

    def refusal(holder: str) -> ConfigurationError:
        return ConfigurationError(
            f"Cannot listen on {host}:{port}, because {holder} on the node {socket.gethostname()} "
            f"is using it. Stop that, or choose another `{setting}`."
        )

    for _ in range(MAX_ATTEMPTS):
        with socket.socket(socket.AF_UNIX) as claim:
            rivals, peers = _bind_claim(claim, address, port, owner)
            if not rivals:
                # A peer has made this check, and may itself be of another Ray cluster.
                is_foreign = not peers and await asyncio.to_thread(
                    _has_foreign_listener, address, port, owner.cluster
                )
                if is_foreign or not _can_bind(address, port, is_shared):
                    raise refusal("another program or fleet")
                yield
                return
        # Two fleets that started together may each have seen the other.
        await asyncio.sleep(random.uniform(0, MAX_BACKOFF_S))
    raise refusal("another fleet")


def _bind_claim(claim: socket.socket, address: str, port: int, owner: PortOwner) -> tuple[int, int]:
    """Makes the claim, and counts the port's other claims: other fleets', and the owner's."""
    if sys.platform != "linux":
        return 0, 0
    own = secrets.token_hex(8)
    claim.bind("\0" + "/".join(["lorafleet", str(port), address, *owner.marks, own]))
    # Only now, so that of any two claimants at least one sees the other.
    table = Path("/proc/net/unix").read_text(errors="replace")
    found = re.findall(rf"@lorafleet/{port}/([\d.]+)/(\w+)/(\w+)/(\w+)", table)
    are_peers = [
        not set(owner.marks).isdisjoint(marks)
        for theirs, *marks, name in found
        if name != own and _addresses_overlap(address, theirs)
    ]
    return are_peers.count(False), are_peers.count(True)


def _has_foreign_listener(address: str, port: int, cluster: str) -> bool:
    """Returns whether a process outside the Ray cluster listens on the port.

    Older releases' gateways make no claim, and most gRPC servers would share a port too.
    """
    with suppress(psutil.AccessDenied):  # macOS
        return any(
            _is_foreign(each.pid, cluster)
            for each in psutil.net_connections("tcp")
            if each.status == psutil.CONN_LISTEN and each.pid and each.laddr
            if each.laddr.port == port and _addresses_overlap(address, each.laddr.ip)
        )
    return False


def _is_foreign(pid: int, cluster: str) -> bool:
    """Returns whether a process is outside the Ray cluster.

    A worker descends from its node's raylet, whose command line names the cluster.
    """
    with suppress(psutil.Error):  # it has ended, or is hidden
        parents = psutil.Process(pid).parents()
        return not any(cluster in word for each in parents for word in each.cmdline())
    return False


def _addresses_overlap(ours: str, theirs: str) -> bool:
    theirs = theirs.removeprefix("::ffff:")  # as gRPC listens
    return ours in (theirs, EVERY_ADDRESS) or theirs in (EVERY_ADDRESS, "::")


def _can_bind(address: str, port: int, is_shared: bool) -> bool:
    """Tries to bind the port. It does not listen, so it takes nobody's connections."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_shared)
        try:
            probe.bind((address, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
    return True
