"""Selects and checks a push's files before any is transferred, and downloads from buckets.

`s3://` and `gs://` sources are read with the operator's credentials, where it allows that.
"""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath

import obstore
from obstore.exceptions import BaseError
from obstore.store import ObjectStore

from lorafleet.adapter_files import (
    PISSA_UNCONVERTED,
    select_files,
    select_parent_files,
    with_companions,
)
from lorafleet.errors import (
    AdapterRefusedError,
    InvalidRequestError,
    PermissionDeniedError,
    UnavailableError,
)
from lorafleet_deployments.intake.jobs import MAX_BYTES, MAX_FILES, TIME_LIMIT_S
from lorafleet_store.blobs.disk import translate_disk_full, write_above_floor
from lorafleet_store.blobs.store import (
    describe_store_error,
    iter_chunks,
    list_sizes,
    open_store,
    with_stall_timeout,
)
from lorafleet_store.names import quoted

logger = logging.getLogger(__name__)

BUCKET_SCHEMES = ("s3://", "gs://")
MAX_PATH_BYTES = 255
MAX_LISTED_OBJECTS = 100_000
# Nothing that a store could decode or resolve, so that a path leads where it seems to.
BUCKET_URI = re.compile(
    r"(?P<bucket>(s3|gs)://[a-z0-9][a-z0-9._-]{0,221})(?P<path>(/\w[\w .+=,@:()-]{0,254}){0,32})/?"
)

# Is given the files' total size before they are downloaded, and may raise to refuse them.
DeclareSize = Callable[[int], Awaitable[None]]


def select_source_files(sizes: Mapping[str, int], path: str) -> dict[str, str]:
    """Selects and checks the files of the adapter at `path`, which is a folder or a file.

    `sizes` lists the source. Returns each selected file's path there, by its name in the push.
    """
    top = path.rpartition("/")[0] if path in sizes else path
    prefix = f"{top}/" if top else ""
    below = [each.removeprefix(prefix) for each in sizes if each.startswith(prefix)]
    if path in sizes:
        file = PurePosixPath(path.removeprefix(prefix))
        names = sorted(map(str, with_companions(file, map(PurePosixPath, below))))
    else:
        names = select_files(below)
    parent, _, folder = top.rpartition("/")
    in_parent = {PurePosixPath(p).name: p for p in sizes if p.rpartition("/")[0] == parent}
    above = {name: in_parent[name] for name in select_parent_files(names, in_parent)}
    # Only its folder's name gives an unconverted PiSSA adapter away.
    kept = f"{folder}/" if above or folder in PISSA_UNCONVERTED else ""
    chosen = {kept + name: prefix + name for name in names} | above
    check_files([(name, sizes[each]) for name, each in chosen.items()])
    return chosen


def check_files(files: Sequence[tuple[str, int]]) -> None:
    """Rejects a push, given as paths and sizes, that is too large or has an unsafe path.

    Intake lays these paths out on its own disk, so none may lead out of its folder.
    """
    total = sum(size for _, size in files)
    if len(files) > MAX_FILES or total > MAX_BYTES:
        raise AdapterRefusedError(
            f"The push has {len(files):,} files and {total:,} bytes, and the limits are "
            f"{MAX_FILES:,} and {MAX_BYTES:,}. Push the adapter's own folder alone."
        )
    for path, size in files:
        if (
            {"", ".", ".."} & set(path.split("/"))
            or not path.isprintable()
            or len(path.encode()) > MAX_PATH_BYTES
            or size < 0
        ):
            raise InvalidRequestError(
                f"Cannot take the file {quoted(path)}. Give its size, and a path of up to "
                f"{MAX_PATH_BYTES} bytes that is relative to the adapter's folder."
            )
    in_order = sorted(f"{path}/" for path, _ in files)  # so a folder's files follow its name
    if any(later.startswith(earlier) for earlier, later in pairwise(in_order)):
        raise InvalidRequestError("The push uses one path twice. List each file once.")


@dataclass(frozen=True)
class BucketUri:
    """A checked `s3://` or `gs://` address."""

    bucket: str  # with its scheme
    path: str  # empty for the whole bucket

    @classmethod
    def parse(cls, uri: str) -> "BucketUri":
        if not (match := BUCKET_URI.fullmatch(uri)):
            raise InvalidRequestError(
                f"{quoted(uri)} is not s3://bucket/path or gs://bucket/path. Each part of the path "
                "must start with a letter or a digit, and may also hold spaces and _.+=,@:()-"
            )
        return cls(match["bucket"], match["path"][1:])

    def __str__(self) -> str:
        return f"{self.bucket}/{self.path}".rstrip("/")


class BucketReader:
    """Downloads tenants' pushes from the prefixes that the operator has allowed them."""

    def __init__(self, blob_store: str, blob_options: Mapping[str, str]) -> None:
        self._blob_store = blob_store.rstrip("/")
        self._blob_options = blob_options

    async def download(
        self,
        uri: str,
        allowed: Sequence[str],
        folder: Path,
        declare_size: DeclareSize | None = None,
    ) -> str:
        """Fills the folder with the adapter's files, and returns the URI in its normal form."""
        source = BucketUri.parse(uri)
        self.check_access(source, allowed)
        is_same_scheme = self._blob_store[:5] == uri[:5]
        options = self._blob_options if is_same_scheme else {}
        await download_from_bucket(source, options, folder, declare_size)
        return str(source)

    def check_access(self, location: BucketUri, allowed: Sequence[str]) -> None:
        """Rejects a location outside the allowed prefixes, or one that overlaps the blob store."""
        source = str(location)
        # Every tenant's adapters are in the blob store, whatever prefixes were granted.
        is_blob_store = _is_under(source, self._blob_store) or _is_under(self._blob_store, source)
        if is_blob_store or not any(_is_under(source, prefix) for prefix in allowed):
            raise PermissionDeniedError(
                f"This tenant may not push from {source}. Its prefixes are: "
                f"{', '.join(allowed) or 'none'}. The operator sets them with `lorafleet tenants "
                "update --source`, outside the fleet's own blob store."
            )


async def download_from_bucket(
    source: BucketUri,
    options: Mapping[str, str],
    folder: Path,
    declare_size: DeclareSize | None = None,
) -> None:
    """Fills the folder with the adapter's files. It does not check who may read them."""
    limit = asyncio.timeout(TIME_LIMIT_S)
    try:
        store = open_store(source.bucket, dict(options))
        async with limit:
            sizes = await _list_objects(store, source)
            chosen = select_source_files(sizes, source.path)
            if declare_size:
                await declare_size(sum(sizes[path] for path in chosen.values()))
            for name, path in chosen.items():
                await _download_object(store, path, sizes[path], folder / name)
    except (BaseError, OSError, ValueError) as error:
        logger.warning("Could not read %s: %r", source, error)  # it may name our endpoint
        cause = f"it took over {TIME_LIMIT_S} s" if limit.expired() else describe_store_error(error)
        raise UnavailableError(
            f"{source} could not be read: {cause}. Try again, or download it yourself and push "
            "the folder."
        ) from None


def _is_under(uri: str, prefix: str) -> bool:
    return f"{uri}/".startswith(f"{prefix}/")


async def _list_objects(store: ObjectStore, source: BucketUri) -> dict[str, int]:
    """Returns the size of each object under the path, or of the one object that it names.

    A single object comes alone, since its neighbours may lie outside the tenant's prefix.
    """
    sizes: dict[str, int] = {}
    async for page in list_sizes(store, source.path or None):
        sizes |= {path: size for path, size in page.items() if path != source.path}
        if len(sizes) > MAX_LISTED_OBJECTS:
            raise AdapterRefusedError(
                f"{source} has over {MAX_LISTED_OBJECTS:,} objects. Name the adapter's own folder."
            )
    if not sizes and source.path:
        with suppress(FileNotFoundError):
            head = await with_stall_timeout(obstore.head_async(store, source.path))
            sizes[source.path] = head["size"]
    if not sizes:
        raise AdapterRefusedError(f"There is nothing at {source}. Check the spelling.")
    return sizes


async def _download_object(store: ObjectStore, path: str, size: int, file: Path) -> None:
    response = await with_stall_timeout(obstore.get_async(store, path))
    if response.meta["size"] != size:  # the limits were checked against the listing
        raise AdapterRefusedError(f"{quoted(path)} changed during the push. Push it again.")
    with translate_disk_full("the download"):
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as output:
            async for chunk in iter_chunks(response):
                await asyncio.to_thread(write_above_floor, output, chunk)
