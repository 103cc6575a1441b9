"""Has the kernel write files to disk while they grow, so that their `fsync` finds little to do.

This is no early `fsync`, which would be told of a failed write in place of the one that counts.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.01, 0.1  # between two looks at the files
SYNC_FILE_RANGE_WRITE = 2  # starts to write, and neither waits nor takes errors


@contextmanager
def writing_back(files: Callable[[], Iterable[Path]]) -> Iterator[None]:
    """Keeps writing back whichever files are listed, in a thread, until the block ends."""

    def write_back() -> None:
        pause_s = 0.0
        while not has_ended.wait(pause_s):
            with suppress(OSError):  # a file has just moved or gone
                for file in files():
                    start_writeback(file)
            pause_s = min(pause_s + FIRST_PAUSE_S, LONGEST_PAUSE_S)

    has_ended = threading.Event()
    threading.Thread(target=write_back, name="writeback", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def start_writeback(file: Path) -> None:
    """Starts to write a file's changed pages to disk. Only Linux can be asked to."""
    if sys.platform == "linux":
        descriptor, whole = os.open(file, os.O_RDONLY | os.O_NONBLOCK), ctypes.c_int64(0)
        try:
            ctypes.CDLL(None).sync_file_range(descriptor, whole, whole, SYNC_FILE_RANGE_WRITE)
        finally:
            os.close(descriptor)
