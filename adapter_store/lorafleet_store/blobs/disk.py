"""The local disk: file locks, a floor of free space, and scratch folders."""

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

# Locks that end with their process, so that a killed one leaves nothing locked.


def try_lock(file: IO[str]) -> bool:
    """Takes the lock until the file is closed. Gives False at once if another holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


# Keeps a floor of free space on each disk, since Redis may share it and exits if a write fails.
#
# Other processes write to the same disk, so room is looked for again before each chunk.


FLOOR_BYTES = 1 << 30
FLOOR_SHARE = 0.2  # of a disk that is too small for that

_claimed: Counter[int] = Counter()  # by device: what this process's threads are about to write
_lock = threading.Lock()


class FreeSpaceError(OSError):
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


def check_free_space(place: Path | int, size: int) -> None:
    """Refuses early what could not be written to its end."""
    if size > spare_bytes(place):
        raise FreeSpaceError


@contextmanager
def reserve_space(place: Path | int, size: int) -> Iterator[None]:
    """For writing up to so many bytes, which this process's other threads then leave alone."""
    device = os.stat(place).st_dev  # noqa: PTH116 (it may be a descriptor)
    with _lock:
        _claimed[device] += size
        claimed = _claimed[device]
    try:
        check_free_space(place, claimed)  # outside the lock, since a mount may hang
        yield
    finally:
        with _lock:
            _claimed[device] -= size


def write_above_floor(file: BinaryIO, chunk: bytes | memoryview) -> None:
    with reserve_space(file.fileno(), len(chunk)):
        file.write(chunk)
        file.flush()


# Work on a node's own disk, which may fill up, and whose processes may be killed.


logger = logging.getLogger(__name__)

PREFIX = "lf-"  # short, since a socket's path may be only about 100 bytes long
LOCK = ".lorafleet-lock"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StorageError(UnavailableError):
    """A disk or the blob store has failed, and whoever reports it is well."""


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A temporary folder. If its process is killed, whoever makes the next one removes it."""
    remove_abandoned_scratch(parent)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    with ExitStack() as stack:
        try:
            lock = stack.enter_context((folder / "unlocked").open("w"))
            try_lock(lock)  # cannot fail: others find it only once it is renamed
            Path(lock.name).rename(folder / LOCK)
            yield folder
        finally:
            _remove(folder)


def remove_abandoned_scratch(parent: Path | None = None) -> None:
    for folder in (parent or Path(tempfile.gettempdir())).glob(f"{PREFIX}*"):
        with suppress(OSError):  # it has just gone, or is no scratch folder
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                with (folder / LOCK).open("r+") as lock:
                    if try_lock(lock):
                        _remove(folder)


def _remove(folder: Path) -> None:
    """The lock goes last, so that a kill meanwhile leaves the rest to be found."""
    for entry in sorted(folder.glob("*"), key=lambda entry: entry.name == LOCK):
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            entry.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def translate_disk_full(what: str) -> Iterator[None]:
    """Tells a caller that a disk is full, without the path."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        logger.error("There is no room on disk for %s: %s", what, error)
        cause = error.strerror if isinstance(error, FreeSpaceError) else os.strerror(error.errno)
        raise StorageError(
            f"The fleet has no room on disk for {what}: {cause}. Try again, or tell its operator."
        ) from None
