"""Downloads `s3://` and `gs://` sources with the operator's credentials, where it allows that."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import obstore
from obstore.exceptions import BaseError
from obstore.store import ObjectStore

from lorafleet.errors import (
    AdapterRefusedError,
    InvalidRequestError,
    PermissionDeniedError,
    UnavailableError,
)
from lorafleet_deployments.intake import listing
from lorafleet_deployments.intake.capped import TIME_LIMIT_S
from lorafleet_store import transfers
from lorafleet_store.free_space import write_above_floor
from lorafleet_store.names import quoted
from lorafleet_store.scratch import needing_room
from lorafleet_store.transfers import cause_of, open_store, promptly

logger = logging.getLogger(__name__)

SCHEMES = ("s3://", "gs://")
MAX_LISTED = 100_000
# Nothing that a store could decode or resolve, so that a path leads where it seems to.
URI = re.compile(
    r"(?P<bucket>(s3|gs)://[a-z0-9][a-z0-9._-]{0,221})(?P<path>(/\w[\w .+=,@:()-]{0,254}){0,32})/?"
)

Declare = Callable[[int], Awaitable[None]]  # is told the files' size first, and may refuse them


@dataclass(frozen=True)
class Location:
    bucket: str  # with its scheme
    path: str  # empty for the whole bucket

    @classmethod
    def parse(cls, uri: str) -> "Location":
        if not (match := URI.fullmatch(uri)):
            raise InvalidRequestError(
                f"{quoted(uri)} is not s3://bucket/path or gs://bucket/path. Each part of the path "
                "must start with a letter or a digit, and may also hold spaces and _.+=,@:()-"
            )
        return cls(match["bucket"], match["path"][1:])

    def __str__(self) -> str:
        return f"{self.bucket}/{self.path}".rstrip("/")


class Buckets:
    """What tenants may read."""

    def __init__(self, blob_store: str, blob_options: Mapping[str, str]) -> None:
        self._blob_store = blob_store.rstrip("/")
        self._blob_options = blob_options

    async def download(
        self, uri: str, allowed: Sequence[str], folder: Path, declare: Declare | None = None
    ) -> str:
        source = Location.parse(uri)
        self.check_access(source, allowed)
        options = self._blob_options if self._blob_store[:5] == uri[:5] else {}
        await download(source, options, folder, declare)
        return str(source)

    def check_access(self, location: Location, allowed: Sequence[str]) -> None:
        source = str(location)
        # Every tenant's adapters are in the blob store, whatever prefixes were granted.
        is_ours = _is_under(source, self._blob_store) or _is_under(self._blob_store, source)
        if is_ours or not any(_is_under(source, prefix) for prefix in allowed):
            raise PermissionDeniedError(
                f"This tenant may not push from {source}. Its prefixes are: "
                f"{', '.join(allowed) or 'none'}. The operator sets them with `lorafleet tenants "
                "update --source`, outside the fleet's own blob store."
            )


async def download(
    source: Location, options: Mapping[str, str], folder: Path, declare: Declare | None = None
) -> None:
    limit = asyncio.timeout(TIME_LIMIT_S)
    try:
        store = open_store(source.bucket, dict(options))
        async with limit:
            sizes = await _list(store, source)
            chosen = listing.choose(sizes, source.path)
            if declare:
                await declare(sum(sizes[path] for path in chosen.values()))
            for name, path in chosen.items():
                await _copy(store, path, sizes[path], folder / name)
    except (BaseError, OSError, ValueError) as error:
        logger.warning("Could not read %s: %r", source, error)  # it may name our endpoint
        cause = f"it took over {TIME_LIMIT_S} s" if limit.expired() else cause_of(error)
        raise UnavailableError(
            f"{source} could not be read: {cause}. Try again, or download it yourself and push "
            "the folder."
        ) from None


def _is_under(uri: str, prefix: str) -> bool:
    return f"{uri}/".startswith(f"{prefix}/")


async def _list(store: ObjectStore, source: Location) -> dict[str, int]:
    """A single object comes alone, since its neighbours may lie outside the tenant's prefix."""
    sizes: dict[str, int] = {}
    async for page in transfers.sizes(store, source.path or None):
        sizes |= {path: size for path, size in page.items() if path != source.path}
        if len(sizes) > MAX_LISTED:
            raise AdapterRefusedError(
                f"{source} has over {MAX_LISTED:,} objects. Name the adapter's own folder."
            )
    if not sizes and source.path:
        with suppress(FileNotFoundError):
            sizes[source.path] = (await promptly(obstore.head_async(store, source.path)))["size"]
    if not sizes:
        raise AdapterRefusedError(f"There is nothing at {source}. Check the spelling.")
    return sizes


async def _copy(store: ObjectStore, path: str, size: int, file: Path) -> None:
    response = await promptly(obstore.get_async(store, path))
    if response.meta["size"] != size:  # the limits were checked against the listing
        raise AdapterRefusedError(f"{quoted(path)} changed during the push. Push it again.")
    with needing_room("the download"):
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as output:
            async for chunk in transfers.chunks(response):
                await asyncio.to_thread(write_above_floor, output, chunk)
