"""The signals that stop a local fleet. Only its first process heeds them, and it stops the rest."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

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


def ignore() -> None:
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
