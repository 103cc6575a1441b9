"""Real worker processes: their replies, their limits, and what they may see and print."""

import signal
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from lorafleet_deployments.runtime.subprocess import (
    MAX_REPLY_BYTES,
    WorkerExitedError,
    WorkerProcess,
    environment_without_credentials,
)

pytestmark = pytest.mark.slow

MEMORY_BYTES = 2**28


def echo_environment():
    environment = environment_without_credentials()
    paths = [str(Path(__file__).parent), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = ":".join(filter(None, paths))
    return environment


def start(log=None):
    return closing(WorkerProcess("echo_worker", MEMORY_BYTES, echo_environment(), log))


def exit_of(worker, request, **limits):
    with pytest.raises(WorkerExitedError) as exited:
        worker.call(request, **limits)
    assert not worker.is_alive
    return exited.value


def test_it_answers_many_requests_of_any_size():
    with start() as worker:
        for message in (b"", b"\x00\xff\n", bytes(2**22), b"again"):
            assert worker.call(b"echo " + message) == message


def test_the_time_limits_hold_though_the_parent_blocks_their_signals():
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF, signal.SIGALRM])
    try:
        with start() as spinning, start() as sleeping:
            assert exit_of(spinning, b"spin", cpu_s=0.05, wall_s=30).is_over_cpu_limit
            assert exit_of(sleeping, b"sleep", cpu_s=30, wall_s=0.05).is_over_wall_limit
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_the_memory_limit():
    with start() as worker:
        assert worker.call(b"zeros %d" % MEMORY_BYTES) == b"no memory"


def test_a_reply_over_the_limit_is_not_read():
    with start() as worker:
        assert len(worker.call(b"zeros %d" % MAX_REPLY_BYTES)) == MAX_REPLY_BYTES
        assert exit_of(worker, b"zeros %d" % (MAX_REPLY_BYTES + 1)).status == -signal.SIGKILL


def test_what_it_prints_goes_only_to_its_log(capfd):
    with tempfile.TemporaryFile() as log, start(log) as logged, start() as silent:
        silent.call(b"print a tenant's text")
        assert exit_of(logged, b"fail").status == 1
        log.seek(0)
        assert b"ConnectionError: of the work's own" in log.read()
    assert capfd.readouterr() == ("", "")


def test_it_imports_nothing_from_the_working_directory(tmp_path, monkeypatch):
    for name in ("echo_worker", "lorafleet_deployments", "socket"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(tmp_path)
    with start() as worker:
        assert worker.call(b"echo ours") == b"ours"
