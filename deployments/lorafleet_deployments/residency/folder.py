"""A replica's own folder on a disk that other replicas may share."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorafleet_store.file_lock import try_lock


@contextmanager
def claim_folder(root: Path) -> Iterator[Path]:
    """Take the first folder that no live replica holds, and empty all such.

    The lock ends with its process, so a killed replica's files go to its successor to clear.
    """
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    for lock in root.glob("[0-9]*.lock"):
        with _emptied(lock.with_suffix("")):
            pass
    for number in itertools.count():
        with _emptied(folder := root / str(number)) as is_ours:
            if is_ours:
                folder.mkdir()
                try:
                    yield folder
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
                return


@contextmanager
def _emptied(folder: Path) -> Iterator[bool]:
    """Gives False, and leaves it alone, if a replica holds it."""
    with folder.with_suffix(".lock").open("w") as lock:
        if is_free := try_lock(lock):
            shutil.rmtree(folder, ignore_errors=True)
        yield is_free
