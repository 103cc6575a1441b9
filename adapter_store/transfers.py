"""Moves bytes to and from an object store. Each step raises TimeoutError if it makes no progress.

The library limits only a whole request, which for a large adapter has to be minutes.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import obstore
from obstore.store import LocalStore, ObjectStore, from_url

SILENCE_S = 20  # for one answer, one chunk, or one part
CHUNK_BYTES = 1 << 20
PART_BYTES = 5 << 20  # the least that S3 takes
PARTS_AT_ONCE = 4

T = TypeVar("T")


def open_store(location: str, options: Any) -> ObjectStore:
    if "://" not in location:
        return LocalStore(location, mkdir=True, automatic_cleanup=True)
    endpoint = options.get("endpoint") or os.environ.get("AWS_ENDPOINT_URL", "")
    return from_url(
        location,
        config=options,
        client_options={
            "allow_http": endpoint.startswith("http://"),
            "timeout": timedelta(minutes=10),
        },
        # Requests are waiting, so give up in seconds rather than minutes.
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=SILENCE_S)},
    )


async def promptly(step: Awaitable[T]) -> T:
    async with asyncio.timeout(SILENCE_S):
        return await step


async def chunks(response: "obstore.GetResult") -> AsyncIterator[memoryview]:
    stream = response.stream(CHUNK_BYTES)
    while (chunk := await promptly(anext(stream, None))) is not None:
        yield memoryview(chunk)


async def sizes(store: ObjectStore, prefix: str | None) -> AsyncIterator[dict[str, int]]:
    """By path, a page at a time."""
    pages = obstore.list(store, prefix, chunk_size=1000)
    while page := await promptly(anext(pages, None)):
        yield {meta["path"]: meta["size"] for meta in page}


async def send(store: ObjectStore, path: str, source: Path | bytes) -> None:
    if isinstance(source, bytes) or (await asyncio.to_thread(source.stat)).st_size <= PART_BYTES:
        await promptly(obstore.put_async(store, path, source))
        return

    async def parts() -> AsyncIterator[bytes]:
        """The store asks for the next only once it has room for it."""
        while part := await asyncio.to_thread(file.read, PART_BYTES):
            limit.reschedule(asyncio.get_running_loop().time() + SILENCE_S)
            yield part

    with source.open("rb") as file:
        async with asyncio.timeout(SILENCE_S) as limit:
            await obstore.put_async(
                store, path, parts(), chunk_size=PART_BYTES, max_concurrency=PARTS_AT_ONCE
            )
