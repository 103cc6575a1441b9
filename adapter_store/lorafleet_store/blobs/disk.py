"""The local disk: a floor of free space, scratch folders and file locks.

Each disk keeps a floor of free space, since Redis may share it and exits if a write fails. Other
processes write to the same disk, so free space is checked again before each chunk.
"""

import errno
import fcntl
import logging
import os
import shutil
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

from lorafleet.errors import UnavailableError

logger = logging.getLogger(__name__)

FLOOR_BYTES = 1 << 30
FLOOR_SHARE = 0.2  # of a disk that is too small for that
SCRATCH_PREFIX = "lf-"  # short, since a socket's path may be only about 100 bytes long
SCRATCH_LOCK = ".lorafleet-lock"
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_reserved: Counter[int] = Counter()  # by device: what this process's threads are about to write
_lock = threading.Lock()


class StorageError(UnavailableError):
    """A disk or the blob store has failed, and the process that reports it is healthy."""


class FreeSpaceError(OSError):
    """A write would take a disk below its floor of free space."""

    def __init__(self) -> None:
        super().__init__(errno.ENOSPC, "the disk's last free space is kept for the fleet's records")


def spare_bytes(place: Path | int) -> int:
    """Returns the free bytes above the floor of a path's or a descriptor's disk.

    The result is negative if the disk is below its floor.
    """
    disk = os.statvfs(place)
    if not disk.f_blocks:  # some mounts tell no size
        return sys.maxsize
    return disk.f_bavail * disk.f_frsize - _floor_of(disk)


def floor_bytes(place: Path | int) -> int:
    """Returns how many bytes stay free on a path's or a descriptor's disk."""
    return _floor_of(os.statvfs(place))


def _floor_of(disk: os.statvfs_result) -> int:
    return min(FLOOR_BYTES, int(FLOOR_SHARE * disk.f_blocks * disk.f_frsize))


def check_free_space(place: Path | int, size: int) -> None:
    """Rejects a write up front if it would take the disk below its floor."""
    if size > spare_bytes(place):
        raise FreeSpaceError


@contextmanager
def reserve_space(place: Path | int, size: int) -> Iterator[None]:
    """Reserves room to write `size` bytes, which this process's other threads then leave alone."""
    device = os.stat(place).st_dev  # noqa: PTH116 (it may be a descriptor)
    with _lock:
        _reserved[device] += size
        reserved = _reserved[device]
    try:
        check_free_space(place, reserved)  # outside the lock, since a mount may hang
        yield
    finally:
        with _lock:
            _reserved[device] -= size


def write_above_floor(file: BinaryIO, chunk: bytes | memoryview) -> None:
    """Writes and flushes a chunk, unless that would take the disk below its floor."""
    with reserve_space(file.fileno(), len(chunk)):
        file.write(chunk)
        file.flush()


@contextmanager
def translate_disk_full(what: str) -> Iterator[None]:
    """Turns a full disk into a StorageError that does not reveal the path."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        logger.error("There is no room on disk for %s: %s", what, error)
        cause = error.strerror if isinstance(error, FreeSpaceError) else os.strerror(error.errno)
        raise StorageError(
            f"The fleet has no room on disk for {what}: {cause}. Try again, or tell its operator."
        ) from None


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yields a temporary folder. If its process is killed, the next caller removes it."""
    remove_abandoned_scratch(parent)
    folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent))
    with ExitStack() as stack:
        try:
            lock = stack.enter_context((folder / "unlocked").open("w"))
            try_lock(lock)  # cannot fail: others find it only once it is renamed
            Path(lock.name).rename(folder / SCRATCH_LOCK)
            yield folder
        finally:
            _remove_scratch(folder)


def remove_abandoned_scratch(parent: Path | None = None) -> None:
    """Removes this user's scratch folders whose processes have died."""
    for folder in (parent or Path(tempfile.gettempdir())).glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError):  # it has just gone, or is no scratch folder
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                with (folder / SCRATCH_LOCK).open("r+") as lock:
                    if try_lock(lock):
                        _remove_scratch(folder)


def _remove_scratch(folder: Path) -> None:
    """Removes the lock last, so that a kill meanwhile leaves the rest to be found."""
    for entry in sorted(folder.glob("*"), key=lambda entry: entry.name == SCRATCH_LOCK):
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            entry.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def try_lock(file: IO[str]) -> bool:
    """Locks a file until it is closed or the process dies. False at once if another holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def fsync(path: Path) -> None:
    """Flushes a file or a folder to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
