"""The blobs of batch jobs: a file of requests, its chunks of rows, and their answers."""

import asyncio
import hashlib
import zlib
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.blobs.store import BlobStore, tenant_area


class SegmentWriter:
    """Stores a tenant's blobs. `sizes` has those that came from memory, by digest."""

    def __init__(self, tenant: str, blobs: BlobStore, leases: BlobLeases, held: ExitStack) -> None:
        self.sizes: dict[str, int] = {}
        self._tenant = tenant
        self._blobs = blobs
        self._leases = leases
        self._held = held

    async def put(self, content: bytes) -> str:
        """Stores bytes durably, and returns their digest."""
        digest = (await asyncio.to_thread(hashlib.sha256, content)).hexdigest()
        await self._reserve(digest)
        await self._blobs.check_free_space(len(content))
        await self._blobs.write(f"{tenant_area(self._tenant)}/{digest}", content)
        self.sizes[digest] = len(content)
        return digest

    async def put_compressed(self, content: bytes) -> str:
        return await self.put(await asyncio.to_thread(zlib.compress, content, 1))

    async def adopt(self, file: Path, digest: str) -> None:
        """Stores a file that will never change. It is left out of `sizes`."""
        await self._reserve(digest)
        await self._blobs.adopt(tenant_area(self._tenant), file, digest)

    async def _reserve(self, digest: str) -> None:
        self._held.enter_context(self._leases.lease(self._tenant, [digest]))
        await self._leases.reserve(self._tenant, [digest])


class Segments:
    def __init__(self, blobs: BlobStore, leases: BlobLeases) -> None:
        self._blobs = blobs
        self._leases = leases

    @asynccontextmanager
    async def writing(self, tenant: str) -> AsyncIterator[SegmentWriter]:
        """Yields a writer. Its blobs are collected unless a record refers to them by the end."""
        with ExitStack() as held:
            yield SegmentWriter(tenant, self._blobs, self._leases, held)

    async def read_compressed(self, tenant: str, digest: str) -> bytes:
        pieces = [piece async for piece in self._blobs.stream(tenant_area(tenant), digest)]
        return await asyncio.to_thread(zlib.decompress, b"".join(pieces))
