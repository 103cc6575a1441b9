"""Forked workers: what they inherit, their limits, and the deaths of the processes above them."""

import signal
import sys
import tempfile
from contextlib import closing

import psutil
import pytest

from lorafleet_deployments.runtime.fork_server import ForkServer
from lorafleet_deployments.runtime.subprocess import WorkerExitedError
from tests.deployments.runtime.test_subprocess import MEMORY_BYTES, echo_environment
from tests.fleet import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")


@pytest.fixture
def server():
    environment = echo_environment() | {"FORKS": "1"}
    with closing(ForkServer("echo_worker", MEMORY_BYTES, environment)) as server:
        yield server


@pytest.fixture
def log():
    with tempfile.TemporaryFile() as log:
        yield log


def process_of(worker):
    return psutil.Process(int(worker.call(b"pid")))


def kill(server):
    (process := psutil.Process(server.pid)).kill()
    wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE)


def test_a_worker_has_neither_the_memory_nor_the_files_of_another(server, log):
    with closing(server.fork(log)) as first:
        first.call(b"echo a secret")
        num_files = process_of(first).num_fds()
        with closing(server.fork(log)) as second:
            assert second.call(b"recall") == b"recall"
            assert process_of(second).num_fds() == num_files == 4  # the standard three, and a copy
        assert b"a secret" in first.call(b"recall")


@pytest.mark.parametrize(
    ("request_", "limits", "status"),
    [
        (b"spin", {"cpu_s": 0.05}, -signal.SIGPROF),
        (b"sleep", {"wall_s": 0.05}, -signal.SIGALRM),
        (b"fail", {}, 1),
    ],
)
def test_it_reports_how_a_worker_ended(server, log, request_, limits, status):
    with pytest.raises(WorkerExitedError) as exited:
        server.fork(log).call(request_, **limits)
    assert exited.value.status == status


def test_the_memory_limit_and_the_log(server, log, capfd):
    with closing(server.fork(log)) as worker:
        assert worker.call(b"zeros %d" % MEMORY_BYTES) == b"no memory"
        worker.call(b"print a tenant's text")
    log.seek(0)
    assert (log.read(), capfd.readouterr()) == (b"a tenant's text\n", ("", ""))


def test_a_closed_worker_is_gone(server, log):
    with closing(server.fork(log)) as worker:
        (process := process_of(worker)).suspend()  # so that it cannot leave by itself
    assert not process.is_running()


def test_a_dead_server_fails_no_worker_and_is_replaced(server, log):
    with closing(server.fork(log)) as earlier:
        process = process_of(earlier)
        kill(server)
        assert earlier.call(b"echo on") == b"on"
        with closing(server.fork(log)) as later:
            assert later.call(b"echo anew") == b"anew"
    assert not process.is_running()

    kill(server)
    server.replace_if_dead()
    assert psutil.Process(server.pid).status() != psutil.STATUS_ZOMBIE
