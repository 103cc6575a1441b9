"""A replica's own folder on a disk that other replicas may share."""

import fcntl
import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def claim_folder(root: Path) -> Iterator[Path]:
    """Take and empty the first folder that no live replica holds.

    The lock ends with its process, so a killed replica's files go to its successor to clear.
    """
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    for number in itertools.count():
        with (root / f"{number}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            folder = root / str(number)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
            return
