"""Reads a fleet's durable records as they are at one instant, without holding Redis up.

Keys are read a few at a time. The audit log then says which changed meanwhile, and those are read
again until one script finds itself at the log's end. Every key is taken unless it expires or is
named here, so a new kind of key cannot be forgotten.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from lorafleet.errors import LorafleetError, UnavailableError
from lorafleet_store import audit
from lorafleet_store.archive.files import KINDS, manifest_key
from lorafleet_store.audit import CURSORS, START, STREAM, AuditLog, Position
from lorafleet_store.backup.file import (
    ENTRY,
    Backup,
    Entry,
    Hash,
    Header,
    SortedSet,
    Stream,
    String,
)
from lorafleet_store.database import Database, fleet_id, key, lineage_of
from lorafleet_store.usage import SEALED, SENDERS

# An old list of what may be deleted is a danger, and hints soon go stale.
LEFT_OUT = re.compile(r"(fleet|garbage|collecting|collected)$|hot:|(tenant:[^:]+:)?activity:")
# These change without an event, or are too large to read again. They follow from the other keys.
DERIVED = re.compile(r"blobs|(tenant:[^:]+:)?usage")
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
    local tenant, kind = '{key("tenant")}:' .. event.tenant, event.action:match('^%a*')
    if kind == 'tenant' then
        read('{key("tenants")}') read(tenant)
    elseif kind == 'key' then
        read('{key("keys")}') read(tenant .. ':keys')
    else
        read(tenant .. ':adapter:' .. event.target:match('^[^@]*')) read(tenant .. ':adapters')
        read(tenant .. ':last_numbers') read(tenant .. ':stored_bytes')
    end
end
return {{#events, #events > 0 and events[#events][1] or ARGV[1], cjson.encode(found)}}
"""

Entries = dict[str, Entry]  # by key, without the prefix


async def snapshot(database: Database, blob_store: str | None = None) -> Backup:
    """It only reads, so `database` may be a replica."""
    await fleet_id(database)
    fleet, position = await database.hgetall(key("fleet")), await AuditLog(database).end()
    entries: Entries = {}
    async for names in _names(database):
        while names:
            found = json.loads(await database.eval_ro(READ_SOME, len(names), *names, ITEMS_AT_ONCE))
            _update(entries, found)
            del names[: len(found)]

    count = CHANGES_AT_ONCE
    while count == CHANGES_AT_ONCE:
        created = datetime.now(UTC)
        count, position, text = await database.eval_ro(READ_CHANGED, 0, position, CHANGES_AT_ONCE)
        _update(entries, json.loads(text))

    events = [event async for page in _events(database, until=position) for event in page]
    text = await database.eval_ro(READ_SOME, len(ARCHIVE_KEYS), *ARCHIVE_KEYS, "inf")
    _update(entries, json.loads(text))
    cursors = entries.get(_short(CURSORS))
    archived = Position.parse(
        cursors.value.get("archive", START) if isinstance(cursors, Hash) else START
    )
    events = [event for event in events if Position.parse(event[0]) > archived]
    entries |= {each.key: each async for each in _senders(database)}
    if await database.hget(key("fleet"), "id") != fleet["id"]:
        raise UnavailableError("Redis lost data during the backup, so none was written. Try again.")

    header = Header(
        lorafleet_backup=int(fleet["format_version"]),
        fleet=fleet["id"],
        created=created,
        lineage=lineage_of(fleet),
        position=position,
        blob_store=blob_store,
    )
    pages = [
        Stream(key=_short(STREAM), type="stream", value=events[start : start + PAGE])
        for start in range(0, len(events), PAGE)
    ]
    everything = [*entries.values(), *pages, *_derived(entries)]
    return Backup(header, sorted(everything, key=lambda entry: entry.key))


async def _names(database: Database) -> AsyncIterator[list[str]]:
    cursor = None
    while cursor != 0:
        cursor, names = await database.scan(cursor or 0, key("*"), PAGE)
        yield [
            name
            for name in set(names)
            if not (LEFT_OUT.match(_short(name)) or DERIVED.fullmatch(_short(name)))
        ]


def _update(entries: Entries, found: Iterable[Sequence[Any]]) -> None:
    for name, kind, value in found:
        if kind == "none":
            entries.pop(_short(name), None)
        elif kind in ("string", "hash", "zset"):
            if kind != "string":
                value = dict(sorted(zip(value[::2], value[1::2], strict=True)))
            entry = ENTRY.validate_python({"key": _short(name), "type": kind, "value": value})
            entries[entry.key] = entry
        elif not name.endswith(":audit"):  # which `_events` reads, or format 2's copy of its part
            raise LorafleetError(f"The key {name} is a {kind}, which a backup cannot hold.")


async def _events(database: Database, until: str) -> AsyncIterator[list[audit.Entry]]:
    last = START
    while last != until and (page := await database.xrange(STREAM, f"({last}", until, count=PAGE)):
        yield page
        last = page[-1][0]


async def _senders(database: Database) -> AsyncIterator[String]:
    """Read after the counts, so that no spooled batch which those include is billed again."""
    cursor = None
    while cursor != 0:
        cursor, names = await database.scan(cursor or 0, f"{SENDERS}*", PAGE)
        for name, number in zip(names, await database.mget(names) if names else [], strict=True):
            if number:
                yield String(key=_short(name), type="string", value=number)


def _derived(entries: Mapping[str, Entry]) -> Iterable[Entry]:
    """The count of the versions that name each blob, and the ledger's indexes."""
    indexes: defaultdict[str, list[str]] = defaultdict(list)
    for name in entries:
        match name.split(":"):
            case ["tenant", tenant, "usage", hour, *part]:
                for index in ("usage", f"tenant:{tenant}:usage"):
                    indexes[index].append(" ".join([hour, tenant, *part]))
    for index, positions in indexes.items():
        yield SortedSet(key=index, type="zset", value=dict.fromkeys(sorted(positions), 0))

    versions = Backup.versions_in(entries.values())
    counts = Counter(f"{v.content.tenant}/{digest}" for v in versions for digest in v.blobs)
    if counts:
        yield Hash(key="blobs", type="hash", value={b: str(n) for b, n in sorted(counts.items())})


def _short(name: str) -> str:
    return name.removeprefix(key(""))
