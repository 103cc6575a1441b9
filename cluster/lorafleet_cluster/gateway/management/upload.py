"""Receives the files of a push, and leaves them where intake can read them."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, TypeVar

from pydantic import BaseModel

from lorafleet.errors import (
    AdapterRefusedError,
    DeadlineExceededError,
    InvalidRequestError,
)
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.intake.sources import DeclareSize, check_files
from lorafleet_store.blobs.disk import (
    check_free_space,
    remove_abandoned_scratch,
    scratch_folder,
    translate_disk_full,
    write_above_floor,
)
from lorafleet_store.blobs.store import BlobStore, digest_of
from lorafleet_store.names import quoted

MAX_UPLOADS, MAX_UPLOADS_PER_TENANT = 32, 4  # at once. Each is spooled on this gateway's disk
UPLOAD_TIMEOUT_S = 3600
IDLE_S = 30  # how far an upload may fall behind MIN_BYTES_PER_S
MIN_BYTES_PER_S = 64 << 10
DECLARE_EVERY_BYTES = 8 << 20  # of a file whose size was not announced

T = TypeVar("T")


class FileHeader(BaseModel):
    """Announces one file of an upload."""

    path: str = ""
    size_bytes: int | None = 0  # None: it is the only file, and ends where the stream does


class UploadReceiver:
    """Spools uploads on this gateway's disk, and then leaves them in the blob store for intake."""

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._semaphore = FairSemaphore(MAX_UPLOADS, MAX_UPLOADS_PER_TENANT)
        self._threads = ThreadPoolExecutor(MAX_UPLOADS, "upload")
        remove_abandoned_scratch()

    async def receive(
        self,
        share: Share,
        files: Sequence[FileHeader],
        chunks: AsyncIterator[bytes],
        area: str,
        declare_size: DeclareSize,
    ) -> dict[str, str]:
        """Returns each path's digest. Nothing is stored until the whole upload has arrived."""
        size = sum(file.size_bytes or 0 for file in files)
        async with self._semaphore.acquire(share):
            with translate_disk_full("the upload"), scratch_folder() as spool:
                check_free_space(spool, size)
                await self._blobs.check_free_space(size)
                reader = _MinRateReader(chunks)
                copies = {file.path: spool / str(index) for index, file in enumerate(files)}
                for file in files:
                    with copies[file.path].open("wb") as output:
                        if file.size_bytes is None:
                            await self._spool_to_end(file.path, reader, output, declare_size)
                        else:
                            await self._spool(file.path, file.size_bytes, reader, output)
                while (chunk := await reader.read()) is not None:
                    if chunk:
                        raise InvalidRequestError("The upload has more bytes than it listed.")
                return await self._store(copies, area)

    async def _spool(
        self, path: str, size: int, reader: "_MinRateReader", output: BinaryIO
    ) -> None:
        while output.tell() < size:
            chunk = await reader.read()
            if chunk is None:
                raise AdapterRefusedError(
                    f"The upload is truncated: it ended after {output.tell():,} of the "
                    f"{size:,} bytes of {quoted(path)}. Push it again."
                )
            if output.tell() + len(chunk) > size:
                raise InvalidRequestError(
                    f"The upload has more bytes of {quoted(path)} than its header lists."
                )
            await self._write(output, chunk)

    async def _spool_to_end(
        self, path: str, reader: "_MinRateReader", output: BinaryIO, declare_size: DeclareSize
    ) -> None:
        """Spools a file of unknown size, and holds it to the limits and the quota as it grows."""
        size = declared = 0
        while (chunk := await reader.read()) is not None:
            size += len(chunk)
            check_files([(path, size)])
            if size - declared >= DECLARE_EVERY_BYTES:
                await declare_size(declared := size)
            await self._write(output, chunk)
        await declare_size(size)
        await self._blobs.check_free_space(size)

    async def _write(self, output: BinaryIO, chunk: bytes) -> None:
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self._threads, write_above_floor, output, chunk)

    async def _store(self, copies: Mapping[str, Path], area: str) -> dict[str, str]:
        digests: dict[str, str] = {}
        loop = asyncio.get_running_loop()
        try:
            for path, copy in copies.items():
                digest = await loop.run_in_executor(self._threads, digest_of, copy)
                digests[path] = await self._blobs.put(area, copy, digest)
        except BaseException:
            await self._blobs.discard(area, digests.values())  # while they are still reserved
            raise
        return digests


class _MinRateReader:
    """Reads an upload's chunks, and fails an upload that is too slow or too long.

    Waiting spends an allowance of time, and bytes earn it back. Our own delays cost nothing.
    """

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._allowance_s: float = IDLE_S
        self._deadline = time.monotonic() + UPLOAD_TIMEOUT_S

    async def read(self) -> bytes | None:
        """Returns the next chunk, or None after the last."""
        if (start := time.monotonic()) > self._deadline:
            raise DeadlineExceededError(
                f"The upload took over {UPLOAD_TIMEOUT_S} s. Push it from the hub or from a bucket."
            )
        chunk = await _next_within(self._chunks, self._allowance_s)
        earned_s = len(chunk or b"") / MIN_BYTES_PER_S
        self._allowance_s = min(self._allowance_s + earned_s - (time.monotonic() - start), IDLE_S)
        return chunk


async def receive_header(messages: AsyncIterator[T]) -> T | None:
    """Returns the first message of a push's stream, or fails as a stalled upload does."""
    return await _next_within(messages, IDLE_S)


async def _next_within(messages: AsyncIterator[T], timeout_s: float) -> T | None:
    try:
        async with asyncio.timeout(timeout_s):
            return await anext(messages, None)
    except TimeoutError:
        raise DeadlineExceededError(
            f"The upload stalled: it fell {IDLE_S} s behind the least rate of "
            f"{MIN_BYTES_PER_S >> 10} KiB/s. Push it again, or from the hub or a bucket."
        ) from None


async def at_min_rate(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Passes an upload's chunks on, and fails one that is too slow or too long."""
    reader = _MinRateReader(chunks)
    while (chunk := await reader.read()) is not None:
        yield chunk
