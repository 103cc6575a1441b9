"""Starts workers in milliseconds, as forks of a process that has done their imports.

The parent holds a `ForkServer`, and the server's module calls `fork_workers` and then `serve`. The
server is sent only open files, never a request, so no worker inherits anything of another's work.

Each worker has a guard: a parent of its own, which kills it when told to or when the fleet's
process is gone, and reports its exit status. So the server's death ends no work that is under way.
"""

import gc
import os
import signal
import socket
import struct
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import IO, NoReturn

from lorafleet_deployments.runtime.subprocess import Worker, WorkerProcess

_STATUS = struct.Struct("i")
UNKNOWN_STATUS = os.EX_OSERR  # the server or the guard died first


class ForkServer:
    """Keeps a server running `module`. Its workers have the limits of a `WorkerProcess`."""

    def __init__(self, module: str, memory_bytes: int, environment: Mapping[str, str]) -> None:
        self._start = partial(WorkerProcess, module, memory_bytes, environment)
        self._server = self._start()

    @property
    def pid(self) -> int:
        return self._server.pid

    def fork(self, log: IO[bytes]) -> Worker:
        """Returns a new worker at once. Its first call waits, if the server is still starting."""
        return Worker(partial(self._request_fork, log))

    def replace_if_dead(self) -> None:
        if not self._server.is_alive:
            self._replace()

    def close(self) -> None:
        self._server.close()

    def _replace(self) -> None:
        self._server.close()
        self._server = self._start()

    def _request_fork(self, log: IO[bytes], requests: socket.socket) -> "_Fork":
        ours, guards = socket.socketpair()
        ours.setblocking(True)  # whatever default timeout a library has set
        with guards:
            guards.setblocking(True)
            files = [guards.fileno(), requests.fileno(), log.fileno()]
            try:
                self._server.send_files(files)
            except ConnectionError:
                self._replace()
                self._server.send_files(files)
        return _Fork(ours)


class _Fork:
    """A forked worker's process, as seen through the socket to its guard."""

    def __init__(self, guard: socket.socket) -> None:
        self._guard = guard
        self._status: int | None = None
        self._closing = threading.Lock()  # or `kill` might hit a socket that reuses the descriptor

    def kill(self) -> None:
        with self._closing, suppress(OSError):  # it is gone already
            self._guard.shutdown(socket.SHUT_WR)

    def wait(self) -> int:
        if self._status is None:
            report = self._guard.recv(_STATUS.size, socket.MSG_WAITALL)
            with self._closing:
                self._guard.close()
            self._status = _STATUS.unpack(report)[0] if report else UNKNOWN_STATUS
        return self._status


def fork_workers() -> None:
    """Forks for each request, and returns only in the workers. Exits when the parent has gone.

    No thread may have been started, since a fork would lose it.
    """
    gc.freeze()  # or a worker's collector would write to every page, and so copy it
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which leaves no zombies
    with socket.socket(fileno=os.dup(sys.stdin.fileno())) as parent:
        while True:
            if not (files := socket.recv_fds(parent, 1, 3)[1]):
                os._exit(0)
            if not os.fork():
                break
            for file in files:
                os.close(file)

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    guard, requests, log = files
    os.dup2(requests, sys.stdin.fileno())  # in place of the server's own socket
    os.dup2(log, sys.stdout.fileno())
    os.close(requests)
    os.close(log)
    if worker := os.fork():
        os.close(sys.stdin.fileno())  # so that the socket closes when the worker ends
        _guard(worker, guard)
    os.close(guard)


def _guard(worker: int, parent: int) -> NoReturn:
    """Waits for the parent to hang up. Until then the worker is not reaped, so its id is safe."""
    try:
        os.read(parent, 1)
        os.kill(worker, signal.SIGKILL)
        os.write(parent, _STATUS.pack(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])))
    finally:
        os._exit(0)
