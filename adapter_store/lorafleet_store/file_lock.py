"""Locks that end with their process, so that a killed one leaves nothing locked."""

import fcntl
from typing import IO


def try_lock(file: IO[str]) -> bool:
    """Takes the lock until the file is closed. Gives False at once if another holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
