"""Receives the files of a push, and leaves them where intake can read them."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from lorafleet.errors import (
    AdapterRefusedError,
    DeadlineExceededError,
    InvalidRequestError,
)
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.intake.handover import FILES_AT_ONCE, SpooledSource, UploadedSource
from lorafleet_deployments.intake.sources import DeclareSize, check_files
from lorafleet_deployments.runtime.streams import run_together
from lorafleet_store.blobs.disk import (
    check_free_space,
    remove_abandoned_scratch,
    scratch_folder,
    translate_disk_full,
)
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.blobs.spooling import write_and_hash
from lorafleet_store.blobs.store import BlobStore, new_upload_area
from lorafleet_store.names import quoted

logger = logging.getLogger(__name__)

MAX_UPLOADS, MAX_UPLOADS_PER_TENANT = 32, 4  # at once. Each is spooled on this gateway's disk
UPLOAD_TIMEOUT_S = 3600
IDLE_S = 30  # how far an upload may fall behind MIN_BYTES_PER_S
MIN_BYTES_PER_S = 64 << 10
DECLARE_EVERY_BYTES = 8 << 20  # of a file whose size was not announced
ANSWER_WAIT_S = 1  # after an upload, for intake to say whether it can take the files from the disk
PUSH_REMEDY = "Push it over a faster link, or from the hub or a bucket."

T = TypeVar("T")
IntakeCanTake = Callable[[Path], Awaitable[bool]]


class FileHeader(BaseModel):
    """Announces one file of an upload."""

    path: str = ""
    size_bytes: int | None = 0  # None: it is the only file, and ends where the stream does


class UploadReceiver:
    """Spools uploads on this gateway's disk, and hands them to intake.

    An intake that shares the disk takes them from there. Any other gets them by the blob store.
    """

    def __init__(
        self, blobs: BlobStore, blob_leases: BlobLeases, intake_can_take: IntakeCanTake
    ) -> None:
        self._blobs = blobs
        self._blob_leases = blob_leases
        self._intake_can_take = intake_can_take
        self._semaphore = FairSemaphore(MAX_UPLOADS, MAX_UPLOADS_PER_TENANT)
        self._threads = ThreadPoolExecutor(MAX_UPLOADS, "upload")
        remove_abandoned_scratch()

    @asynccontextmanager
    async def receive(
        self,
        share: Share,
        files: Sequence[FileHeader],
        chunks: AsyncIterator[bytes],
        declare_size: DeclareSize,
    ) -> AsyncIterator[SpooledSource | UploadedSource]:
        """Yields where the files are during the block. None is stored until all have arrived."""
        area = new_upload_area()
        async with AsyncExitStack() as on_disk:
            await on_disk.enter_async_context(self._semaphore.acquire(share))
            with translate_disk_full("the upload"):
                spool = on_disk.enter_context(scratch_folder()) / area  # a path on no other node
                spool.mkdir(parents=True)
                asking = asyncio.create_task(self._ask_intake(spool))
                on_disk.callback(asking.cancel)
                digests = await self._spool_all(files, chunks, spool, declare_size)
            await asyncio.wait([asking], timeout=ANSWER_WAIT_S)
            if asking.done() and asking.result():
                yield SpooledSource(spool, digests)  # within its turn, since it is still on disk
                return
            with self._blob_leases.lease_upload(area):
                await self._store(spool, digests, area)
                await on_disk.aclose()
                yield UploadedSource(area, digests)

    async def _ask_intake(self, spool: Path) -> bool:
        try:
            return await self._intake_can_take(spool)
        except Exception as error:  # it may be back by the time that the upload is stored
            logger.debug("Intake did not say whether it shares this disk: %r", error)
            return False

    async def _spool_all(
        self,
        files: Sequence[FileHeader],
        chunks: AsyncIterator[bytes],
        spool: Path,
        declare_size: DeclareSize,
    ) -> dict[str, str]:
        """Writes each file to its path in the spool, and returns its digest."""
        size = sum(file.size_bytes or 0 for file in files)
        check_free_space(spool, size)
        await self._blobs.check_free_space(size)
        chunks, digests = at_min_rate(chunks, PUSH_REMEDY), {}
        for file in files:
            if file.size_bytes is None:
                content = self._read_to_end(file.path, chunks, declare_size)
            else:
                content = _read_listed(file.path, file.size_bytes, chunks)
            if (copy := spool / file.path).exists():  # on a disk that ignores case
                raise InvalidRequestError(f"The push has {quoted(file.path)} twice. List it once.")
            copy.parent.mkdir(parents=True, exist_ok=True)
            digests[file.path] = await write_and_hash(content, copy, self._threads)
        async for chunk in chunks:
            if chunk:
                raise InvalidRequestError("The upload has more bytes than it listed.")
        return digests

    async def _read_to_end(
        self, path: str, chunks: AsyncIterator[bytes], declare_size: DeclareSize
    ) -> AsyncIterator[bytes]:
        """Yields a file of unknown size, and holds it to the limits and the quota as it grows."""
        size = declared = 0
        async for chunk in chunks:
            size += len(chunk)
            check_files([(path, size)])
            if size - declared >= DECLARE_EVERY_BYTES:
                await declare_size(declared := size)
            yield chunk
        await declare_size(size)
        await self._blobs.check_free_space(size)

    async def _store(self, spool: Path, digests: Mapping[str, str], area: str) -> None:
        paths = {digest: path for path, digest in digests.items()}
        steps = (
            partial(self._blobs.adopt, area, spool / path, digest) for digest, path in paths.items()
        )
        try:
            await run_together(FILES_AT_ONCE, steps)
        except BaseException:
            await self._blobs.discard(area, digests.values())  # while they are still reserved
            raise


async def _read_listed(path: str, size: int, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yields a file whose size was announced."""
    received = 0
    while received < size:
        chunk = await anext(chunks, None)
        if chunk is None:
            raise AdapterRefusedError(
                f"The upload is truncated: it ended after {received:,} of the "
                f"{size:,} bytes of {quoted(path)}. Push it again."
            )
        if (received := received + len(chunk)) > size:
            raise InvalidRequestError(
                f"The upload has more bytes of {quoted(path)} than its header lists."
            )
        yield chunk


async def at_min_rate(chunks: AsyncIterator[bytes], remedy: str) -> AsyncIterator[bytes]:
    """Passes an upload's chunks on. One that is too slow or too long fails, with this remedy.

    Waiting spends an allowance of time, and bytes earn it back. Our own delays cost nothing.
    """
    allowance_s: float = IDLE_S
    deadline = time.monotonic() + UPLOAD_TIMEOUT_S
    while (start := time.monotonic()) <= deadline:
        if (chunk := await _next_within(chunks, allowance_s, remedy)) is None:
            return
        earned_s = len(chunk) / MIN_BYTES_PER_S
        allowance_s = min(allowance_s + earned_s - (time.monotonic() - start), IDLE_S)
        yield chunk
    raise DeadlineExceededError(f"The upload took over {UPLOAD_TIMEOUT_S} s. {remedy}")


async def receive_header(messages: AsyncIterator[T]) -> T | None:
    """Returns the first message of an upload's stream, or fails as a stalled upload does."""
    return await _next_within(messages, IDLE_S, "Send its header at once.")


async def _next_within(messages: AsyncIterator[T], timeout_s: float, remedy: str) -> T | None:
    try:
        async with asyncio.timeout(timeout_s):
            return await anext(messages, None)
    except TimeoutError:
        raise DeadlineExceededError(
            f"The upload stalled: it fell {IDLE_S} s behind the least rate of "
            f"{MIN_BYTES_PER_S >> 10} KiB/s. {remedy}"
        ) from None
