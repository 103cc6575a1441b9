"""Supervises a local fleet's child processes, and handles the signals that stop it."""

import ctypes
import itertools
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

import psutil

from lorafleet.errors import UnavailableError

RAY_CORE = {"raylet", "gcs_server"}
CRITICAL = {*RAY_CORE, "redis-server", "valkey-server"}  # nothing restarts these
POLL_S = 0.2
POLLS_PER_CHECK = 5
CHECKS_PER_SCAN = 5  # a scan reads every process on the machine
PR_SET_CHILD_SUBREAPER = 36

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class ProcessTree:
    """Tracks the descendants that were started after this object was made.

    It keeps a list of them, because a process cannot be found once its parent has died.
    """

    def __init__(self) -> None:
        self._preexisting = _descendants()
        self._started: set[psutil.Process] = set()
        self._critical: dict[psutil.Process, str] = {}

    def find_critical(self) -> None:
        """Note the running processes that the fleet cannot go on without."""
        for process in _descendants():
            with suppress(psutil.NoSuchProcess):
                name = process.name()
                if name in CRITICAL and psutil.Process(process.ppid()).name() != name:  # not a fork
                    self._critical[process] = name

    def exited(self) -> set[str]:
        """Return the names of the critical processes that have exited."""
        return {name for each, name in self._critical.items() if not _is_alive(each)}

    def watch(self) -> NoReturn:
        """Block until a critical process exits, then raise so that a supervisor restarts us."""
        checks = itertools.count()
        while not (exited := self.exited()):
            if next(checks) % CHECKS_PER_SCAN == 0:
                self.scan()
            # signal.pause() would sleep through a signal that another thread took.
            for _ in range(POLLS_PER_CHECK):
                time.sleep(POLL_S)
        raise UnavailableError(
            f"The fleet has stopped, because its {min(exited)} process ended. Check whether the "
            "machine ran out of memory or disk, and start it again."
        )

    def scan(self) -> None:
        """Add new descendants to the list, and drop those that have exited."""
        self._started = set(filter(_is_alive, self._started)) | (_descendants() - self._preexisting)

    @contextmanager
    def killing_all(self) -> Iterator[None]:
        """After the block, kill every tracked process, and any that they start before dying."""
        _adopt_orphans(True)
        self.scan()
        try:
            yield
        finally:
            killed: set[psutil.Process] = set()
            self.scan()
            while living := self._started - killed:
                for process in living:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                psutil.wait_procs(list(living), timeout=5)
                killed |= living
                self.scan()
            _adopt_orphans(False)


def _adopt_orphans(is_on: bool) -> None:
    """Become a subreaper, so that a process stays our descendant after its parent is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, int(is_on), 0, 0, 0)


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class StopSignals:
    """Handles the signals that stop a fleet. Only this process heeds them, and it stops the rest.

    The first raises KeyboardInterrupt. Later ones are only counted, so they interrupt no clean-up.
    """

    def __init__(self) -> None:
        self.is_stopping = False
        self.num_ctrl_c = 0  # supervisors and shells repeat the others, so those mean no hurry

    def install(self) -> None:
        for each in STOP_SIGNALS:
            if (each, signal.getsignal(each)) != (signal.SIGHUP, signal.SIG_IGN):  # as under nohup
                signal.signal(each, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.num_ctrl_c += number == signal.SIGINT
        if not self.is_stopping:
            self.is_stopping = True
            raise KeyboardInterrupt


def ignore_stop_signals() -> None:
    """Ignore them from now on. Python restores the defaults as it exits, and one would kill it."""
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)


@contextmanager
def shielding_children() -> Iterator[None]:
    """Block SIGTERM and SIGHUP in the processes that this block starts, and in theirs.

    A terminal signals its whole process group, and systemd every process of a unit. A blocked
    signal stays blocked in a child, whatever handler that installs. Ray does the same for SIGINT.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
