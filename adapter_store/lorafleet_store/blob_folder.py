"""Durable writes to a blob store that is a folder. The library flushes nothing."""

import asyncio
import os
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import obstore
from obstore.store import LocalStore

from lorafleet_store import transfers
from lorafleet_store.free_space import check_room, write_above_floor

PARTIAL = "partial"
FLUSH_S = 60  # gigabytes may be waiting in the page cache
ABANDONED_S = 2 * FLUSH_S


class BlobFolder:
    def __init__(self, store: LocalStore) -> None:
        assert store.prefix
        self._store = store
        self._root = store.prefix
        self._threads = ThreadPoolExecutor()  # its own, since a hung mount keeps those it gets

    async def write(self, path: str, source: Path | bytes, keeps_floor: bool) -> None:
        """Flushed before it takes its name, or a power cut could spoil a good copy."""
        partial = f"{PARTIAL}/{uuid.uuid4().hex}"
        if keeps_floor and isinstance(source, Path):
            await self._copy(source, self._root / partial)
        else:
            await transfers.send(self._store, partial, source)
        await self._in_a_thread(flush, self._root / partial)
        await transfers.promptly(obstore.rename_async(self._store, partial, path))
        for folder in Path(path).parents:
            await self._in_a_thread(flush, self._root / folder)

    async def check_room(self, size: int) -> None:
        await transfers.promptly(self._in_a_thread(check_room, self._root, size))

    async def clear_partial(self) -> None:
        """By age, since nodes that share the folder may not share its locks."""
        await self._in_a_thread(_clear_abandoned, self._root / PARTIAL)

    async def _copy(self, source: Path, copy: Path) -> None:
        """Not by the library, which queues parts where no check of the disk can see them."""
        size = (await asyncio.to_thread(source.stat)).st_size
        try:
            await transfers.promptly(self._in_a_thread(_create, copy, size))
            for start in range(0, size, transfers.CHUNK_BYTES):
                await transfers.promptly(self._in_a_thread(_copy_chunk, source, copy, start))
        except BaseException:
            self._threads.submit(copy.unlink, missing_ok=True)  # not awaited: it may hang too
            raise

    async def _in_a_thread(self, work: Callable[..., None], *arguments: object) -> None:
        async with asyncio.timeout(FLUSH_S):
            await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


def _create(file: Path, size: int) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    check_room(file.parent, size)
    file.touch()


def _copy_chunk(source: Path, copy: Path, start: int) -> None:
    with source.open("rb") as reading, copy.open("r+b") as writing:
        reading.seek(start)
        writing.seek(start)
        write_above_floor(writing, reading.read(transfers.CHUNK_BYTES))


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _clear_abandoned(folder: Path) -> None:
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):
            if time.time() - file.stat().st_mtime > ABANDONED_S:
                file.unlink()
