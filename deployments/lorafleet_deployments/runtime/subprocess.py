"""Runs work on tenants' input in a child process, with limits on its time and memory.

The parent holds a `WorkerProcess`, and the child's module calls `serve`. They exchange bytes over
a socket, which is the child's standard input. A reply has a bounded size and is never unpickled,
since the input may have taken over the child.

The kernel enforces the limits, so they hold in native code and after the parent's death. An idle
child exits when the socket closes. Every child imports this module, so keep its imports light.
"""

import os
import resource
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, NoReturn, Protocol

MAX_REPLY_BYTES = 32 * 2**20
INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "TZ")

_REQUEST_HEADER = struct.Struct("Qdd")  # the size, and the limits on CPU and wall-clock time
_REPLY_HEADER = struct.Struct("Q")  # the size


def environment_without_credentials() -> dict[str, str]:
    """Returns only the environment variables that Python needs to start, and the time zone."""
    return {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}


class WorkerExitedError(Exception):
    """The child exited, or was killed, before it had replied."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status
        self.is_over_cpu_limit = status == -signal.SIGPROF
        self.is_over_wall_limit = status == -signal.SIGALRM
        # Native code aborts when an allocation fails, and faults when its stack overflows.
        self.is_out_of_memory = status in (-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS)


class ChildProcess(Protocol):
    """As much of `subprocess.Popen` as a `Worker` needs."""

    def kill(self) -> None: ...

    def wait(self) -> int: ...


class Worker:
    """A child process that answers requests. Calls block, and must not overlap."""

    def __init__(self, start: Callable[[socket.socket], ChildProcess]) -> None:
        """`start` is given the child's end of the socket."""
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # whatever default timeout a library has set
        with theirs:
            theirs.setblocking(True)
            self._process = start(theirs)
        self._replies = self._socket.makefile("rb")

    def call(self, request: bytes, *, cpu_s: float = 0, wall_s: float = 0) -> bytes:
        """Returns the child's reply, or closes the child and raises WorkerExitedError.

        The child is killed after `cpu_s` of CPU time or `wall_s` on the clock. 0 means no limit.
        """
        try:
            self._socket.sendall(_REQUEST_HEADER.pack(len(request), cpu_s, wall_s) + request)
            (size,) = _REPLY_HEADER.unpack(_read_exactly(self._replies, _REPLY_HEADER.size))
            if size <= MAX_REPLY_BYTES:
                return _read_exactly(self._replies, size)
        except (_ClosedError, OSError):
            pass
        self.close()
        raise WorkerExitedError(self._process.wait())

    def kill(self) -> None:
        """Fails the call under way. Unlike the other methods, it is safe from any thread."""
        self._process.kill()

    def close(self) -> None:
        """Kills the child, and waits until it is gone."""
        self._process.kill()
        self._process.wait()
        self._replies.close()
        self._socket.close()


class WorkerProcess(Worker):
    """A worker in a new interpreter, which runs `module`.

    What the child prints goes to `log`. Without one, only a failure to start reaches our own
    standard error, since a later panic could put tenants' text there.
    """

    _process: "subprocess.Popen[bytes]"

    def __init__(
        self,
        module: str,
        memory_bytes: int,
        environment: Mapping[str, str],
        log: IO[bytes] | None = None,
    ) -> None:
        super().__init__(
            lambda theirs: subprocess.Popen(
                # -P keeps the working directory, which may hold anything, off the import path.
                [sys.executable, "-P", "-m", module, str(memory_bytes)],
                stdin=theirs.fileno(),
                stdout=log or subprocess.DEVNULL,
                stderr=log,
                env=environment,
            )
        )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send_files(self, descriptors: Sequence[int]) -> None:
        """Passes open files to a child that expects them, in place of requests."""
        socket.send_fds(self._socket, [b"\0"], descriptors)


def serve(handle: Callable[[bytes], bytes]) -> NoReturn:
    """Applies the limits in the child, and answers each request with `handle`."""
    timers = (signal.SIGPROF, signal.SIGALRM)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, timers)  # the parent's choices are inherited
    for timer in timers:
        signal.signal(timer, signal.SIG_DFL)  # which ends the process
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        memory_bytes = int(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())

    parent = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    requests = parent.makefile("rb")
    try:
        while True:
            header = _read_exactly(requests, _REQUEST_HEADER.size)
            size, cpu_s, wall_s = _REQUEST_HEADER.unpack(header)
            request = _read_exactly(requests, size)
            _set_timers(cpu_s, wall_s)
            reply = handle(request)
            _set_timers(0, 0)
            with suppress(ConnectionError):  # the next read finds that the parent is gone
                parent.sendall(_REPLY_HEADER.pack(len(reply)) + reply)
    except _ClosedError:
        os._exit(0)  # freeing a tokenizer one token at a time would take seconds


def _set_timers(cpu_s: float, wall_s: float) -> None:
    signal.setitimer(signal.ITIMER_PROF, cpu_s)
    signal.setitimer(signal.ITIMER_REAL, wall_s)


class _ClosedError(Exception):
    """The other process has closed the socket."""


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    try:
        data = stream.read(size)
    except ConnectionError:
        raise _ClosedError from None
    if len(data) < size:
        raise _ClosedError
    return data
