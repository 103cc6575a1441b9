"""Receives a push's files, and leaves them in the blob store for intake."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from adapter_store.blobs import Blobs
from adapter_store.names import quoted
from lorafleet.errors import AdapterRefusedError, DeadlineExceededError, InvalidRequestError
from lorafleet.v1.adapters_pb2 import PushAdapterRequest, UploadedFile

TIME_LIMIT_S = 3600


async def receive(
    files: Sequence[UploadedFile],
    messages: AsyncIterator[PushAdapterRequest],
    blobs: Blobs,
    area: str,
) -> dict[str, str]:
    """Returns each path's digest. Nothing is stored until the whole upload has arrived."""
    with tempfile.TemporaryDirectory(prefix="lorafleet-upload-") as scratch:
        copies = {file.path: Path(scratch, str(index)) for index, file in enumerate(files)}
        try:
            async with asyncio.timeout(TIME_LIMIT_S):
                for file in files:
                    await _receive_file(file, messages, copies[file.path])
                async for message in messages:
                    if message.chunk:
                        raise InvalidRequestError("The upload has more bytes than it listed.")
        except TimeoutError:
            raise DeadlineExceededError(
                f"The upload took over {TIME_LIMIT_S} s. Push it from the hub or from a bucket."
            ) from None
        return {path: await blobs.put(area, copy) for path, copy in copies.items()}


async def _receive_file(
    file: UploadedFile, messages: AsyncIterator[PushAdapterRequest], copy: Path
) -> None:
    with copy.open("wb") as output:
        while output.tell() < file.size_bytes:
            message = await anext(messages, None)
            if message is None:
                raise AdapterRefusedError(
                    f"The upload is truncated: it ended after {output.tell():,} of the "
                    f"{file.size_bytes:,} bytes of {quoted(file.path)}. Push it again."
                )
            if output.tell() + len(message.chunk) > file.size_bytes:
                raise InvalidRequestError(
                    f"The upload has more bytes of {quoted(file.path)} than its header lists."
                )
            await asyncio.to_thread(output.write, message.chunk)
