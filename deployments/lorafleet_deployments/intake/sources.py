"""Selects and checks a push's files before any is transferred, and downloads them from buckets."""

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
from lorafleet_store.blobs import store as transfers
from lorafleet_store.blobs.disk import translate_disk_full, write_above_floor
from lorafleet_store.blobs.store import describe_store_error, open_store, with_stall_timeout
from lorafleet_store.names import quoted

# Which of a source's files are taken, and the limits on them, before any is transferred.


MAX_BYTES = 4 * 2**30
MAX_FILES = 1000
MAX_PATH_BYTES = 255


def select_source_files(sizes: Mapping[str, int], path: str) -> dict[str, str]:
    """The files of the adapter at `path`, a folder or a file: each one's new name -> its path."""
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
    """Intake lays these paths out on its own disk, so none may lead out of its folder."""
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


# Downloads `s3://` and `gs://` sources with the operator's credentials, where it allows that.


logger = logging.getLogger(__name__)

BUCKET_SCHEMES = ("s3://", "gs://")
TIME_LIMIT_S = 600
MAX_LISTED = 100_000
# Nothing that a store could decode or resolve, so that a path leads where it seems to.
BUCKET_URI = re.compile(
    r"(?P<bucket>(s3|gs)://[a-z0-9][a-z0-9._-]{0,221})(?P<path>(/\w[\w .+=,@:()-]{0,254}){0,32})/?"
)

Declare = Callable[[int], Awaitable[None]]  # is told the files' size first, and may refuse them


@dataclass(frozen=True)
class BucketUri:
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
    """What tenants may read."""

    def __init__(self, blob_store: str, blob_options: Mapping[str, str]) -> None:
        self._blob_store = blob_store.rstrip("/")
        self._blob_options = blob_options

    async def download(
        self, uri: str, allowed: Sequence[str], folder: Path, declare: Declare | None = None
    ) -> str:
        source = BucketUri.parse(uri)
        self.check_access(source, allowed)
        options = self._blob_options if self._blob_store[:5] == uri[:5] else {}
        await download_from_bucket(source, options, folder, declare)
        return str(source)

    def check_access(self, location: BucketUri, allowed: Sequence[str]) -> None:
        source = str(location)
        # Every tenant's adapters are in the blob store, whatever prefixes were granted.
        is_ours = _is_under(source, self._blob_store) or _is_under(self._blob_store, source)
        if is_ours or not any(_is_under(source, prefix) for prefix in allowed):
            raise PermissionDeniedError(
                f"This tenant may not push from {source}. Its prefixes are: "
                f"{', '.join(allowed) or 'none'}. The operator sets them with `lorafleet tenants "
                "update --source`, outside the fleet's own blob store."
            )


async def download_from_bucket(
    source: BucketUri, options: Mapping[str, str], folder: Path, declare: Declare | None = None
) -> None:
    limit = asyncio.timeout(TIME_LIMIT_S)
    try:
        store = open_store(source.bucket, dict(options))
        async with limit:
            sizes = await _list(store, source)
            chosen = select_source_files(sizes, source.path)
            if declare:
                await declare(sum(sizes[path] for path in chosen.values()))
            for name, path in chosen.items():
                await _copy(store, path, sizes[path], folder / name)
    except (BaseError, OSError, ValueError) as error:
        logger.warning("Could not read %s: %r", source, error)  # it may name our endpoint
        cause = f"it took over {TIME_LIMIT_S} s" if limit.expired() else describe_store_error(error)
        raise UnavailableError(
            f"{source} could not be read: {cause}. Try again, or download it yourself and push "
            "the folder."
        ) from None


def _is_under(uri: str, prefix: str) -> bool:
    return f"{uri}/".startswith(f"{prefix}/")


async def _list(store: ObjectStore, source: BucketUri) -> dict[str, int]:
    """A single object comes alone, since its neighbours may lie outside the tenant's prefix."""
    sizes: dict[str, int] = {}
    async for page in transfers.list_sizes(store, source.path or None):
        sizes |= {path: size for path, size in page.items() if path != source.path}
        if len(sizes) > MAX_LISTED:
            raise AdapterRefusedError(
                f"{source} has over {MAX_LISTED:,} objects. Name the adapter's own folder."
            )
    if not sizes and source.path:
        with suppress(FileNotFoundError):
            sizes[source.path] = (await with_stall_timeout(obstore.head_async(store, source.path)))[
                "size"
            ]
    if not sizes:
        raise AdapterRefusedError(f"There is nothing at {source}. Check the spelling.")
    return sizes


async def _copy(store: ObjectStore, path: str, size: int, file: Path) -> None:
    response = await with_stall_timeout(obstore.get_async(store, path))
    if response.meta["size"] != size:  # the limits were checked against the listing
        raise AdapterRefusedError(f"{quoted(path)} changed during the push. Push it again.")
    with translate_disk_full("the download"):
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as output:
            async for chunk in transfers.iter_chunks(response):
                await asyncio.to_thread(write_above_floor, output, chunk)
