"""A snapshot of Redis's durable records: its file format, and how one is taken.

The file is JSON Lines: a header, an entry for each key, and a checksum. See docs/backups.md. Every
key is included unless it expires or is named here, so a new kind cannot be forgotten.
"""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from lorafleet.errors import ConfigurationError, CorruptDataError, LorafleetError, UnavailableError
from lorafleet_store.archive.files import KINDS, manifest_key, paths_of
from lorafleet_store.audit import CURSORS, START, STREAM, AuditLog, StreamEntry, StreamId
from lorafleet_store.blobs.disk import fsync, scratch_folder
from lorafleet_store.blobs.store import BASES, tenant_area
from lorafleet_store.database import (
    FLEET_KEY,
    FORMAT_VERSION,
    Database,
    check_format,
    fleet_id,
    lineage_of,
    redis_key,
)
from lorafleet_store.records import Base, Record, Version
from lorafleet_store.tenants.usage import SEALED, SENDERS

# An old list of garbage is dangerous, hints soon go stale, and an old job would bill rows twice.
LEFT_OUT = re.compile(
    r"(fleet|garbage|collecting|collected)$|hot:|(tenant:[^:]+:)?(activity:|(batches|files)(:|$))"
)
# These change without an event, or are too large to read again. They follow from the other keys.
DERIVED = re.compile(r"blobs|(tenant:[^:]+:)?usage|tenant:[^:]+:stored_bytes")
# Read last and together, so they list whatever was moved to the archive during the backup.
ARCHIVE_KEYS = (SEALED, CURSORS, *map(manifest_key, KINDS))
PAGE = 1000  # keys or events
ITEMS_AT_ONCE = 5000  # after which a script begins no further key
CHANGES_AT_ONCE = 50

READ = """
local found, seen, size = {}, {}, 0
local readers = {
    string = function(name) return redis.call('GET', name) end,
    hash = function(name) return redis.call('HGETALL', name) end,
    zset = function(name) return redis.call('ZRANGE', name, 0, -1, 'WITHSCORES') end,
}
local function read(name)
    if seen[name] then return end
    local kind = redis.call('TTL', name) == -1 and redis.call('TYPE', name).ok or 'none'
    local value = readers[kind] and readers[kind](name) or ''
    seen[name], size = true, size + (type(value) == 'table' and #value or 1)
    found[#found + 1] = {name, kind, value}
end
"""
READ_SOME = f"""{READ}
for _, name in ipairs(KEYS) do
    read(name)
    if size >= tonumber(ARGV[1]) then break end
end
return cjson.encode(found)
"""
READ_CHANGED = f"""{READ}
local events = redis.call('XRANGE', '{STREAM}', '(' .. ARGV[1], '+', 'COUNT', ARGV[2])
for _, entry in ipairs(events) do
    local event = {{}}
    for i = 1, #entry[2], 2 do event[entry[2][i]] = entry[2][i + 1] end
    local tenant, kind = '{redis_key("tenant")}:' .. event.tenant, event.action:match('^%a*')
    if kind == 'tenant' then
        read('{redis_key("tenants")}') read(tenant)
    elseif kind == 'key' then
        read('{redis_key("keys")}') read(tenant .. ':keys')
    elseif kind ~= 'file' and kind ~= 'batch' then
        read(tenant .. ':adapter:' .. event.target:match('^[^@]*')) read(tenant .. ':adapters')
        read(tenant .. ':last_numbers')
    end
end
return {{#events, #events > 0 and events[#events][1] or ARGV[1], cjson.encode(found)}}
"""


class _Format(Record):
    lorafleet_backup: int  # all that a header of any format is sure to have


class SnapshotHeader(_Format):
    lorafleet_backup: int = FORMAT_VERSION
    fleet: str
    created: datetime
    # Format 2 has none of these.
    lineage: str | None = None
    position: str | None = None  # of the last audit event that it includes
    blob_store: str | None = None  # where a restore looks for later changes


class StringKey(Record):
    key: str
    type: Literal["string"]
    value: str


class HashKey(Record):
    key: str
    type: Literal["hash"]
    value: dict[str, str] = Field(min_length=1)


class SortedSetKey(Record):
    key: str
    type: Literal["zset"]
    value: dict[str, float] = Field(min_length=1)


class StreamKey(Record):
    """A page of a stream. A long stream continues in further entries."""

    key: str
    type: Literal["stream"]
    value: list[tuple[str, dict[str, str]]]


SnapshotEntry = StringKey | HashKey | SortedSetKey | StreamKey
ENTRY = TypeAdapter[SnapshotEntry](Annotated[SnapshotEntry, Field(discriminator="type")])
EntriesByKey = dict[str, SnapshotEntry]  # without the prefix


class Checksum(Record):
    sha256: str  # of the lines above


@dataclass(frozen=True)
class Snapshot:
    """The durable contents of a fleet's Redis at one instant."""

    header: SnapshotHeader
    entries: list[SnapshotEntry]

    @property
    def lineage(self) -> str:
        return self.header.lineage or self.header.fleet

    @property
    def position(self) -> StreamId:
        """The position of the last audit event that it includes."""
        if self.header.position:
            return StreamId.parse(self.header.position)
        return max(self.events(), default=StreamId(0, 0))

    def events(self) -> dict[StreamId, dict[str, str]]:
        """Returns its audit events by position, other than those in the archive."""
        pages = (e.value for e in self.entries if isinstance(e, StreamKey) and e.key == "audit")
        return {StreamId.parse(position): fields for page in pages for position, fields in page}

    def includes(self, position: StreamId) -> bool:
        """Whether the audit event at this position is a part of its history."""
        return position <= self.archived or position in self.events()

    @property
    def archived(self) -> StreamId:
        """The position of the last audit event that the archive had."""
        return StreamId.parse(self._hash("audit:cursors").get("archive", START))

    def blobs(self) -> dict[str, int | None]:
        """Returns the paths of the blobs that it refers to, each with its size if that is known."""
        bases = map(Base.model_validate_json, self._hash("bases").values())
        return blob_paths(self.versions_in(self.entries), bases)

    def archive_files(self) -> set[str]:
        return {path for kind in KINDS for path in paths_of(kind, self._hash(f"archive:{kind}"))}

    @staticmethod
    def versions_in(entries: Iterable[SnapshotEntry]) -> Iterator[Version]:
        for entry in entries:
            if isinstance(entry, HashKey) and re.fullmatch("tenant:[^:]+:adapter:.+", entry.key):
                stored = (text for name, text in entry.value.items() if name.startswith("version:"))
                yield from map(Version.model_validate_json, stored)

    def _hash(self, name: str) -> dict[str, str]:
        return next((e.value for e in self.entries if isinstance(e, HashKey) and e.key == name), {})


def blob_paths(versions: Iterable[Version], bases: Iterable[Base]) -> dict[str, int | None]:
    """Returns the paths of these records' blobs, each with its size if that is known."""
    paths: dict[str, int | None] = {f"{BASES}/{base.text.tokenizer}": None for base in bases}
    for version in versions:
        area = tenant_area(version.content.tenant)
        paths |= {f"{area}/{digest}": size for digest, size in version.blobs.items()}
    return paths


def write_snapshot(backup: Snapshot, file: Path) -> None:
    """Writes a snapshot atomically, to a file that only its owner can read."""
    file, checksum = file.resolve(), hashlib.sha256()
    if file.exists() and not file.is_file():
        raise ConfigurationError(f"{file} is not a plain file. Name the file to write.")
    try:
        with scratch_folder(file.parent) as scratch:
            (partial := scratch / "backup").touch(mode=0o600)
            with partial.open("wb") as output:
                for record in (backup.header, *backup.entries):
                    checksum.update(line := record.model_dump_json().encode() + b"\n")
                    output.write(line)
                output.write(
                    Checksum(sha256=checksum.hexdigest()).model_dump_json().encode() + b"\n"
                )
            fsync(partial)
            partial.replace(file)
        fsync(file.parent)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot write {file}: {error.strerror}. Choose another place."
        ) from None


def read_snapshot(file: Path) -> Snapshot:
    return parse_snapshot(file.read_bytes(), str(file))


def parse_snapshot(content: bytes, file: str) -> Snapshot:
    """Parses and verifies a snapshot. It ignores line endings and blank lines, which may change."""
    texts = re.split("[\r\n]", content.decode("utf-8-sig", errors="replace"))
    lines = [line for text in texts if (line := text.strip())]
    try:
        found = _Format.model_validate_json(lines[0] if lines else "").lorafleet_backup
    except ValidationError:
        raise CorruptDataError(
            f"{file} does not begin as a lorafleet backup does. Name a file from `lorafleet "
            "backup`, in UTF-8 and not compressed."
        ) from None
    check_format(f"The backup {file}", found)

    checksum = hashlib.sha256()
    for line in lines[:-1]:
        checksum.update(line.encode() + b"\n")
    try:
        expected = Checksum.model_validate_json(lines[-1]).sha256
    except ValidationError:
        raise _corrupt(file, "is truncated: it does not end with its checksum") from None
    if checksum.hexdigest() != expected:
        raise _corrupt(file, "is damaged or has been edited: it does not match its checksum")
    try:
        entries = [ENTRY.validate_json(line) for line in lines[1:-1]]
        return Snapshot(SnapshotHeader.model_validate_json(lines[0]), entries)
    except ValidationError as error:
        raise _corrupt(file, f"has a line that is not valid: {error.errors()[0]['msg']}") from None


def _corrupt(file: str, how: str) -> CorruptDataError:
    return CorruptDataError(f"{file} {how}. Nothing was changed. Use another copy.")


async def take_snapshot(database: Database, blob_store: str | None = None) -> Snapshot:
    """Reads a consistent snapshot without blocking Redis. `database` may be a read-only replica.

    Keys are read a few at a time. The audit log then says which changed meanwhile, and those are
    read again until one script finds itself at the log's end.
    """
    await fleet_id(database)
    fleet, position = await database.hgetall(FLEET_KEY), await AuditLog(database).end()
    entries: EntriesByKey = {}
    async for names in _scan_keys(database):
        while names:
            found = json.loads(await database.eval_ro(READ_SOME, len(names), *names, ITEMS_AT_ONCE))
            _update_entries(entries, found)
            del names[: len(found)]

    count = CHANGES_AT_ONCE
    while count == CHANGES_AT_ONCE:
        created = datetime.now(UTC)
        count, position, text = await database.eval_ro(READ_CHANGED, 0, position, CHANGES_AT_ONCE)
        _update_entries(entries, json.loads(text))

    events = [event async for page in _read_events(database, until=position) for event in page]
    text = await database.eval_ro(READ_SOME, len(ARCHIVE_KEYS), *ARCHIVE_KEYS, "inf")
    _update_entries(entries, json.loads(text))
    cursors = entries.get(_unprefixed(CURSORS))
    archived = StreamId.parse(
        cursors.value.get("archive", START) if isinstance(cursors, HashKey) else START
    )
    events = [event for event in events if StreamId.parse(event[0]) > archived]
    entries |= {each.key: each async for each in _read_senders(database)}
    if await database.hget(FLEET_KEY, "id") != fleet["id"]:
        raise UnavailableError("Redis lost data during the backup, so none was written. Try again.")

    header = SnapshotHeader(
        lorafleet_backup=int(fleet["format_version"]),
        fleet=fleet["id"],
        created=created,
        lineage=lineage_of(fleet),
        position=position,
        blob_store=blob_store,
    )
    pages = [
        StreamKey(key=_unprefixed(STREAM), type="stream", value=events[start : start + PAGE])
        for start in range(0, len(events), PAGE)
    ]
    everything = [*entries.values(), *pages, *_derive_entries(entries)]
    return Snapshot(header, sorted(everything, key=lambda entry: entry.key))


async def _scan_keys(database: Database) -> AsyncIterator[list[str]]:
    """Yields pages of the keys to back up."""
    cursor = None
    while cursor != 0:
        cursor, names = await database.scan(cursor or 0, redis_key("*"), PAGE)
        yield [
            name
            for name in set(names)
            if not (LEFT_OUT.match(_unprefixed(name)) or DERIVED.fullmatch(_unprefixed(name)))
        ]


def _update_entries(entries: EntriesByKey, found: Iterable[Sequence[Any]]) -> None:
    """Applies what a READ script found: it adds or replaces keys, and drops those that are gone."""
    for name, kind, value in found:
        if kind == "none":
            entries.pop(_unprefixed(name), None)
        elif kind in ("string", "hash", "zset"):
            if kind != "string":
                value = dict(sorted(zip(value[::2], value[1::2], strict=True)))
            entry = ENTRY.validate_python({"key": _unprefixed(name), "type": kind, "value": value})
            entries[entry.key] = entry
        elif not name.endswith(
            ":audit"
        ):  # which `_read_events` reads, or format 2's copy of its part
            raise LorafleetError(f"The key {name} is a {kind}, which a backup cannot hold.")


async def _read_events(database: Database, until: str) -> AsyncIterator[list[StreamEntry]]:
    last = START
    while last != until and (page := await database.xrange(STREAM, f"({last}", until, count=PAGE)):
        yield page
        last = page[-1][0]


async def _read_senders(database: Database) -> AsyncIterator[StringKey]:
    """Yields each gateway's last batch number.

    Call it after reading the usage, so that no spooled batch which that includes is billed again.
    """
    cursor = None
    while cursor != 0:
        cursor, names = await database.scan(cursor or 0, f"{SENDERS}*", PAGE)
        for name, number in zip(names, await database.mget(names) if names else [], strict=True):
            if number:
                yield StringKey(key=_unprefixed(name), type="string", value=number)


def _derive_entries(entries: Mapping[str, SnapshotEntry]) -> Iterable[SnapshotEntry]:
    """Yields the keys that follow from the others: usage indexes, reference counts and sizes."""
    indexes: defaultdict[str, list[str]] = defaultdict(list)
    for name in entries:
        match name.split(":"):
            case ["tenant", tenant, "usage", hour, *part]:
                for index in ("usage", f"tenant:{tenant}:usage"):
                    indexes[index].append(" ".join([hour, tenant, *part]))
    for index, positions in indexes.items():
        yield SortedSetKey(key=index, type="zset", value=dict.fromkeys(sorted(positions), 0))

    versions = list(Snapshot.versions_in(entries.values()))
    counts = Counter(f"{v.content.tenant}/{digest}" for v in versions for digest in v.blobs)
    if counts:
        yield HashKey(
            key="blobs", type="hash", value={b: str(n) for b, n in sorted(counts.items())}
        )

    stored: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for version in versions:
        stored[version.content.tenant] |= version.blobs
    for tenant, sizes in stored.items():
        total = str(sum(sizes.values()))
        yield StringKey(key=f"tenant:{tenant}:stored_bytes", type="string", value=total)


def _unprefixed(name: str) -> str:
    return name.removeprefix(redis_key(""))
