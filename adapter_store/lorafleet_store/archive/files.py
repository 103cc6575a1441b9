"""The archive's Parquet files, their manifest, and the pagination of scans over them.

A file is `KIND/DAY/PART-SHARD.parquet`, and docs/tenants.md gives its columns.

archive:KIND    the manifest, a hash: `DAY PART` -> the shards that it has files for

A part is archived once it is in the manifest, and until then Redis has all of it. A day has one
part, and more only if records came after it had been moved. All of a tenant's rows are in one
shard, so reading them takes a sixteenth of the bytes.
"""

import asyncio
import hashlib
import io
import re
import secrets
import zlib
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import polars as pl
from cachetools import TTLCache

from lorafleet.errors import CorruptDataError
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.database import Database, Page, PageRequest, redis_key

Kind = Literal["usage", "audit"]
KINDS: tuple[Kind, ...] = ("usage", "audit")
NUM_SHARDS = 16  # part of the stored format
FILE_NAME = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2})/([0-9]+)-([0-9]{2})\.parquet")
# Parquet has no checksum of a whole file. Ours is in the footer, computed with this in its place.
BLANK_CHECKSUM = b"sha256:" + b"0" * 64
MAX_OPEN_SCANS = 32  # each may hold a day of the fleet's rows
SCAN_TTL_S = 60

Row = tuple[Any, ...]
Scan = AsyncIterator[pl.DataFrame]


class DayPart(NamedTuple):
    day: str  # in UTC, as 2027-01-31
    number: int


Manifest = dict[DayPart, list[int]]  # each with its shards


def shard_of(tenant: str) -> int:
    return zlib.crc32(tenant.encode()) % NUM_SHARDS


def manifest_key(kind: Kind) -> str:
    return redis_key("archive", kind)


def path_of(kind: Kind, part: DayPart, shard: int) -> str:
    return f"{kind}/{part.day}/{part.number}-{shard:02}.parquet"


def parse_manifest(fields: Mapping[str, str]) -> Manifest:
    return {
        DayPart(field[:10], int(field[11:])): list(map(int, shards.split()))
        for field, shards in fields.items()
    }


def paths_of(kind: Kind, manifest: Mapping[str, str]) -> set[str]:
    """Returns the path of every file that a stored manifest lists."""
    parts = parse_manifest(manifest)
    return {path_of(kind, part, shard) for part, shards in parts.items() for shard in shards}


def manifest_entry(part: DayPart, shards: Iterable[int]) -> tuple[str, str]:
    """Returns a part's field and value in the manifest."""
    return f"{part.day} {part.number}", " ".join(map(str, sorted(shards)))


class ArchiveFiles:
    """The files of one kind. `defaults` fill the schema's last columns in files that lack them."""

    def __init__(
        self,
        kind: Kind,
        schema: pl.Schema,
        database: Database,
        store: BlobStore,
        defaults: Mapping[str, object] = {},
    ) -> None:
        self._defaults = defaults
        self._kind = kind
        self._schema = schema
        self._database = database
        self._store = store

    async def manifest(self) -> Manifest:
        return parse_manifest(await self._database.hgetall(manifest_key(self._kind)))

    async def next_part(self, day: str) -> DayPart:
        """Returns a day's first part that is not archived."""
        part, archived = DayPart(day, 0), await self.manifest()
        while part in archived:
            part = DayPart(day, part.number + 1)
        return part

    async def unlisted(self) -> list[DayPart]:
        """Returns the stored parts that the manifest lacks, as after a restore. Oldest first."""
        return sorted((await self._list_stored()).keys() - (await self.manifest()).keys())

    async def read(self, parts: Manifest, tenant: str | None) -> pl.DataFrame:
        """Returns these parts' rows, in no order. A tenant of None means all tenants."""

        async def read(path: str) -> pl.DataFrame:
            content = await self._store.read(path)
            rows = await asyncio.to_thread(_decode, path, content, tenant)
            absent = {
                name: pl.lit(value) for name, value in self._defaults.items() if name not in rows
            }
            return rows.with_columns(**absent)

        paths = [
            path_of(self._kind, part, shard)
            for part, shards in parts.items()
            for shard in shards
            if tenant is None or shard == shard_of(tenant)
        ]
        return pl.concat([self._schema.to_frame(), *await asyncio.gather(*map(read, paths))])

    async def write(
        self, part: DayPart, rows: pl.DataFrame, merge: Callable[[pl.DataFrame], pl.DataFrame]
    ) -> list[int]:
        """Stores a part's rows, and returns the shards that it has.

        A file may exist already, from an interrupted move or from before a restore. `merge` sorts
        the old and new rows and combines duplicates, so a file never loses anything.
        """
        existing = (await self._list_stored(part.day)).get(part, [])
        shards = {tenant: shard_of(tenant) for tenant in rows["tenant"].unique()}
        for shard in set(shards.values()):
            old = await self.read({part: [shard]} if shard in existing else {}, None)
            tenants = [tenant for tenant, each in shards.items() if each == shard]
            both = pl.concat([old, rows.filter(pl.col("tenant").is_in(tenants))])
            if not (new := await asyncio.to_thread(merge, both)).equals(old):
                content = await asyncio.to_thread(_encode, new)
                await self._store.write(path_of(self._kind, part, shard), content)
        return sorted({*existing, *shards.values()})

    async def _list_stored(self, day: str = "") -> Manifest:
        parts: Manifest = {}
        for name in await self._store.sizes(f"{self._kind}/{day}" if day else self._kind):
            if match := FILE_NAME.fullmatch(f"{day}/{name}" if day else name):
                parts.setdefault(DayPart(match[1], int(match[2])), []).append(int(match[3]))
        return parts


class ScanPaginator:
    """Cuts long scans into pages, and keeps them open so that listing takes linear time.

    A token also has its last row's position, so any other gateway can scan on from there.
    """

    def __init__(self, position_of: Callable[[Row], str]) -> None:
        self._position_of = position_of
        self._open: TTLCache[Hashable, tuple[pl.DataFrame, Scan]] = TTLCache(
            MAX_OPEN_SCANS, SCAN_TTL_S
        )

    async def page(
        self, query: Hashable, page_request: PageRequest, scan_after: Callable[[str], Scan]
    ) -> Page[Row]:
        """Returns a page of a scan.

        `query` is all that selects the rows. `scan_after` starts a scan after a position, which is
        empty for the first page.
        """
        try:
            rest, scan = self._open.pop((query, page_request.token))
        except KeyError:
            rest, scan = pl.DataFrame(), scan_after(page_request.token.partition(".")[0])
        while len(rest) <= page_request.size and (more := await anext(scan, None)) is not None:
            rest = pl.concat([rest, more]) if len(rest) else more
        rows = rest.head(page_request.size).rows()
        if len(rest) <= page_request.size:
            return Page(rows, "")
        token = f"{self._position_of(rows[-1])}.{secrets.token_hex(8)}"
        self._open[query, token] = rest.slice(page_request.size), scan
        return Page(rows, token)


async def missing_files(database: Database, store: BlobStore) -> list[str]:
    """Returns the paths that the manifests list and the blob store lacks."""
    missing: list[str] = []
    for kind in KINDS:
        paths = paths_of(kind, await database.hgetall(manifest_key(kind)))
        missing += sorted(paths - {f"{kind}/{name}" for name in await store.sizes(kind)})
    return missing


def matches_checksum(content: bytes) -> bool:
    """Whether a file matches the checksum in its footer."""
    start = content.rfind(b"sha256:")
    found, blank = (
        content[start : start + len(BLANK_CHECKSUM)],
        BLANK_CHECKSUM + content[start + len(BLANK_CHECKSUM) :],
    )
    return found == _checksum(content[:start] + blank)


def _checksum(blank: bytes) -> bytes:
    return b"sha256:" + hashlib.sha256(blank).hexdigest().encode()


def _encode(rows: pl.DataFrame) -> bytes:
    rows.write_parquet(
        file := io.BytesIO(), metadata={"lorafleet.checksum": BLANK_CHECKSUM.decode()}
    )
    before, _, after = (blank := file.getvalue()).rpartition(BLANK_CHECKSUM)
    return before + _checksum(blank) + after


def _decode(path: str, content: bytes | None, tenant: str | None) -> pl.DataFrame:
    if content is None or not matches_checksum(content):
        raise CorruptDataError(
            f"The archive's file {path} is {'missing' if content is None else 'damaged'}. The "
            "operator can copy it back into the blob store from a backup."
        )
    rows = pl.read_parquet(content)
    return rows.filter(tenant=tenant) if tenant else rows
