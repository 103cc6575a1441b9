"""Hashes large files, and remembers each hash for as long as its file cannot have changed."""

import hashlib
import os
import time
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

CLOCK_TICK_S = 0.05  # longer than a tick of the clock by which a file system stamps changes


def sha256(path: Path, memory: Path | None = None) -> bytes:
    """Returns a file's SHA-256. `memory` is a folder of hashes, which many machines may share.

    A hash is kept under the file's path, inode, size and times. Any write moves the time of the
    last change, and no program can set that one back.
    """
    with path.open("rb") as file:
        if not (memory and (identity := _identity(path, file))):
            return hashlib.file_digest(file, "sha256").digest()
        entry = memory / identity
        with suppress(OSError, ValueError):
            digest, check = map(bytes.fromhex, entry.read_text().split())
            if check == hashlib.sha256(digest).digest():  # or it is half written
                return digest
        with suppress(OSError):  # a write through a mapping is stamped only if its page is clean
            os.fsync(file)
        time.sleep(CLOCK_TICK_S)  # so that any write from here on has another stamp
        digest = hashlib.file_digest(file, "sha256").digest()
        if _identity(path, file) == identity:
            with suppress(OSError):  # the volume may be read-only or full
                memory.mkdir(parents=True, exist_ok=True)
                entry.write_text(f"{digest.hex()} {hashlib.sha256(digest).hexdigest()}")
        return digest


def _identity(path: Path, file: BufferedReader) -> str | None:
    """Returns a name for this state of a file, or None if its file system cannot tell."""
    status = os.fstat(file.fileno())  # of an open file, for which NFS has asked its server
    # Whole seconds are too coarse, and are what images and mounted buckets make up.
    if status.st_ctime_ns % 10**9 == 0:
        return None
    # Not the device's number, which differs at each mount of a shared volume.
    state = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(os.fsencode(" ".join(map(str, state)))).hexdigest()
