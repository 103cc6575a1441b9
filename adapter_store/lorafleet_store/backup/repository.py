"""A folder or a bucket's prefix that holds one fleet's full backups, which share their blobs.

backup.json            which fleet's backups these are
catalogs/TIME.jsonl    each backup's snapshot. It is written last, and so commits the backup
blobs/                 the snapshots' blobs, the archive and the journal, as in the blob store
"""

import asyncio
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pydantic import ValidationError

from lorafleet.errors import ConfigurationError, CorruptDataError
from lorafleet_store.archive import journal
from lorafleet_store.archive.files import KINDS, matches_checksum
from lorafleet_store.backup.snapshot import Snapshot, parse_snapshot, take_snapshot, write_snapshot
from lorafleet_store.blobs.disk import scratch_folder, translate_disk_full
from lorafleet_store.blobs.ownership import MARKER_PATH, OwnerMarker
from lorafleet_store.blobs.store import BASES, TENANTS, BlobStore
from lorafleet_store.database import Database, check_format

OWNER, CATALOGS, BLOBS = "backup.json", "catalogs", "blobs"
CATALOG_NAME = re.compile(r"[0-9]{8}T[0-9]{6}\.[0-9]{6}Z\.jsonl")
RECORD_AREAS = (journal.JOURNAL, *KINDS)  # in the order that events move, so that none is missed
COPIES_AT_ONCE = 4
MAX_RETRIES = 10


@dataclass
class CopyStats:
    num_files: int = 0
    num_bytes: int = 0

    def count(self, size: int) -> None:
        self.num_files += 1
        self.num_bytes += size


class BackupRepository:
    def __init__(self, location: str, options: Mapping[str, str]) -> None:
        self.location = location.rstrip("/")
        self._options = options
        self._root = BlobStore(location, options)

    @property
    def blobs(self) -> BlobStore:
        return BlobStore(f"{self.location}/{BLOBS}", self._options)

    async def catalogs(self) -> list[str]:
        """Returns the snapshots' file names, oldest first."""
        return sorted(filter(CATALOG_NAME.fullmatch, await self._root.sizes(CATALOGS)))

    async def read(self, catalog: str) -> Snapshot:
        path = f"{CATALOGS}/{catalog}"
        if (content := await self._root.read(path)) is None:
            raise ConfigurationError(f"{self.location} has no {path}. Check the name.")
        return parse_snapshot(content, f"{self.location}/{path}")

    async def back_up(
        self, database: Database, store: BlobStore, store_location: str
    ) -> tuple[Snapshot, CopyStats, list[str]]:
        """Takes a snapshot, and copies the blobs that the repository lacks.

        Returns the snapshot, how much was copied, and the paths that the blob store has lost.
        """
        backup = await take_snapshot(database, store_location)
        await self._check_owner(backup.lineage)
        await self._check_history(backup)
        blobs, copied = self.blobs, CopyStats()
        lost = await copy_blobs(backup.blobs(), [store], blobs, copied)
        for _ in range(MAX_RETRIES):
            if not lost:
                break
            # Their versions may just have been deleted. Those still in use are really lost.
            backup, earlier = await take_snapshot(database, store_location), lost
            if (lost := await copy_blobs(backup.blobs(), [store], blobs, copied)) <= earlier:
                break
        await copy_records(RECORD_AREAS, store, blobs, copied, replaces=True)
        present = {f"{kind}/{name}" for kind in KINDS for name in await blobs.sizes(kind)}
        lost |= backup.archive_files() - present

        name = f"{timestamp_name(backup.header.created)}.jsonl"
        await self._write_catalog(name, backup)
        await journal.trim(blobs, backup.archived)
        return backup, copied, sorted(lost)

    async def prune(self, keep: int) -> int:
        """Deletes all but the newest backups, with the blobs only they use. Returns how many."""
        blobs = self.blobs
        unreferenced, catalogs = set(await _blob_sizes(blobs)), await self.catalogs()
        for catalog in catalogs[-keep:]:
            unreferenced -= (await self.read(catalog)).blobs().keys()
        await self._root.delete(CATALOGS, catalogs[:-keep])
        for area, _, name in (path.partition("/") for path in unreferenced):
            await blobs.delete(area, [name])
        return len(catalogs[:-keep])

    async def _check_owner(self, lineage: str) -> None:
        """Rejects a live blob store or another fleet's repository, and claims an empty one."""
        for path in (MARKER_PATH, f"{BLOBS}/{MARKER_PATH}"):
            if await self._is_file(path):
                raise ConfigurationError(
                    f"{self.location} holds a fleet's own data. Back up somewhere else."
                )
        if (stored := await self._root.read(OWNER)) is None:
            owner = OwnerMarker(id=lineage)
            await self._root.write(OWNER, owner.model_dump_json().encode())
            return
        try:
            owner = OwnerMarker.model_validate_json(stored)
        except ValidationError:
            raise CorruptDataError(
                f"{self.location}/{OWNER} is damaged or not ours. Back up somewhere else."
            ) from None
        check_format(f"The backup in {self.location}", owner.format_version)
        if owner.id != lineage:
            raise ConfigurationError(
                f"{self.location} holds the backups of another fleet, or Redis has been emptied "
                "since. Nothing was changed. Restore from it, or back up somewhere else."
            )

    async def _check_history(self, backup: Snapshot) -> None:
        """Rejects a fleet that has diverged from the newest backup.

        Otherwise the two would apply each other's deletions at a restore.
        """
        for catalog in (await self.catalogs())[-1:]:
            with suppress(CorruptDataError):  # a damaged one must not stop the next
                if not backup.includes((await self.read(catalog)).position):
                    raise ConfigurationError(
                        f"The newest backup in {self.location} has changes that this fleet lacks, "
                        "so a copy of the fleet wrote it, or Redis has lost writes. Nothing was "
                        "changed. Back up somewhere else."
                    )

    async def _is_file(self, path: str) -> bool:
        if "://" not in self.location:
            return await asyncio.to_thread(Path(self.location, path).is_file)
        return await self._root.read(path) is not None

    async def _write_catalog(self, name: str, backup: Snapshot) -> None:
        with scratch_folder() as scratch:
            write_snapshot(backup, scratch / name)
            await self._root.write(f"{CATALOGS}/{name}", scratch / name)


def timestamp_name(time: datetime) -> str:
    """Formats a time in UTC as a file name that sorts."""
    return f"{time:%Y%m%dT%H%M%S.%f}Z"


async def copy_blobs(
    wanted: Mapping[str, int | None],
    sources: Sequence[BlobStore],
    target: BlobStore,
    copied: CopyStats,
) -> set[str]:
    """Copies each blob that the target lacks, from the first source that has it intact.

    `wanted` maps paths to sizes, with None if unknown. Returns the paths that no source has.
    """
    present, lost = await _blob_sizes(target), set[str]()
    missing = (
        p for p, size in wanted.items() if p not in present or size not in (None, present[p])
    )

    async def copy(path: str, file: Path) -> None:
        area, _, digest = path.rpartition("/")
        for source in sources:
            try:
                await source.fetch(area, digest, file)
            except CorruptDataError:
                continue
            await target.put(area, file, digest)
            copied.count((await asyncio.to_thread(file.stat)).st_size)
            return
        lost.add(path)

    async def work() -> None:
        with translate_disk_full("a copy of a blob"), scratch_folder() as scratch:
            for path in missing:
                await copy(path, scratch / "blob")

    await asyncio.gather(*(work() for _ in range(COPIES_AT_ONCE)))
    return lost


async def copy_records(
    areas: Collection[str],
    source: BlobStore,
    target: BlobStore,
    copied: CopyStats,
    replaces: bool = False,
) -> None:
    """Copies the files that the target lacks, and with `replaces` those whose size differs."""
    for area in areas:
        present = await target.sizes(area)
        for name, size in (await source.sizes(area)).items():
            if name in present and (not replaces or present[name] == size):
                continue
            content = await source.read(f"{area}/{name}")
            if content is not None and (area not in KINDS or matches_checksum(content)):
                await target.write(f"{area}/{name}", content)
                copied.count(len(content))


async def _blob_sizes(store: BlobStore) -> dict[str, int]:
    return {
        f"{area}/{name}": size
        for area in (BASES, TENANTS)
        for name, size in (await store.sizes(area)).items()
    }
