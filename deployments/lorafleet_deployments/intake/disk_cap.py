"""Ends a worker that nears its disk's floor. Libraries write its files, so it cannot ask first."""

import os
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorafleet_store.free_space import spare_bytes

NO_ROOM_STATUS = os.EX_CANTCREAT
PERIOD_S = 0.002  # of its own CPU time, so that as little is written between checks at any load
MARGIN_BYTES = 16 << 20  # what may be written between them


@contextmanager
def capped_by_the_floor(folder: Path) -> Iterator[None]:
    def check(*_: object) -> None:
        if spare_bytes(folder) < MARGIN_BYTES:
            os._exit(NO_ROOM_STATUS)  # a reader would take an exception for damage to its file

    check()
    # No check can come inside one large write, so the kernel caps that.
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    if soft == resource.RLIM_INFINITY or soft > spare_bytes(folder):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max(spare_bytes(folder), MARGIN_BYTES), hard))
    signal.signal(signal.SIGPROF, check)
    signal.siginterrupt(signal.SIGPROF, False)
    signal.setitimer(signal.ITIMER_PROF, PERIOD_S, PERIOD_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        check()  # so that a write which the kernel refused is put down to the floor
