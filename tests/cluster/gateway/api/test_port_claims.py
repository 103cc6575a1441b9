"""Who may share a port."""

import asyncio
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, contextmanager

import psutil
import pytest

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.gateway.api.port_claims import PortOwner, claim_port
from tests.fleet import free_ports, wait_until
from tests.processes import is_dead

pytestmark = pytest.mark.slow

OURS, THEIRS = PortOwner("session_ours", "our data"), PortOwner("session_theirs", "their data")
LISTEN = """
import os, socket, sys
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])), reuse_port=True)
print(os.getpid(), flush=True)
sys.stdin.read()
"""
CLAIM = """
import asyncio, os, sys
from lorafleet_cluster.gateway.api.port_claims import PortOwner, claim_port
async def hold():
    async with claim_port("127.0.0.1", int(sys.argv[1]), "", PortOwner("other", "other"), True):
        print(os.getpid(), flush=True)
        sys.stdin.read()
asyncio.run(hold())
"""


@pytest.fixture
def port():
    return free_ports(1)[0]


def claim(port, owner, host="127.0.0.1"):
    return claim_port(host, port, "http_port", owner, is_shared=True)


async def is_granted(*arguments):
    try:
        async with claim(*arguments):
            return True
    except ConfigurationError:
        return False


@contextmanager
def worker(code, port, cluster):
    """Its parent's command line names the cluster, as a raylet's does."""
    command = ["/bin/sh", "-c", '"$@"; true', cluster, sys.executable, "-c", code, str(port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as raylet:
        yield psutil.Process(int(raylet.stdout.readline()))


@pytest.mark.parametrize(
    ("owner", "host", "may"),
    [
        (OURS, "127.0.0.1", True),
        (PortOwner(OURS.cluster, "a new Redis"), "127.0.0.1", True),
        (PortOwner("session_next", OURS.data), "127.0.0.1", True),
        (THEIRS, "127.0.0.1", False),
        (THEIRS, "localhost", False),
        (THEIRS, "0.0.0.0", False),
        (THEIRS, "127.0.0.2", True),
    ],
)
async def test_only_its_own_fleet_may_share_a_gateways_address(port, owner, host, may):
    async with claim(port, OURS):
        with socket.create_server(("127.0.0.1", port), reuse_port=True):
            assert await is_granted(port, owner, host) == may


async def test_of_two_fleets_that_come_together_one_gets_the_port(port):
    async with AsyncExitStack() as stack:
        claims = [stack.enter_async_context(claim(port, owner)) for owner in (OURS, THEIRS)]
        (refusal,) = filter(None, await asyncio.gather(*claims, return_exceptions=True))
    assert f"127.0.0.1:{port}, because another fleet" in str(refusal)


async def test_a_killed_gateway_leaves_no_claim(port):
    with worker(CLAIM, port, THEIRS.cluster) as gateway:
        assert not await is_granted(port, OURS)
        gateway.kill()
        wait_until(lambda: is_dead(gateway))
    assert await is_granted(port, OURS)


async def test_a_listener_with_no_claim_must_be_of_the_same_cluster(port):
    with worker(LISTEN, port, OURS.cluster):
        assert await is_granted(port, OURS)
        assert not await is_granted(port, THEIRS)


async def test_a_port_that_is_not_shared_is_refused_in_the_same_words(port):
    refused = pytest.raises(ConfigurationError, match="choose another `http_port`")
    with socket.create_server(("127.0.0.1", port)), refused:
        await claim(port, OURS).__aenter__()
