"""Finds what a restore reads: the backup, and the blob stores that know what came after it.

A restore into a new blob store leaves `successors/TIME` with that store's location, in the backups'
destination and in the stores that it read. So restoring the same backup again finds its changes.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from lorafleet.errors import ConfigurationError, CorruptDataError, UnavailableError
from lorafleet_store import custody, journal
from lorafleet_store.backup import file as backup_file
from lorafleet_store.backup.file import Backup
from lorafleet_store.backup.repository import CATALOG, CATALOGS, Repository, stamp
from lorafleet_store.blobs import Blobs

SUCCESSORS = "successors"
NO_STORE = "none"

OptionsFor = Callable[[str], Mapping[str, str]]  # gives obstore's settings for a location


@dataclass(frozen=True)
class Sources:
    backup: Backup
    newest: Backup | None  # a later one at the same destination
    copy: Blobs | None  # a whole backup's blobs
    stores: dict[str, Blobs]  # that the fleet has used, by location, the most recent first
    not_found: list[str]  # the locations of those that are gone, or that kept no journal

    @property
    def all_blobs(self) -> list[Blobs]:
        return [*self.stores.values(), *filter(None, [self.copy])]

    async def leave_pointers(self, successor: str) -> None:
        for store in self.all_blobs:
            with suppress(UnavailableError):  # a destination may be read-only
                await store.write(f"{SUCCESSORS}/{stamp(datetime.now(UTC))}", successor.encode())


def is_bucket(location: str) -> bool:
    if "://" in location and not re.match("s3://.|gs://.", location):
        raise ConfigurationError(
            f"Give s3://bucket/prefix, gs://bucket/prefix or a path, not {location}."
        )
    return "://" in location


def absolute(location: str) -> str:
    if is_bucket(location):
        return location.rstrip("/")
    return str(Path(location).expanduser().resolve())


async def find_sources(source: str, old_store: str | None, options_for: OptionsFor) -> Sources:
    """`old_store` takes the place of the stores that the backups name."""
    backup, newest, copy = await _open_backup(absolute(source), options_for)
    stores: dict[str, Blobs] = {}
    not_found: list[str] = []

    async def look_in(location: str) -> None:
        if location in stores or location in not_found:
            return
        store, mark = await _open_store(location, options_for)
        if old_store and not mark:
            raise ConfigurationError(f"{location} is no fleet's blob store. Check --old-store.")
        if store and mark and (old_store or mark.descends_from(backup.lineage)):
            stores[location] = store
        if not (location in stores and mark and mark.format_version >= journal.FIRST_FORMAT):
            not_found.append(location)

    if old_store:
        if old_store != NO_STORE:
            await look_in(absolute(old_store))
        return Sources(backup, newest, copy, stores, not_found)

    since = {}  # each store's location, and when the fleet is last known to have had it
    for each in filter(None, (backup, newest)):
        if each.header.blob_store:
            since[location := absolute(each.header.blob_store)] = stamp(each.header.created)
            await look_in(location)
    for store in filter(None, [*stores.values(), copy]):
        for time in sorted(await store.sizes(SUCCESSORS)):
            # A fleet that was backed up after a restore has outlived that copy of itself.
            if time > stamp(backup.header.created):
                location = (await store.read(f"{SUCCESSORS}/{time}") or b"").decode()
                since[location] = max(time, since.get(location, ""))
                await look_in(location)
    in_order = sorted(stores, key=since.__getitem__, reverse=True)
    return Sources(backup, newest, copy, {each: stores[each] for each in in_order}, not_found)


async def _open_backup(
    source: str, options_for: OptionsFor
) -> tuple[Backup, Backup | None, Blobs | None]:
    location, _, catalog = source.rpartition(f"/{CATALOGS}/")
    if not CATALOG.fullmatch(catalog):
        location, catalog = source, ""
    if not _may_exist(location):
        return backup_file.read(Path(source)), None, None
    repository = Repository(location, options_for(location))
    if not (catalogs := await repository.catalogs()):
        raise ConfigurationError(
            f"{location} holds no finished backup. Name the folder or bucket that was given to "
            "`lorafleet backup`."
        )
    backup, newest = await repository.read(catalog or catalogs[-1]), None
    if catalog:
        with suppress(CorruptDataError):  # which may be why an earlier one was named
            newest = await repository.read(catalogs[-1])
    return backup, newest, repository.blobs


async def _open_store(
    location: str, options_for: OptionsFor
) -> tuple[Blobs | None, custody.Mark | None]:
    if not _may_exist(location):
        return None, None
    try:
        store = Blobs(location, options_for(location))
        return store, await custody.read_mark(store)
    except UnavailableError as error:
        raise UnavailableError(
            f"The old blob store {location} has the changes made since the backup, and cannot be "
            f"read. Nothing was changed. If it is lost for good, give --old-store {NO_STORE}. "
            f"{error}"
        ) from None


def _may_exist(location: str) -> bool:
    """Asked first, since opening a folder as a store would make it."""
    return is_bucket(location) or Path(location).is_dir()
