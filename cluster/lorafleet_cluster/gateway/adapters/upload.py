"""Receives a push's files, and leaves them in the blob store for intake."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

from lorafleet.errors import AdapterRefusedError, DeadlineExceededError, InvalidRequestError
from lorafleet.v1.adapters_pb2 import PushAdapterRequest, PushHeader, UploadedFile
from lorafleet_deployments.sharing.shares import Share
from lorafleet_deployments.sharing.turns import Turns
from lorafleet_store.blobs import Blobs, digest_of
from lorafleet_store.free_space import check_room, write_above_floor
from lorafleet_store.names import quoted
from lorafleet_store.scratch import clear_abandoned, needing_room, scratch_folder

AT_ONCE, FOR_A_TENANT = 32, 4  # each is spooled on this disk
TIME_LIMIT_S = 3600
IDLE_S = 30
MIN_BYTES_PER_S = 64 << 10


class Uploads:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._turns = Turns(AT_ONCE, FOR_A_TENANT)
        self._threads = ThreadPoolExecutor(AT_ONCE, "upload")
        clear_abandoned()

    async def receive(
        self,
        share: Share,
        files: Sequence[UploadedFile],
        messages: AsyncIterator[PushAdapterRequest],
        area: str,
    ) -> dict[str, str]:
        """Returns each path's digest. Nothing is stored until the whole upload has arrived."""
        size = sum(file.size_bytes for file in files)
        async with self._turns.take(share):
            with needing_room("the upload"), scratch_folder() as spool:
                check_room(spool, size)
                await self._blobs.check_room(size)
                copies = await _spool(files, _Paced(messages), spool, self._threads)
                return await self._store(copies, area)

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


async def header_of(messages: AsyncIterator[PushAdapterRequest]) -> PushHeader:
    return (await _Paced(messages).next() or PushAdapterRequest()).header


class _Paced:
    """Waiting spends an allowance of time, and bytes earn it back. Our own delays cost nothing."""

    def __init__(self, messages: AsyncIterator[PushAdapterRequest]) -> None:
        self._messages = messages
        self._allowance_s: float = IDLE_S
        self._end = time.monotonic() + TIME_LIMIT_S

    async def next(self) -> PushAdapterRequest | None:
        if (start := time.monotonic()) > self._end:
            raise DeadlineExceededError(
                f"The upload took over {TIME_LIMIT_S} s. Push it from the hub or from a bucket."
            )
        try:
            async with asyncio.timeout(self._allowance_s):
                message = await anext(self._messages, None)
        except TimeoutError:
            raise DeadlineExceededError(
                f"The upload stalled: it fell {IDLE_S} s behind the least rate of "
                f"{MIN_BYTES_PER_S >> 10} KiB/s. Push it again, or from the hub or a bucket."
            ) from None
        earned_s = len(message.chunk) / MIN_BYTES_PER_S if message else 0
        self._allowance_s = min(self._allowance_s + earned_s - (time.monotonic() - start), IDLE_S)
        return message


async def _spool(
    files: Sequence[UploadedFile], messages: _Paced, spool: Path, threads: Executor
) -> dict[str, Path]:
    copies = {file.path: spool / str(index) for index, file in enumerate(files)}
    for file in files:
        await _receive_file(file, messages, copies[file.path], threads)
    while (message := await messages.next()) is not None:
        if message.chunk:
            raise InvalidRequestError("The upload has more bytes than it listed.")
    return copies


async def _receive_file(
    file: UploadedFile, messages: _Paced, copy: Path, threads: Executor
) -> None:
    loop = asyncio.get_running_loop()
    with copy.open("wb") as output:
        while output.tell() < file.size_bytes:
            message = await messages.next()
            if message is None:
                raise AdapterRefusedError(
                    f"The upload is truncated: it ended after {output.tell():,} of the "
                    f"{file.size_bytes:,} bytes of {quoted(file.path)}. Push it again."
                )
            if output.tell() + len(message.chunk) > file.size_bytes:
                raise InvalidRequestError(
                    f"The upload has more bytes of {quoted(file.path)} than its header lists."
                )
            await loop.run_in_executor(threads, write_above_floor, output, message.chunk)
