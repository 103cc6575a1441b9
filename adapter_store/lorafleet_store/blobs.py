"""Files named by their SHA-256, in a folder or an object store.

bases/DIGEST             a base's tokenizer
tenants/TENANT/DIGEST    canonical adapters, their tokenizers, and the files as pushed
uploads/ID/DIGEST        a push's or a pull's files, on their way to or from intake
partial/ID               in a folder only: a file that is being written
fleet                    whose blobs these are (`custody.py`)
"""

import asyncio
import hashlib
import logging
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore

from lorafleet.errors import ConfigurationError, CorruptDataError, UnavailableError
from lorafleet_store import transfers
from lorafleet_store.blob_folder import BlobFolder
from lorafleet_store.free_space import write_above_floor
from lorafleet_store.scratch import StorageError, needing_room
from lorafleet_store.transfers import cause_of, promptly

logger = logging.getLogger(__name__)

BASES, TENANTS, UPLOADS = "bases", "tenants", "uploads"
DISCARD_S = 5


def tenant_area(tenant: str) -> str:
    return f"{TENANTS}/{tenant}"


def new_upload_area() -> str:
    return f"{UPLOADS}/{uuid.uuid4().hex}"


class Blobs:
    """A store that is down, full or silent raises UnavailableError."""

    def __init__(self, location: str, options: Mapping[str, str] | None = None) -> None:
        """`location` is a folder, `s3://bucket/prefix` or `gs://bucket/prefix`."""
        try:
            self._store = transfers.open_store(location, dict(options or {}))
        except (BaseError, OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigurationError(
                f"Cannot open the blob store {location}. Check `blob_store` and `blob_options`: "
                f"{cause}"
            ) from None
        self._folder = BlobFolder(self._store) if isinstance(self._store, LocalStore) else None

    async def put(self, area: str, file: Path, digest: str | None = None) -> str:
        """Store a file durably, and return its digest. Storing it again mends a damaged copy."""
        digest = digest or await asyncio.to_thread(digest_of, file)
        await self.write(f"{area}/{digest}", file)
        return digest

    async def write(self, path: str, source: Path | bytes) -> None:
        """Bytes are the fleet's own records, which may use the space below a disk's floor."""
        with _answering("store a file"):
            if self._folder:
                await self._folder.write(path, source, _keeps_floor(path))
            else:
                await transfers.send(self._store, path, source)

    async def check_room(self, size: int) -> None:
        """Refuses early what a folder could not take now."""
        if self._folder:
            with _answering("store a file"):
                await self._folder.check_room(size)

    async def read(self, path: str) -> bytes | None:
        with _answering("fetch a file"), suppress(FileNotFoundError):
            response = await promptly(obstore.get_async(self._store, path))
            return bytes(await promptly(response.bytes_async()))
        return None

    async def fetch(self, area: str, digest: str, file: Path) -> None:
        with needing_room("a file from the blob store"), file.open("wb") as output:
            write = partial(write_above_floor, output) if _keeps_floor(area) else output.write
            async for chunk in self.stream(area, digest):
                await asyncio.to_thread(write, chunk)

    async def stream(self, area: str, digest: str) -> AsyncIterator[memoryview]:
        """A blob's bytes, which are known to be right only once the stream has ended well."""
        found = hashlib.sha256()
        with _answering("fetch a file"):
            try:
                response = await promptly(obstore.get_async(self._store, f"{area}/{digest}"))
            except FileNotFoundError as error:
                if transfers.NO_BUCKET in str(error):
                    raise
                raise CorruptDataError(f"Blob {digest[:12]} is missing from the store.") from None
            async for chunk in transfers.chunks(response):
                await asyncio.to_thread(found.update, chunk)
                yield chunk
        if found.hexdigest() != digest:
            raise CorruptDataError(
                f"Blob {digest[:12]} is truncated or damaged: it does not match its digest."
            )

    async def sizes(self, area: str) -> dict[str, int]:
        """Of all that is below it, by path from there."""
        with _answering("list its files"):
            return {
                path.removeprefix(f"{area}/"): size
                async for page in transfers.sizes(self._store, area)
                for path, size in page.items()
            }

    async def has_any(self, area: str) -> bool:
        with _answering("list its files"):
            return bool(await anext(transfers.sizes(self._store, area), None))

    async def delete(self, area: str, digests: Iterable[str]) -> None:
        with _answering("delete a file"):
            for digest in set(digests):
                with suppress(FileNotFoundError):
                    await promptly(obstore.delete_async(self._store, f"{area}/{digest}"))

    async def discard(self, area: str, digests: Iterable[str]) -> None:
        """For an upload's files. Nobody should wait or fail for it: the collector gets the rest."""
        with suppress(UnavailableError, TimeoutError):
            await asyncio.wait_for(self.delete(area, digests), DISCARD_S)

    async def clear_partial(self) -> None:
        if self._folder:
            with _answering("delete a file"):
                await self._folder.clear_partial()


def _keeps_floor(path: str) -> bool:
    """A base's tokenizer need not, or a disk that is nearly full would keep it from serving."""
    return path.partition("/")[0] != BASES


@contextmanager
def _answering(action: str) -> Iterator[None]:
    """The store's own message names buckets and paths, so it goes to the log alone."""
    try:
        yield
    except (BaseError, OSError) as error:
        logger.error("The blob store could not %s: %s", action, str(error) or cause_of(error))
        raise StorageError(
            f"The blob store could not {action}: {cause_of(error)}. Try again, or tell the fleet's "
            "operator."
        ) from error


def digest_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
