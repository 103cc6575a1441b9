"""Moves bytes to and from an object store. Each step raises TimeoutError if it makes no progress.

The library's limit is on a whole request, and would cut off a slow reader of a large adapter.
"""

import asyncio
import os
import re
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
JOINED_BYTES_PER_S = 50 << 20  # S3 may take minutes to join a large file's parts
FIRST_RETRY_S = 0.4  # so that three outlast GCS's limit of one write a second to an object
NO_BUCKET = "NoSuchBucket"
# By what the library's message holds, since it has one class for most failures.
CAUSES = {
    NO_BUCKET: "the bucket does not exist",
    "redirect without LOCATION": "the bucket is not in the configured region",
    "status code: 401": "the credentials were refused",
    "status code: 403": "the credentials were refused",
}

T = TypeVar("T")


def open_store(location: str, options: Any) -> ObjectStore:
    if "://" not in location:
        return LocalStore(location, mkdir=True, automatic_cleanup=True)
    # The library knows an endpoint under several names, both there and in the options.
    endpoints = [value for name, value in os.environ.items() if name.startswith("AWS_ENDPOINT")]
    is_plain = any(value.startswith("http://") for value in (*options.values(), *endpoints))
    return from_url(
        location,
        config=options,
        client_options={"allow_http": is_plain, "timeout": timedelta(days=1)},
        # Requests are waiting, so give up in seconds rather than minutes.
        retry_config={
            "max_retries": 3,
            "backoff": {"init_backoff": timedelta(seconds=FIRST_RETRY_S)},
        },
    )


def cause_of(error: Exception) -> str:
    """For anybody to read. The library's own message names endpoints and paths."""
    if isinstance(error, TimeoutError):
        return "it stopped answering"
    if code := re.search(r"Os \{\s*code: (\d+)", str(error)):  # as the library prints an errno
        return os.strerror(int(code[1]))
    known = next((cause for sign, cause in CAUSES.items() if sign in str(error)), None)
    return known or getattr(error, "strerror", None) or "the fleet's log has the cause"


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
            limit.reschedule(now() + SILENCE_S)
            yield part
        limit.reschedule(now() + SILENCE_S + file.tell() // JOINED_BYTES_PER_S)

    now = asyncio.get_running_loop().time
    with source.open("rb") as file:
        async with asyncio.timeout(SILENCE_S) as limit:
            await obstore.put_async(
                store, path, parts(), chunk_size=PART_BYTES, max_concurrency=PARTS_AT_ONCE
            )
