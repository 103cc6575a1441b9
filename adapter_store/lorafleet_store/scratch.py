"""Work on a node's own disk, which may fill up, and whose processes may be killed."""

import errno
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lorafleet.errors import UnavailableError
from lorafleet_store.file_lock import try_lock
from lorafleet_store.free_space import FloorError

logger = logging.getLogger(__name__)

PREFIX = "lf-"  # short, since a socket's path may be only about 100 bytes long
LOCK = ".lorafleet-lock"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StorageError(UnavailableError):
    """A disk or the blob store has failed, and whoever reports it is well."""


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A temporary folder. If its process is killed, whoever makes the next one removes it."""
    clear_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    with ExitStack() as stack:
        try:
            lock = stack.enter_context((folder / "unlocked").open("w"))
            try_lock(lock)  # cannot fail: others find it only once it is renamed
            Path(lock.name).rename(folder / LOCK)
            yield folder
        finally:
            _remove(folder)


def clear_abandoned(parent: Path | None = None) -> None:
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
def needing_room(what: str) -> Iterator[None]:
    """Tells a caller that a disk is full, without the path."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        logger.error("There is no room on disk for %s: %s", what, error)
        cause = error.strerror if isinstance(error, FloorError) else os.strerror(error.errno)
        raise StorageError(
            f"The fleet has no room on disk for {what}: {cause}. Try again, or tell its operator."
        ) from None
