"""Reads the catalog, and pins bases.

`versions.py` and `aliases.py` change the adapters.

bases                    hash: id -> Base
tenant:T:adapters        sorted set of names, for paging
tenant:T:adapter:NAME    hash: version:N -> Version, digest:D -> N, aliases -> {name: Alias}, and
                         retention -> Retention, if it has a rule
tenant:T:last_numbers    hash: name -> its highest version number. Outlives the adapter
"""

from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from pydantic import TypeAdapter

from lorafleet_store.catalog.push_states import PushStates
from lorafleet_store.database import (
    MAX_PAGE_SIZE,
    Database,
    Page,
    PageRequest,
    iter_pages,
    page_of_names,
    redis_key,
    tenant_key,
    transaction,
)
from lorafleet_store.names import DEFAULT_ALIAS, FullName, Reference
from lorafleet_store.records import Alias, Base, Retention, Version

WHOLE_HASH = 1_000_000  # fields, so that one scan takes all of an adapter's
ALIASES = TypeAdapter(dict[str, Alias])

TrafficSplit = Sequence[tuple[Version, float]]  # each with its share of the traffic


@dataclass(frozen=True)
class AdapterEntry:
    """An adapter's aliases and versions."""

    name: str
    aliases: dict[str, Alias]
    versions: dict[int, Version]  # oldest first. In a page, only those that an alias points at
    retention: Retention = Retention()  # noqa: RUF009  # it is frozen

    @property
    def current(self) -> Version | None:
        """The main version of the default alias, if there is one."""
        alias = self.aliases.get(DEFAULT_ALIAS)
        return self.versions.get(alias.main) if alias else None

    def prunable(self, rule: Retention, pinned: Collection[int] = ()) -> list[Version]:
        """Returns the versions that a rule lets go."""
        numbers = rule.candidates(self.versions, self.aliases.values(), pinned)
        return [self.versions[n] for n in numbers if rule.is_old_enough(self.versions[n])]


def adapter_key(tenant: str, name: str) -> str:
    return tenant_key(tenant, "adapter", name)


class Catalog:
    """Reads from a connection, or from a transaction's pipeline before `multi`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.pushes = PushStates(database)

    async def pin(self, base: Base) -> Base:
        """Records a base unless its id is taken, and returns the record that is in effect."""
        await self._database.hsetnx(redis_key("bases"), base.id, base.model_dump_json())
        return Base.model_validate_json(await self._database.hget(redis_key("bases"), base.id))

    async def complete(self, pinned: Base, completed: Base) -> None:
        """Fills in what an earlier release did not record, unless `pinned` has changed since."""

        async def replace(pipe: Database) -> None:
            is_unchanged = await Catalog(pipe).base(pinned.id) == pinned
            pipe.multi()
            if is_unchanged:
                pipe.hset(redis_key("bases"), pinned.id, completed.model_dump_json())

        await transaction(self._database, replace, redis_key("bases"))

    async def base(self, base_id: str) -> Base | None:
        stored = await self._database.hget(redis_key("bases"), base_id)
        return Base.model_validate_json(stored) if stored else None

    async def bases(self) -> list[Base]:
        return list(map(Base.model_validate_json, await self._database.hvals(redis_key("bases"))))

    async def resolve(self, tenant: str, reference: Reference) -> TrafficSplit:
        """Returns the versions that a reference points at: none, if it does not exist."""
        if isinstance(reference.selector, int):
            weights = {reference.selector: 1.0}
        elif alias := (await self.aliases(tenant, reference.name)).get(reference.selector):
            weights = alias.weights
        else:
            return []
        versions = await self.versions(tenant, reference.name, weights)
        return [(version, weights[number]) for number, version in versions.items()]

    async def versions(self, tenant: str, name: str, numbers: Iterable[int]) -> dict[int, Version]:
        """Returns those of these versions that exist, oldest first."""
        stored = await self._database.hmget(adapter_key(tenant, name), _version_fields(numbers))
        return _parse_versions(stored)

    async def numbers(self, tenant: str, name: str) -> list[int]:
        """Returns the numbers of an adapter's versions, without reading any version."""
        fields = await self._database.hkeys(adapter_key(tenant, name))
        return [int(each[len("version:") :]) for each in fields if each.startswith("version:")]

    async def find(self, name: FullName) -> Version | None:
        split = await self.resolve(name.tenant, Reference(name.name, name.number))
        return split[0][0] if split else None

    async def current_or_newest(self, tenant: str, name: str) -> Version | None:
        """Returns the main version of the default alias, or without one the newest version."""
        alias = (await self.aliases(tenant, name)).get(DEFAULT_ALIAS)
        number = alias.main if alias else max(await self.numbers(tenant, name), default=0)
        return await self.find(FullName(tenant, name, number))

    async def aliases(self, tenant: str, name: str) -> dict[str, Alias]:
        return _parse_aliases(await self._database.hget(adapter_key(tenant, name), "aliases"))

    async def retention(self, tenant: str, name: str) -> Retention:
        return _parse_retention(await self._database.hget(adapter_key(tenant, name), "retention"))

    async def adapter(self, tenant: str, name: str) -> AdapterEntry | None:
        """Returns an adapter with all of its versions."""
        fields = await self._database.hgetall(adapter_key(tenant, name))
        stored = [value for field, value in fields.items() if field.startswith("version:")]
        if not stored:
            return None
        aliases, rule = _parse_aliases(fields.get("aliases")), fields.get("retention")
        return AdapterEntry(name, aliases, _parse_versions(stored), _parse_retention(rule))

    async def page(self, tenant: str, page_request: PageRequest) -> Page[AdapterEntry]:
        names = await page_of_names(self._database, tenant_key(tenant, "adapters"), page_request)
        return Page(await self.summaries(tenant, names.items), names.next_token)

    async def summaries(self, tenant: str, names: Sequence[str]) -> list[AdapterEntry]:
        """Returns those adapters that exist, with only the versions that an alias points at."""
        async with self._database.pipeline(transaction=False) as pipe:
            for name in names:
                pipe.hmget(adapter_key(tenant, name), "aliases", "retention")
            found = dict(zip(names, await pipe.execute(), strict=True))
            aliases = {name: _parse_aliases(each) for name, (each, _) in found.items() if each}
            for name, by_name in aliases.items():
                numbers = {number for alias in by_name.values() for number in alias.weights}
                pipe.hmget(adapter_key(tenant, name), _version_fields(numbers))
            versions = map(_parse_versions, await pipe.execute())
        rules = (_parse_retention(found[name][1]) for name in aliases)
        return list(map(AdapterEntry, aliases, aliases.values(), versions, rules))

    def adapters(self, tenant: str) -> AsyncIterator[AdapterEntry]:
        """Yields the summary of each of a tenant's adapters."""
        return iter_pages(partial(self.page, tenant))

    async def names(self, tenants: Sequence[str]) -> dict[str, FullName]:
        """Returns the names of these tenants' versions by digest, without reading any version."""
        found = {}
        async with self._database.pipeline(transaction=False) as pipe:
            for tenant in tenants:
                pipe.zrange(tenant_key(tenant, "adapters"), 0, -1)
            lists = zip(tenants, await pipe.execute(), strict=True)
            adapters = [(tenant, name) for tenant, names in lists for name in names]
            for start in range(0, len(adapters), MAX_PAGE_SIZE):
                for tenant, name in (batch := adapters[start : start + MAX_PAGE_SIZE]):
                    pipe.hscan(adapter_key(tenant, name), match="digest:*", count=WHOLE_HASH)
                for adapter, (_, fields) in zip(batch, await pipe.execute(), strict=True):
                    for field, number in fields.items():
                        found[field.split(":")[1]] = FullName(*adapter, int(number))
        return found


def _version_fields(numbers: Iterable[int]) -> list[str]:
    # HMGET needs a field, and no version has the number 0.
    return [f"version:{number}" for number in numbers] or ["version:0"]


def _parse_retention(stored: str | None) -> Retention:
    return Retention.model_validate_json(stored or "{}")


def _parse_aliases(stored: str | None) -> dict[str, Alias]:
    return ALIASES.validate_json(stored or "{}")


def _parse_versions(stored: Iterable[str | None]) -> dict[int, Version]:
    versions = [Version.model_validate_json(each) for each in stored if each]
    return {version.number: version for version in sorted(versions, key=lambda v: v.number)}
