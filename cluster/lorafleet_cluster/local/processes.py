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

# The processes that a local fleet starts, and the few that it cannot go on without.


RAY = {"raylet", "gcs_server"}
VITAL = {*RAY, "redis-server", "valkey-server"}  # nothing restarts these
TICK_S = 0.2
TICKS_PER_SEARCH = 25  # a search reads every process on the machine
PR_SET_CHILD_SUBREAPER = 36


class ProcessTree:
    """Those started since it was made. It remembers them, since orphans cannot be found later."""

    def __init__(self) -> None:
        self._earlier = _descendants()
        self._started: set[psutil.Process] = set()
        self._vital: dict[psutil.Process, str] = {}

    def find_vital(self) -> None:
        for process in _descendants():
            with suppress(psutil.NoSuchProcess):
                name = process.name()
                if name in VITAL and psutil.Process(process.ppid()).name() != name:  # not a fork
                    self._vital[process] = name

    def gone(self) -> set[str]:
        """The names of the vital ones that have ended."""
        return {name for each, name in self._vital.items() if not _is_alive(each)}

    def watch(self) -> NoReturn:
        """Raises when a vital one has gone, so that a supervisor can start the fleet again."""
        ticks = itertools.count()
        while not (gone := self.gone()):
            if next(ticks) % TICKS_PER_SEARCH == 0:
                self.remember()
            # signal.pause() would sleep through a signal that another thread took.
            time.sleep(TICK_S)
        raise UnavailableError(
            f"The fleet has stopped, because its {min(gone)} process ended. Check whether the "
            "machine ran out of memory or disk, and start it again."
        )

    def remember(self) -> None:
        self._started = set(filter(_is_alive, self._started)) | (_descendants() - self._earlier)

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Kills all that outlive the block, and any that they start before they die."""
        _adopt_orphans(True)
        self.remember()
        try:
            yield
        finally:
            killed: set[psutil.Process] = set()
            self.remember()
            while living := self._started - killed:
                for process in living:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                psutil.wait_procs(list(living), timeout=5)
                killed |= living
                self.remember()
            _adopt_orphans(False)


def _adopt_orphans(is_on: bool) -> None:
    """So that a process is still a descendant once its parent has been killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, int(is_on), 0, 0, 0)


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


# The signals that stop a local fleet. Only its first process heeds them, and it stops the rest.


STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopSignals:
    """The first raises KeyboardInterrupt. Later ones are counted, and interrupt no clean-up."""

    def __init__(self) -> None:
        self.is_stopping = False
        self.num_ctrl_c = 0  # supervisors and shells repeat the others, so those mean no hurry

    def listen(self) -> None:
        for each in STOP_SIGNALS:
            if (each, signal.getsignal(each)) != (signal.SIGHUP, signal.SIG_IGN):  # as under nohup
                signal.signal(each, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.num_ctrl_c += number == signal.SIGINT
        if not self.is_stopping:
            self.is_stopping = True
            raise KeyboardInterrupt


def ignore_stop_signals() -> None:
    """Python puts the default handlers back as it exits, and a late signal would then kill it."""
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)


@contextmanager
def shielding_children() -> Iterator[None]:
    """Processes started in here, and theirs, never get SIGTERM or SIGHUP.

    A terminal signals its whole process group, and systemd every process of a unit. A blocked
    signal stays blocked in a child, whatever handler that installs. Ray does this for SIGINT.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
