"""Files named by their SHA-256, in a folder or an object store.

bases/DIGEST             a base's tokenizer
tenants/TENANT/DIGEST    canonical adapters, their tokenizers, and the files as pushed
uploads/ID/DIGEST        a push's or a pull's files, on their way to or from intake
"""

import asyncio
import hashlib
import logging
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, from_url

from lorafleet.errors import ConfigurationError, CorruptDataError, UnavailableError

logger = logging.getLogger(__name__)

BASES = "bases"


def tenant_area(tenant: str) -> str:
    return f"tenants/{tenant}"


def upload_area(upload_id: str) -> str:
    return f"uploads/{upload_id}"


class Blobs:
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

    async def put(self, area: str, file: Path, digest: str | None = None) -> str:
        """Store a file durably, and return its digest. Storing it again mends a damaged copy."""
        digest = digest or await asyncio.to_thread(digest_of, file)
        with _answering("store a file"):
            await obstore.put_async(self._store, f"{area}/{digest}", file)
            if isinstance(self._store, LocalStore) and self._store.prefix:
                await asyncio.to_thread(_flush, self._store.prefix, f"{area}/{digest}")
        return digest

    async def fetch(self, area: str, digest: str, file: Path) -> None:
        with _answering("fetch a file"), file.open("wb") as output:
            async for chunk in self.stream(area, digest):
                await asyncio.to_thread(output.write, chunk)

    async def stream(self, area: str, digest: str) -> AsyncIterator[memoryview]:
        """A blob's bytes, which are known to be right only once the stream has ended well."""
        found = hashlib.sha256()
        with _answering("fetch a file"):
            try:
                response = await obstore.get_async(self._store, f"{area}/{digest}")
            except FileNotFoundError:
                raise CorruptDataError(f"Blob {digest[:12]} is missing from the store.") from None
            async for chunk in response:
                await asyncio.to_thread(found.update, chunk)
                yield memoryview(chunk)
        if found.hexdigest() != digest:
            raise CorruptDataError(
                f"Blob {digest[:12]} is truncated or damaged: it does not match its digest."
            )

    async def delete(self, area: str, digests: Iterable[str]) -> None:
        with _answering("delete a file"):
            for digest in set(digests):
                with suppress(FileNotFoundError):
                    await obstore.delete_async(self._store, f"{area}/{digest}")


def open_store(location: str, options: Any) -> ObjectStore:
    if "://" not in location:
        return LocalStore(location, mkdir=True, automatic_cleanup=True)
    endpoint = options.get("endpoint") or os.environ.get("AWS_ENDPOINT_URL", "")
    return from_url(
        location,
        config=options,
        # The default limit is on a whole download, which a large adapter may outlast.
        client_options={
            "allow_http": endpoint.startswith("http://"),
            "timeout": timedelta(minutes=10),
        },
        # Requests are waiting, so give up in seconds rather than minutes.
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=20)},
    )


@contextmanager
def _answering(action: str) -> Iterator[None]:
    """The store's own message names buckets and paths, so it goes to the log alone."""
    try:
        yield
    except (BaseError, OSError) as error:
        logger.error("The blob store could not %s: %s", action, error)
        cause = getattr(error, "strerror", None) or "the fleet's log has the cause"
        raise UnavailableError(f"The blob store could not {action}: {cause}.") from error


def digest_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _flush(root: Path, name: str) -> None:
    """The catalog is about to name this blob, so it must survive a power cut too."""
    for path in (Path(name), *Path(name).parents):
        descriptor = os.open(root / path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
