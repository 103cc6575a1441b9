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

from adapter_store import transfers

PARTIAL = "partial"
FLUSH_S = 60  # gigabytes may be waiting in the page cache
ABANDONED_S = 2 * FLUSH_S


class BlobFolder:
    def __init__(self, store: LocalStore) -> None:
        assert store.prefix
        self._store = store
        self._root = store.prefix
        self._threads = ThreadPoolExecutor()  # its own, since a hung mount keeps those it gets

    async def write(self, path: str, source: Path | bytes) -> None:
        """Flushed before it takes its name, or a power cut could spoil a good copy."""
        partial = f"{PARTIAL}/{uuid.uuid4().hex}"
        await transfers.send(self._store, partial, source)
        await self._in_a_thread(flush, self._root / partial)
        await transfers.promptly(obstore.rename_async(self._store, partial, path))
        for folder in Path(path).parents:
            await self._in_a_thread(flush, self._root / folder)

    async def clear_partial(self) -> None:
        """By age, since nodes that share the folder may not share its locks."""
        await self._in_a_thread(_clear_abandoned, self._root / PARTIAL)

    async def _in_a_thread(self, work: Callable[[Path], None], path: Path) -> None:
        async with asyncio.timeout(FLUSH_S):
            await asyncio.get_running_loop().run_in_executor(self._threads, work, path)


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
