"""Keeps a floor of free space on each disk, since Redis may share it and exits if a write fails.

Other processes write to the same disk, so room is looked for again before each chunk.
"""

import errno
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

FLOOR_BYTES = 1 << 30
FLOOR_SHARE = 0.2  # of a disk that is too small for that

_claimed: Counter[int] = Counter()  # by device: what this process's threads are about to write
_lock = threading.Lock()


class FloorError(OSError):
    def __init__(self) -> None:
        super().__init__(errno.ENOSPC, "the disk's last free space is kept for the fleet's records")


def spare_bytes(place: Path | int) -> int:
    """Above the floor of the disk that has this path or open file. Negative below it."""
    disk = os.statvfs(place)
    if not disk.f_blocks:  # some mounts tell no size
        return sys.maxsize
    return disk.f_bavail * disk.f_frsize - _floor_of(disk)


def floor_bytes(place: Path | int) -> int:
    return _floor_of(os.statvfs(place))


def _floor_of(disk: os.statvfs_result) -> int:
    return min(FLOOR_BYTES, int(FLOOR_SHARE * disk.f_blocks * disk.f_frsize))


def check_room(place: Path | int, size: int) -> None:
    """Refuses early what could not be written to its end."""
    if size > spare_bytes(place):
        raise FloorError


@contextmanager
def claiming(place: Path | int, size: int) -> Iterator[None]:
    """For writing up to so many bytes, which this process's other threads then leave alone."""
    device = os.stat(place).st_dev  # noqa: PTH116 (it may be a descriptor)
    with _lock:
        _claimed[device] += size
        claimed = _claimed[device]
    try:
        check_room(place, claimed)  # outside the lock, since a mount may hang
        yield
    finally:
        with _lock:
            _claimed[device] -= size


def write_above_floor(file: BinaryIO, chunk: bytes | memoryview) -> None:
    with claiming(file.fileno(), len(chunk)):
        file.write(chunk)
        file.flush()
