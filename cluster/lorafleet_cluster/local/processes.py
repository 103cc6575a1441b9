"""The processes that a local fleet starts, and the few that it cannot go on without."""

import ctypes
import itertools
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

from lorafleet.errors import UnavailableError

RAY = {"raylet", "gcs_server"}
VITAL = {*RAY, "redis-server", "valkey-server"}  # nothing restarts these
TICK_S = 0.2
TICKS_PER_SEARCH = 25  # a search reads every process on the machine
PR_SET_CHILD_SUBREAPER = 36


class Processes:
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
