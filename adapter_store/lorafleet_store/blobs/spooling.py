"""Writes a stream of bytes to a file, and hashes it, while more of it arrives."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Executor
from pathlib import Path

from lorafleet_store.blobs.disk import write_above_floor
from lorafleet_store.blobs.hashing import BackgroundHasher

MIN_WRITE_BYTES = 1 << 20  # since each write goes to a thread and back
MAX_PARTS = 1024  # in one write, since tiny chunks take far more memory than their bytes

Chunk = bytes | memoryview


async def write_and_hash(
    chunks: AsyncIterator[Chunk],
    file: Path,
    threads: Executor | None = None,
    keeps_floor: bool = True,
) -> str:
    """Returns the file's SHA-256. It holds at most three blocks of about a megabyte at a time."""

    def write(parts: Sequence[Chunk]) -> None:
        block = parts[0] if len(parts) == 1 else b"".join(parts)
        hasher.update(block)
        if keeps_floor:
            write_above_floor(output, block)
        else:
            output.write(block)

    loop, hasher = asyncio.get_running_loop(), BackgroundHasher()
    writing: asyncio.Future[None] | None = None
    with file.open("wb") as output:
        try:
            async for parts in _in_blocks(chunks):
                if writing:
                    await writing
                writing = loop.run_in_executor(threads, write, parts)
            if writing:
                await writing
        finally:
            if writing and not writing.cancel() and not writing.cancelled():
                writing.exception()  # or asyncio logs it, if the stream has failed too
    return hasher.hexdigest()


async def _in_blocks(chunks: AsyncIterator[Chunk]) -> AsyncIterator[list[Chunk]]:
    parts: list[Chunk] = []
    size = 0
    async for chunk in chunks:
        if len(chunk):
            parts.append(chunk)
            size += len(chunk)
        if size >= MIN_WRITE_BYTES or len(parts) >= MAX_PARTS:
            yield parts
            parts, size = [], 0
    if parts:
        yield parts
