"""Takes digests: of a file, or of its bytes as they pass by, so that it need not be read again."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

MIN_HANDED_OVER_BYTES = 128 << 10  # less is hashed sooner than a thread wakes
JOINED_BYTES = 512 << 10


def digest_of(file: Path) -> str:
    """Returns a file's SHA-256, in hex."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_hashed(chunks: Iterable[bytes | memoryview], file: Path) -> str:
    """Writes a file, and returns its SHA-256. `spooling.py` does so without blocking."""
    hasher = BackgroundHasher()
    with file.open("wb") as output:
        for block in _join_small(chunks):
            hasher.update(block)
            output.write(block)
    return hasher.hexdigest()


def _join_small(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | bytearray | memoryview]:
    """Joins small chunks, which are slow to write and are not hashed in the background."""
    block = bytearray()
    for chunk in chunks:
        is_small = len(chunk) < MIN_HANDED_OVER_BYTES
        if is_small:
            block += chunk
        if block and (not is_small or len(block) >= JOINED_BYTES):
            yield block
            block = bytearray()
        if not is_small:
            yield chunk
    yield block


class BackgroundHasher:
    """Computes a SHA-256 in a thread of its own, while the caller reads or writes the next chunk.

    Calls block, and must not overlap. The thread ends with the last reference to this.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._thread = ThreadPoolExecutor(1, "hash")
        self._running: Future[None] | None = None

    def update(self, chunk: bytes | bytearray | memoryview) -> None:
        """Adds a chunk, which must not change until the next call has returned."""
        self._wait()
        if len(chunk) < MIN_HANDED_OVER_BYTES:
            self._hash.update(chunk)
        else:
            self._running = self._thread.submit(self._hash.update, chunk)

    def hexdigest(self) -> str:
        self._wait()
        return self._hash.hexdigest()

    def _wait(self) -> None:
        if self._running:
            self._running.result()
