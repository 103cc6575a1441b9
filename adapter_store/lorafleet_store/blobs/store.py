"""The blob store: files named by their SHA-256, in a folder or an object store.

bases/DIGEST             a base's tokenizer
tenants/TENANT/DIGEST    canonical adapters, their tokenizers, and the files as pushed
uploads/ID/DIGEST        a push's or a pull's files, on their way to or from intake
partial/ID               in a folder only: a file that is being written
fleet                    which fleet owns these blobs (`ownership.py`)

An area is the part of a path before the digest.
"""

import asyncio
import hashlib
import logging
import os
import re
import time
import uuid
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, from_url

from lorafleet.errors import ConfigurationError, CorruptDataError, UnavailableError
from lorafleet_store.blobs.disk import (
    StorageError,
    check_free_space,
    fsync,
    translate_disk_full,
    write_above_floor,
)
from lorafleet_store.blobs.hashing import digest_of
from lorafleet_store.blobs.spooling import write_and_hash

logger = logging.getLogger(__name__)

BASES, TENANTS, UPLOADS, PARTIAL = "bases", "tenants", "uploads", "partial"

# obstore's own timeout is on a whole request, and would cut off a slow reader of a large adapter.
STALL_TIMEOUT_S = 20  # for one answer, one chunk, or one part
DISCARD_TIMEOUT_S = 5
FSYNC_TIMEOUT_S = 60  # gigabytes may be waiting in the page cache
ABANDONED_S = 2 * FSYNC_TIMEOUT_S  # the age at which a partial file's writer must be dead
CHUNK_BYTES = 1 << 20
PART_BYTES = 5 << 20  # the least that S3 takes
PARTS_AT_ONCE = 4
JOINED_BYTES_PER_S = 50 << 20  # S3 may take minutes to join a large file's parts
FIRST_RETRY_S = 0.4  # so that three outlast GCS's limit of one write a second to an object
NO_BUCKET = "NoSuchBucket"
# By a substring of obstore's message, since it has one exception class for most failures.
ERROR_CAUSES = {
    NO_BUCKET: "the bucket does not exist",
    "redirect without LOCATION": "the bucket is not in the configured region",
    "status code: 401": "the credentials were refused",
    "status code: 403": "the credentials were refused",
}

T = TypeVar("T")


def tenant_area(tenant: str) -> str:
    return f"{TENANTS}/{tenant}"


def new_upload_area() -> str:
    return f"{UPLOADS}/{uuid.uuid4().hex}"


class BlobStore:
    """Reads and writes blobs. A store that is down, full or stalled raises UnavailableError."""

    def __init__(self, location: str, options: Mapping[str, str] | None = None) -> None:
        """`location` is a folder, `s3://bucket/prefix` or `gs://bucket/prefix`."""
        try:
            self._store = open_store(location, dict(options or {}))
        except (BaseError, OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigurationError(
                f"Cannot open the blob store {location}. Check `blob_store` and `blob_options`: "
                f"{cause}"
            ) from None
        self._folder = _Folder(self._store) if isinstance(self._store, LocalStore) else None

    async def put(self, area: str, file: Path, digest: str | None = None) -> str:
        """Stores a file durably, and returns its digest. Storing it again repairs a bad copy."""
        digest = digest or await asyncio.to_thread(digest_of, file)
        await self.write(f"{area}/{digest}", file)
        return digest

    async def adopt(self, area: str, file: Path, digest: str) -> None:
        """Like `put`, for a file that will never change. A folder on its disk takes no copy."""
        with _translate_store_errors("store a file"):
            if self._folder and await self._folder.link(f"{area}/{digest}", file):
                return
        await self.put(area, file, digest)

    def is_on_disk_of(self, path: Path) -> bool:
        """Whether this is a folder on that disk, where `adopt` flushes the file itself."""
        return bool(self._folder and self._folder.device == path.stat().st_dev)

    async def copy(self, source: str, area: str, digest: str, size: int) -> None:
        """Copies a blob from the area `source`, without its bytes leaving the store."""
        if self._folder:
            await self.adopt(area, self._folder.root / source / digest, digest)
            return
        with _translate_store_errors("store a file"):
            async with asyncio.timeout(STALL_TIMEOUT_S + size // JOINED_BYTES_PER_S):
                await obstore.copy_async(self._store, f"{source}/{digest}", f"{area}/{digest}")

    async def write(self, path: str, source: Path | bytes) -> None:
        """Stores a file or bytes at a path.

        Bytes are the fleet's own records, which may use the space below a disk's floor.
        """
        with _translate_store_errors("store a file"):
            if self._folder:
                await self._folder.write(path, source, _keeps_floor(path))
            else:
                await upload_object(self._store, path, source)

    async def check_free_space(self, size: int) -> None:
        """Rejects up front a size that a folder could not take now."""
        if self._folder:
            with _translate_store_errors("store a file"):
                await self._folder.check_free_space(size)

    async def read(self, path: str) -> bytes | None:
        """Returns a small file's content, or None if it does not exist."""
        with _translate_store_errors("fetch a file"), suppress(FileNotFoundError):
            response = await with_stall_timeout(obstore.get_async(self._store, path))
            return bytes(await with_stall_timeout(response.bytes_async()))
        return None

    async def fetch(self, area: str, digest: str, file: Path) -> None:
        """Downloads a blob to a file, and verifies its digest."""
        with translate_disk_full("a file from the blob store"):
            async with aclosing(self._download(area, digest)) as chunks:
                found = await write_and_hash(chunks, file, keeps_floor=_keeps_floor(area))
        _check_digest(found, digest)

    async def stream(self, area: str, digest: str) -> AsyncIterator[memoryview]:
        """Yields a blob's bytes. They are verified only once the stream has ended."""
        found = hashlib.sha256()
        async with aclosing(self._download(area, digest)) as chunks:
            async for chunk in chunks:
                await asyncio.to_thread(found.update, chunk)
                yield chunk
        _check_digest(found.hexdigest(), digest)

    async def _download(self, area: str, digest: str) -> AsyncGenerator[memoryview, None]:
        path = f"{area}/{digest}"
        with _translate_store_errors("fetch a file"):
            try:
                if self._folder:
                    chunks = await self._folder.open(path)
                else:
                    response = await with_stall_timeout(obstore.get_async(self._store, path))
                    chunks = iter_chunks(response)
            except FileNotFoundError as error:
                if NO_BUCKET in str(error):
                    raise
                raise CorruptDataError(f"Blob {digest[:12]} is missing from the store.") from None
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk

    async def sizes(self, area: str) -> dict[str, int]:
        """Returns the size of each file below an area, by its path from there."""
        with _translate_store_errors("list its files"):
            return {
                path.removeprefix(f"{area}/"): size
                async for page in list_sizes(self._store, area)
                for path, size in page.items()
            }

    async def has_any(self, area: str) -> bool:
        with _translate_store_errors("list its files"):
            return bool(await anext(list_sizes(self._store, area), None))

    async def delete(self, area: str, digests: Iterable[str]) -> None:
        """Deletes blobs, ignoring those that are gone already."""
        with _translate_store_errors("delete a file"):
            for digest in set(digests):
                with suppress(FileNotFoundError):
                    await with_stall_timeout(obstore.delete_async(self._store, f"{area}/{digest}"))

    async def discard(self, area: str, digests: Iterable[str]) -> None:
        """Deletes an upload's files if that is quick. The garbage collector gets the rest."""
        with suppress(UnavailableError, TimeoutError):
            await asyncio.wait_for(self.delete(area, digests), DISCARD_TIMEOUT_S)

    async def clear_partial(self) -> None:
        """Deletes the half-written files that dead writers have left in a folder."""
        if self._folder:
            with _translate_store_errors("delete a file"):
                await self._folder.clear_partial()


def _check_digest(found: str, digest: str) -> None:
    if found != digest:
        raise CorruptDataError(
            f"Blob {digest[:12]} is truncated or damaged: it does not match its digest."
        )


def _keeps_floor(path: str) -> bool:
    """Whether a write respects the floor of free space.

    A base's tokenizer does not, or a nearly full disk would keep the base from serving.
    """
    return path.partition("/")[0] != BASES


@contextmanager
def _translate_store_errors(action: str) -> Iterator[None]:
    """Turns obstore's errors into StorageError. They name buckets and paths, so are only logged."""
    try:
        yield
    except (BaseError, OSError) as error:
        cause = describe_store_error(error)
        logger.error("The blob store could not %s: %s", action, str(error) or cause)
        raise StorageError(
            f"The blob store could not {action}: {cause}. Try again, or tell the fleet's operator."
        ) from error


class _Folder:
    """A blob store that is a folder. obstore never calls fsync there, and reads 8 KiB at a time."""

    def __init__(self, store: LocalStore) -> None:
        assert store.prefix
        self._store = store
        self.root = store.prefix
        self.device = self.root.stat().st_dev
        self._threads = ThreadPoolExecutor()  # its own, since a hung mount never frees them

    async def open(self, path: str) -> AsyncGenerator[memoryview, None]:
        """Opens a file, and returns its chunks. Either raises TimeoutError if it stalls."""

        async def chunks() -> AsyncGenerator[memoryview, None]:
            try:
                while chunk := await with_stall_timeout(self._in_thread(file.read, CHUNK_BYTES)):
                    yield memoryview(chunk)
            finally:
                self._threads.submit(file.close)  # not awaited: it may hang too

        file = await with_stall_timeout(self._in_thread(lambda: (self.root / path).open("rb")))
        return chunks()

    async def write(self, path: str, source: Path | bytes, keeps_floor: bool) -> None:
        """Writes, flushes and then renames a file, so that a power cut spoils no good copy."""
        temporary = f"{PARTIAL}/{uuid.uuid4().hex}"
        if keeps_floor and isinstance(source, Path):
            await self._copy(source, self.root / temporary)
        else:
            await upload_object(self._store, temporary, source)
        await self._publish(temporary, path)

    async def link(self, path: str, source: Path) -> bool:
        """Like `write`, by a hard link. Returns False if the file systems allow none."""
        temporary = f"{PARTIAL}/{uuid.uuid4().hex}"
        try:
            await with_stall_timeout(self._in_thread(_link, source, self.root / temporary))
        except TimeoutError:
            raise
        except OSError:
            return False
        await self._publish(temporary, path)
        return True

    async def check_free_space(self, size: int) -> None:
        await with_stall_timeout(self._in_thread(check_free_space, self.root, size))

    async def clear_partial(self) -> None:
        """Deletes partial files by age, since nodes that share a folder may not share locks."""
        await self._in_thread(_clear_abandoned, self.root / PARTIAL)

    async def _publish(self, temporary: str, path: str) -> None:
        await self._in_thread(fsync, self.root / temporary)
        await with_stall_timeout(obstore.rename_async(self._store, temporary, path))
        for folder in Path(path).parents:
            await self._in_thread(fsync, self.root / folder)

    async def _copy(self, source: Path, copy: Path) -> None:
        """Copies in chunks. obstore would queue parts where no free-space check sees them."""
        size = (await asyncio.to_thread(source.stat)).st_size
        try:
            await with_stall_timeout(self._in_thread(_create, copy, size))
            for start in range(0, size, CHUNK_BYTES):
                await with_stall_timeout(self._in_thread(_copy_chunk, source, copy, start))
        except BaseException:
            self._threads.submit(copy.unlink, missing_ok=True)  # not awaited: it may hang too
            raise

    async def _in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        async with asyncio.timeout(FSYNC_TIMEOUT_S):
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


def _create(file: Path, size: int) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    check_free_space(file.parent, size)
    file.touch()


def _link(source: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    os.utime(source)  # or one that has waited for long would be taken for abandoned
    link.hardlink_to(source)


def _copy_chunk(source: Path, copy: Path, start: int) -> None:
    with source.open("rb") as reading, copy.open("r+b") as writing:
        reading.seek(start)
        writing.seek(start)
        write_above_floor(writing, reading.read(CHUNK_BYTES))


def _clear_abandoned(folder: Path) -> None:
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):
            if time.time() - file.stat().st_mtime > ABANDONED_S:
                file.unlink()


def open_store(location: str, options: Any) -> ObjectStore:
    """Returns obstore's client for a folder or a bucket's URL."""
    if "://" not in location:
        return LocalStore(location, mkdir=True, automatic_cleanup=True)
    # obstore knows an endpoint under several names, both there and in the options.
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


def describe_store_error(error: Exception) -> str:
    """Returns a cause that is safe to show to anybody: one without endpoints or paths."""
    if isinstance(error, TimeoutError):
        return "it stopped answering"
    if code := re.search(r"Os \{\s*code: (\d+)", str(error)):  # as obstore prints an errno
        return os.strerror(int(code[1]))
    known = next((cause for sign, cause in ERROR_CAUSES.items() if sign in str(error)), None)
    return known or getattr(error, "strerror", None) or "the fleet's log has the cause"


async def with_stall_timeout(step: Awaitable[T]) -> T:
    """Awaits one step of a transfer, and raises TimeoutError if it stalls."""
    async with asyncio.timeout(STALL_TIMEOUT_S):
        return await step


async def list_sizes(store: ObjectStore, prefix: str | None) -> AsyncIterator[dict[str, int]]:
    """Yields the sizes of the objects under a prefix by path, a page at a time."""
    pages = obstore.list(store, prefix, chunk_size=1000)
    while page := await with_stall_timeout(anext(pages, None)):
        yield {meta["path"]: meta["size"] for meta in page}


async def upload_object(store: ObjectStore, path: str, source: Path | bytes) -> None:
    """Uploads a file or bytes, in parts if it is large. Raises TimeoutError if it stalls."""
    if isinstance(source, bytes) or (await asyncio.to_thread(source.stat)).st_size <= PART_BYTES:
        await with_stall_timeout(obstore.put_async(store, path, source))
        return

    async def parts() -> AsyncIterator[bytes]:
        """obstore asks for the next part only once it has room for it."""
        while part := await asyncio.to_thread(file.read, PART_BYTES):
            limit.reschedule(now() + STALL_TIMEOUT_S)
            yield part
        limit.reschedule(now() + STALL_TIMEOUT_S + file.tell() // JOINED_BYTES_PER_S)

    now = asyncio.get_running_loop().time
    with source.open("rb") as file:
        async with asyncio.timeout(STALL_TIMEOUT_S) as limit:
            await obstore.put_async(
                store, path, parts(), chunk_size=PART_BYTES, max_concurrency=PARTS_AT_ONCE
            )


async def iter_chunks(response: "obstore.GetResult") -> AsyncGenerator[memoryview, None]:
    """Yields a download's bytes in chunks. Raises TimeoutError if it stalls."""
    stream = response.stream(CHUNK_BYTES)
    while (chunk := await with_stall_timeout(anext(stream, None))) is not None:
        yield memoryview(chunk)
