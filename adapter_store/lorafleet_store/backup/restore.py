"""Restores a backup into an empty Redis, and replays the changes that must never be undone.

`find_sources` finds the backup, and the blob stores that know what came after it. `restore` loads
the snapshot, and then replays what was revoked, suspended, deleted or numbered since. Until its
last step, nothing else will open that Redis.
"""

import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from lorafleet.errors import ConfigurationError, CorruptDataError, UnavailableError
from lorafleet_store import audit
from lorafleet_store.archive import journal
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.audit import AuditEvent
from lorafleet_store.backup.repository import (
    CATALOG_NAME,
    CATALOGS,
    RECORD_AREAS,
    BackupRepository,
    CopyStats,
    copy_blobs,
    copy_records,
    timestamp_name,
)
from lorafleet_store.backup.snapshot import (
    HashKey,
    Snapshot,
    SnapshotEntry,
    SortedSetKey,
    StreamKey,
    StringKey,
    blob_paths,
    read_snapshot,
)
from lorafleet_store.blobs.ownership import CLI_ACTOR, OwnerMarker, read_marker
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.catalog.reads import ALIASES, Catalog, adapter_key
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.database import (
    FLEET_KEY,
    Database,
    check_format,
    iter_pages,
    migrate,
    redis_key,
    tenant_key,
    transaction,
)
from lorafleet_store.fleet.warm_adapters import WarmAdapters
from lorafleet_store.inventory import all_versions
from lorafleet_store.names import DEFAULT_TENANT, Reference
from lorafleet_store.records import Alias, Retention
from lorafleet_store.tenant_deletion import delete_tenant
from lorafleet_store.tenants.api_keys import ADMIN_KEY_ID, ApiKeys
from lorafleet_store.tenants.tenants import Tenant, Tenants, TenantState
from lorafleet_store.tenants.usage import SENDER_KEPT_S, SENDERS, SPOOL

SUCCESSORS = "successors"
NO_STORE = "none"  # as --old-store: the old blob store is lost
BATCH = 1000  # about how many fields, members or events go in one transaction
STATES: dict[str, TenantState] = {"tenant.suspend": "suspended", "tenant.resume": "active"}

OptionsFor = Callable[[str], Mapping[str, str]]  # gives obstore's settings for a location
Subject = tuple[str, str]  # a tenant, and one of its adapters or keys


@dataclass(frozen=True)
class RestoreSources:
    """Everything that a restore reads."""

    backup: Snapshot
    newest: Snapshot | None  # a later one at the same destination
    copy: BlobStore | None  # the blobs of a full backup
    stores: dict[str, BlobStore]  # that the fleet has used, by location, the most recent first
    not_found: list[str]  # the locations of those that are gone, or that kept no journal

    @property
    def all_blobs(self) -> list[BlobStore]:
        return [*self.stores.values(), *filter(None, [self.copy])]

    async def record_successor(self, successor: str) -> None:
        """Writes the new blob store's location to `successors/TIME` in each source.

        Restoring the same backup again then finds the changes that the restored fleet has made.
        """
        for store in self.all_blobs:
            with suppress(UnavailableError):  # a destination may be read-only
                await store.write(
                    f"{SUCCESSORS}/{timestamp_name(datetime.now(UTC))}", successor.encode()
                )


def is_bucket(location: str) -> bool:
    """Whether a location is a bucket's URL and not a path. It rejects other URLs."""
    if "://" in location and not re.match("s3://.|gs://.", location):
        raise ConfigurationError(
            f"Give s3://bucket/prefix, gs://bucket/prefix or a path, not {location}."
        )
    return "://" in location


def absolute_location(location: str) -> str:
    if is_bucket(location):
        return location.rstrip("/")
    return str(Path(location).expanduser().resolve())


async def find_sources(
    source: str, old_store: str | None, options_for: OptionsFor
) -> RestoreSources:
    """Opens a backup and the blob stores that it names, or `old_store` in their place."""
    backup, newest, copy = await _open_backup(absolute_location(source), options_for)
    stores: dict[str, BlobStore] = {}
    not_found: list[str] = []

    async def look_in(location: str) -> None:
        if location in stores or location in not_found:
            return
        store, marker = await _open_store(location, options_for)
        if old_store and not marker:
            raise ConfigurationError(f"{location} is no fleet's blob store. Check --old-store.")
        if store and marker and (old_store or marker.descends_from(backup.lineage)):
            stores[location] = store
        if not (location in stores and marker and marker.format_version >= journal.FIRST_FORMAT):
            not_found.append(location)

    if old_store:
        if old_store != NO_STORE:
            await look_in(absolute_location(old_store))
        return RestoreSources(backup, newest, copy, stores, not_found)

    since = {}  # each store's location, and when the fleet is last known to have had it
    for each in filter(None, (backup, newest)):
        if each.header.blob_store:
            location = absolute_location(each.header.blob_store)
            since[location] = timestamp_name(each.header.created)
            await look_in(location)
    for store in filter(None, [*stores.values(), copy]):
        for time in sorted(await store.sizes(SUCCESSORS)):
            # A restore from before the backup left only a side copy, since this fleet ran on.
            if time > timestamp_name(backup.header.created):
                location = (await store.read(f"{SUCCESSORS}/{time}") or b"").decode()
                since[location] = max(time, since.get(location, ""))
                await look_in(location)
    in_order = sorted(stores, key=since.__getitem__, reverse=True)
    return RestoreSources(
        backup, newest, copy, {each: stores[each] for each in in_order}, not_found
    )


async def _open_backup(
    source: str, options_for: OptionsFor
) -> tuple[Snapshot, Snapshot | None, BlobStore | None]:
    """Returns the snapshot, the newest one if another was named, and the repository's blobs."""
    location, _, catalog = source.rpartition(f"/{CATALOGS}/")
    if not CATALOG_NAME.fullmatch(catalog):
        location, catalog = source, ""
    if not _may_exist(location):
        return read_snapshot(Path(source)), None, None
    repository = BackupRepository(location, options_for(location))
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
) -> tuple[BlobStore | None, OwnerMarker | None]:
    if not _may_exist(location):
        return None, None
    try:
        store = BlobStore(location, options_for(location))
        return store, await read_marker(store)
    except UnavailableError as error:
        raise UnavailableError(
            f"The old blob store {location} has the changes made since the backup, and cannot be "
            f"read. Nothing was changed. If it is lost for good, give --old-store {NO_STORE}. "
            f"{error}"
        ) from None


def _may_exist(location: str) -> bool:
    """Whether a location is safe to open. Opening a missing folder as a store would create it."""
    return is_bucket(location) or Path(location).is_dir()


@dataclass(frozen=True)
class ReplayLosses:
    """What an operator has to put right after a restore."""

    aliases: list[str] = field(default_factory=list)  # gone, as their versions had been pruned
    tenants: list[str] = field(default_factory=list)  # made later, and so suspended and empty


@dataclass(frozen=True)
class RestoreResult:
    known_until: datetime  # the time of the last change that it knows of
    num_later_events: int = 0
    losses: ReplayLosses = field(default_factory=ReplayLosses)


async def restore(
    database: Database,
    sources: RestoreSources,
    store: BlobStore | None,
    is_rehearsal: bool = False,
    undeletes: bool = False,
) -> RestoreResult:
    """Restores a fleet under a new id, since the one that was backed up may still be running.

    `store` is the restored fleet's, and gets the blobs that it lacks. A rehearsal starts a lineage
    of its own. `undeletes` keeps the adapters, versions and aliases that were deleted after the
    backup.
    """
    fleet, backup = uuid.uuid4().hex, sources.backup

    async def write(entries: Sequence[SnapshotEntry]) -> None:
        for batch in _batches(entries):
            await transaction(database, partial(_write, fleet, batch), FLEET_KEY)

    names = {"id": fleet, "lineage": fleet if is_rehearsal else backup.lineage}
    await transaction(database, partial(_begin, names, backup), FLEET_KEY)
    leftovers = {name async for name in database.scan_iter(redis_key("*"), BATCH)} - {FLEET_KEY}
    if leftovers:
        await transaction(database, partial(_clear, fleet, leftovers), FLEET_KEY)
    await write(backup.entries)
    await migrate(database)

    restored = RestoreResult(backup.header.created)
    if store:
        for source in sources.all_blobs:
            await copy_records(RECORD_AREAS, source, store, CopyStats())
        for source in list(sources.stores.values())[:1]:  # each has taken over its predecessor's
            await copy_records([SPOOL], source, store, CopyStats())
        await write(await _later_entries(sources, store))
        restored = await _replay(database, backup, store, undeletes)
        versions = [version async for version in all_versions(database)]
        wanted = blob_paths(versions, await Catalog(database).bases())
        await copy_blobs(wanted, sources.all_blobs, store, CopyStats())
    await transaction(database, partial(_finish, fleet, backup), FLEET_KEY)
    return restored


async def _begin(names: dict[str, str], backup: Snapshot, pipe: Database) -> None:
    """Marks an empty Redis as being restored, or takes over an unfinished restore."""
    count = await pipe.dbsize()  # first, so that a restore which begins meanwhile is seen as one
    found = await pipe.hgetall(FLEET_KEY)
    if "restoring" in found:
        check_format("The unfinished restore in this Redis", int(found["format_version"]))
    elif count:
        raise ConfigurationError(
            f"This Redis is not empty: it has {count:,} keys. Nothing was changed. Restore into a "
            "new --data-dir, or an empty database that no fleet is running on."
        )
    pipe.multi()
    pipe.hset(
        FLEET_KEY,
        mapping={**names, "format_version": backup.header.lorafleet_backup, "restoring": 1},
    )


async def _resume_transaction(fleet: str, pipe: Database) -> None:
    """Starts a transaction's writes, unless Redis no longer belongs to this restore."""
    if await pipe.hget(FLEET_KEY, "id") != fleet:
        raise ConfigurationError(
            "Redis was emptied, or another restore began, so this one has stopped. Run it again."
        )
    pipe.multi()


async def _clear(fleet: str, names: set[str], pipe: Database) -> None:
    await _resume_transaction(fleet, pipe)
    pipe.unlink(*names)


async def _write(fleet: str, entries: Sequence[SnapshotEntry], pipe: Database) -> None:
    await _resume_transaction(fleet, pipe)
    for entry in entries:
        if isinstance(entry, StringKey):
            pipe.set(
                redis_key(entry.key), entry.value, ex=SENDER_KEPT_S if _is_sender(entry) else None
            )
        elif isinstance(entry, HashKey):
            pipe.hset(redis_key(entry.key), mapping=entry.value)
        elif isinstance(entry, SortedSetKey):
            pipe.zadd(redis_key(entry.key), entry.value)
        else:
            for position, fields in entry.value:
                pipe.xadd(redis_key(entry.key), fields, id=position)


async def _finish(fleet: str, backup: Snapshot, pipe: Database) -> None:
    """Opens the catalog for use. Garbage collection stays paused until an operator resumes it."""
    await _resume_transaction(fleet, pipe)
    created = f"{backup.header.created:%Y-%m-%d %H:%M:%S} UTC"
    audit.append_event(
        pipe, DEFAULT_TENANT, CLI_ACTOR, "fleet.restore", fleet, f"a backup of {created}"
    )
    pipe.hset(FLEET_KEY, "restored", created)
    pipe.hdel(FLEET_KEY, "restoring")


def _batches(entries: Sequence[SnapshotEntry]) -> Iterator[list[SnapshotEntry]]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += 1 if isinstance(entry, StringKey) else len(entry.value)
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def _is_sender(entry: SnapshotEntry) -> bool:
    return redis_key(entry.key).startswith(SENDERS)


async def _later_entries(sources: RestoreSources, store: BlobStore) -> list[SnapshotEntry]:
    """Returns the audit events that the archive may lack, and the newest senders' batch numbers.

    The archive may already have those batches of usage, which must not be billed twice.
    """
    backup, newest = sources.backup, sources.newest
    start = max(backup.position, backup.archived)
    events = await journal.entries_after(store, start) | (newest.events() if newest else {})
    entries: list[SnapshotEntry] = [
        StreamKey(key="audit", type="stream", value=[(str(position), events[position])])
        for position in sorted(events)
        if position > start
    ]
    return entries + [e for e in (newest.entries if newest else ()) if _is_sender(e)]


@dataclass
class LaterChanges:
    """The net effect of the audit events that followed a backup."""

    states: dict[str, TenantState] = field(default_factory=dict)
    new_tenants: set[str] = field(default_factory=set)
    revoked_keys: set[Subject] = field(default_factory=set)
    deleted_adapters: set[Subject] = field(default_factory=set)
    last_numbers: dict[Subject, int] = field(default_factory=dict)
    deleted_versions: dict[Subject, set[int]] = field(default_factory=lambda: defaultdict(set))
    deleted_aliases: dict[Subject, set[str]] = field(default_factory=lambda: defaultdict(set))
    retention_rules: dict[Subject, Retention] = field(default_factory=dict)

    def add_earlier(self, event: AuditEvent) -> None:
        """Adds an event. Events must come newest first."""
        name, _, selector = event.target.partition("@")
        subject = event.tenant, name
        match event.action:
            case "tenant.create":
                self.new_tenants.add(event.tenant)
            case "tenant.delete":
                self.states[event.tenant] = "deleted"
            case "tenant.suspend" | "tenant.resume":
                self.states.setdefault(event.tenant, STATES[event.action])
            case "key.revoke" | "key.replace":
                self.revoked_keys.add(subject)
            case "version.push" | "version.merge":
                self.last_numbers[subject] = max(self.last_numbers.get(subject, 0), int(selector))
            case "version.prune" if event.detail == audit.BY_RULE:
                # It made room for a version that is lost now, so it is undone with that push.
                if subject in self.deleted_adapters:
                    self.deleted_versions[subject].update(event.deleted_versions)
            case "version.prune" | "version.delete":
                self.deleted_versions[subject].update(event.deleted_versions)
            case "adapter.delete":
                self.deleted_adapters.add(subject)
                self.deleted_versions[subject].update(event.deleted_versions)
            case "alias.delete":
                self.deleted_aliases[subject].add(selector)
            case "retention.set" if subject not in self.retention_rules:
                self.retention_rules[subject] = Retention.model_validate_json(event.detail)


async def _replay(
    database: Database, backup: Snapshot, store: BlobStore, undeletes: bool
) -> RestoreResult:
    """Applies the audit events that are newer than the backup."""
    archiver = Archiver(database, store)
    await archiver.adopt()
    changes, known_until, count = LaterChanges(), backup.header.created, 0
    async for event in archiver.audit.back_to(backup.position):
        changes.add_earlier(event)
        known_until, count = max(known_until, event.time), count + 1
    if undeletes:
        changes.deleted_versions.clear()
        changes.deleted_aliases.clear()
    return RestoreResult(known_until, count, await _replay_changes(database, changes))


async def _replay_changes(database: Database, changes: LaterChanges) -> ReplayLosses:
    for (tenant, name), number in changes.last_numbers.items():
        numbers = tenant_key(tenant, "last_numbers")
        is_higher = number > int(await database.hget(numbers, name) or 0)
        # A deleted tenant's name is never reused, so it needs no version numbers.
        if is_higher and changes.states.get(tenant) != "deleted":
            await database.hset(numbers, name, number)

    keys = ApiKeys(database)
    for tenant, key_id in sorted(changes.revoked_keys):
        if key_id == ADMIN_KEY_ID:
            await keys.drop_admin_key()
        elif await keys.hash_of(tenant, key_id):
            await keys.revoke(tenant, key_id, CLI_ACTOR)

    await _replay_states(database, changes.states)
    losses = ReplayLosses()
    for name in sorted(changes.new_tenants):
        # Left out, its records would pass to the name's next owner.
        if not await Tenants(database).get(name):
            await Tenants(database).create(Tenant(name=name, state="suspended"), CLI_ACTOR)
            losses.tenants.append(name)
    for subject in sorted({*changes.deleted_versions, *changes.deleted_aliases}):
        versions, aliases = changes.deleted_versions[subject], changes.deleted_aliases[subject]
        stranded = await _replay_deletions(database, *subject, versions, aliases)
        if subject not in changes.deleted_adapters:
            losses.aliases.extend(stranded)
    # An older, stricter rule would have the next push prune versions that were meant to stay.
    for subject, rule in sorted(changes.retention_rules.items()):
        await Versions(database).set_retention(*subject, rule, CLI_ACTOR)
    return losses


async def _replay_states(database: Database, states: dict[str, TenantState]) -> None:
    """Suspends, resumes and deletes tenants, and finishes any interrupted deletion."""
    tenants = Tenants(database)
    interrupted: dict[str, TenantState] = {
        each.name: "deleted" async for each in iter_pages(tenants.page) if each.is_gone
    }
    for name, state in sorted((states | interrupted).items()):
        tenant = await tenants.get(name)
        if tenant is None:
            if state == "deleted":  # it came and went, and its name is on its usage
                await database.set(
                    tenant_key(name), Tenant(name=name, state=state).model_dump_json()
                )
        elif state == "deleted":
            if tenant.state != "deleted":
                await delete_tenant(database, name, CLI_ACTOR)
        elif not tenant.is_gone:
            await tenants.update(
                name, partial(Tenant.model_copy, update={"state": state}), CLI_ACTOR
            )


async def _replay_deletions(
    database: Database, tenant: str, name: str, numbers: set[int], aliases: set[str]
) -> list[str]:
    """Deletes versions and aliases. Returns the other aliases that were left with no version."""
    if not (adapter := await Catalog(database).adapter(tenant, name)):
        return []
    left, stranded = {}, []
    for alias_name, alias in adapter.aliases.items():
        label = str(Reference(name, alias_name))
        weights = {n: share for n, share in alias.weights.items() if n not in numbers}
        if alias_name not in aliases and weights:
            shares = {n: share / sum(weights.values()) for n, share in weights.items()}
            left[alias_name] = Alias(weights=shares, history=alias.history)
            continue
        await WarmAdapters(database).forget(tenant, f"{name}@{alias_name}")
        if alias_name not in aliases:
            stranded.append(f"{tenant}/{label}")
    await database.hset(adapter_key(tenant, name), "aliases", ALIASES.dump_json(left))
    deleted = [version for number, version in adapter.versions.items() if number in numbers]
    await Versions(database).prune(tenant, name, lambda _: deleted, CLI_ACTOR)
    if len(deleted) == len(adapter.versions):
        await WarmAdapters(database).forget(tenant, name)
    return stranded
