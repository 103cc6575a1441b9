"""What a job's names stood for when it was created, so that no later change reaches its rows."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from pydantic import TypeAdapter

from lorafleet.errors import InvalidRequestError, NotFoundError
from lorafleet_store.catalog.reads import Catalog, TrafficSplit
from lorafleet_store.names import Reference, quoted
from lorafleet_store.records import Version
from lorafleet_store.tenants.api_keys import Grant

LOOKUPS_AT_ONCE = 16
MAX_BYTES = 64 << 20  # of the versions' records, which hold their chat templates

SPLIT = TypeAdapter[TrafficSplit](list[tuple[Version, float]])


@dataclass
class FixedVersions:
    splits: dict[str, str] = field(default_factory=dict)  # name -> TrafficSplit, as JSON
    blobs: dict[str, int] = field(default_factory=dict)  # digest -> bytes, of what serves them


async def fix_versions(catalog: Catalog, grant: Grant, names: Sequence[str]) -> FixedVersions:
    """Looks up the names that are adapters which the key may use."""
    fixed, size = FixedVersions(), 0
    references = (
        (name, r) for name in filter(grant.may_use, names) if (r := Reference.parse(name))
    )
    while some := dict(islice(references, LOOKUPS_AT_ONCE)):
        splits = await asyncio.gather(*(catalog.resolve(grant.tenant, r) for r in some.values()))
        for name, split in zip(some, splits, strict=True):
            if split:
                fixed.splits[name] = SPLIT.dump_json(split).decode()
                size += len(fixed.splits[name])
            for version, _ in split:
                content = version.content
                used = (content.digest, content.text and content.text.tokenizer)
                fixed.blobs |= {d: n for d, n in version.blobs.items() if d in used}
        if size > MAX_BYTES:
            raise InvalidRequestError("The file names too many adapters for one job. Split it.")
    return fixed


def look_up(splits: Mapping[str, str], name: str) -> TrafficSplit:
    """Returns the versions that a name stood for. A mix also asks for those by their labels."""
    if name in splits:
        return SPLIT.validate_json(splits[name])
    adapter = name.partition("@")[0]
    for other in (each for each in splits if each.partition("@")[0] == adapter):
        for version, _ in SPLIT.validate_json(splits[other]):
            if version.label == name:
                return [(version, 1)]
    raise NotFoundError(
        f"There was no model {quoted(name)} when the job was created. Check the name, or push it "
        "and send this row again."
    )
