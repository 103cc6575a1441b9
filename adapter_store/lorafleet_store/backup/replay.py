"""Applies to a restored catalog the later changes that must never be undone."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from lorafleet_store.audit import Event
from lorafleet_store.catalog import ALIASES, Catalog, adapter_key
from lorafleet_store.custody import ACTOR
from lorafleet_store.database import Database, key
from lorafleet_store.keys import FIRST_KEY, Keys
from lorafleet_store.names import Reference
from lorafleet_store.offboarding import delete_tenant
from lorafleet_store.paging import every
from lorafleet_store.records import Alias
from lorafleet_store.tenants import State, Tenant, Tenants, tenant_key
from lorafleet_store.versions import Versions
from lorafleet_store.warmth import Warmth

STATES: dict[str, State] = {"tenant.suspend": "suspended", "tenant.resume": "active"}

Name = tuple[str, str]  # a tenant, and one of its adapters or keys


@dataclass
class Changes:
    """What a run of audit events comes to."""

    states: dict[str, State] = field(default_factory=dict)
    new_tenants: set[str] = field(default_factory=set)
    revoked_keys: set[Name] = field(default_factory=set)
    deleted_adapters: set[Name] = field(default_factory=set)
    last_numbers: dict[Name, int] = field(default_factory=dict)
    deleted_versions: dict[Name, set[int]] = field(default_factory=lambda: defaultdict(set))
    deleted_aliases: dict[Name, set[str]] = field(default_factory=lambda: defaultdict(set))

    def add_earlier(self, event: Event) -> None:
        """Takes events newest first."""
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
            case "version.prune":
                self.deleted_versions[subject].add(int(selector))
            case "adapter.delete":
                self.deleted_adapters.add(subject)
                numbers = event.detail.removeprefix("versions ").split(",")
                self.deleted_versions[subject].update(map(int, numbers))
            case "alias.delete":
                self.deleted_aliases[subject].add(selector)


@dataclass(frozen=True)
class Losses:
    """What somebody has to put right."""

    aliases: list[str] = field(default_factory=list)  # gone, as their versions had been pruned
    tenants: list[str] = field(default_factory=list)  # made later, and so suspended and empty


async def apply(database: Database, changes: Changes) -> Losses:
    for (tenant, name), number in changes.last_numbers.items():
        numbers = key("tenant", tenant, "last_numbers")
        is_higher = number > int(await database.hget(numbers, name) or 0)
        if is_higher and changes.states.get(tenant) != "deleted":  # whose names are never used
            await database.hset(numbers, name, number)

    keys = Keys(database)
    for tenant, key_id in sorted(changes.revoked_keys):
        if key_id == FIRST_KEY:
            await keys.drop_first_key()
        elif await keys.hash_of(tenant, key_id):
            await keys.revoke(tenant, key_id, ACTOR)

    await _apply_states(database, changes.states)
    losses = Losses()
    for name in sorted(changes.new_tenants):
        # Left out, its records would pass to the name's next owner.
        if not await Tenants(database).get(name):
            await Tenants(database).create(Tenant(name=name, state="suspended"), ACTOR)
            losses.tenants.append(name)
    for subject in sorted({*changes.deleted_versions, *changes.deleted_aliases}):
        versions, aliases = changes.deleted_versions[subject], changes.deleted_aliases[subject]
        stranded = await _delete(database, *subject, versions, aliases)
        if subject not in changes.deleted_adapters:
            losses.aliases.extend(stranded)
    return losses


async def _apply_states(database: Database, states: dict[str, State]) -> None:
    tenants = Tenants(database)
    interrupted: dict[str, State] = {
        each.name: "deleted" async for each in every(tenants.page) if each.is_gone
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
                await delete_tenant(database, name, ACTOR)
        elif not tenant.is_gone:
            await tenants.update(name, partial(Tenant.model_copy, update={"state": state}), ACTOR)


async def _delete(
    database: Database, tenant: str, name: str, numbers: set[int], aliases: set[str]
) -> list[str]:
    """Returns the aliases that it removed because they were left with no version."""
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
        await Warmth(database).forget(tenant, f"{name}@{alias_name}")
        if alias_name not in aliases:
            stranded.append(f"{tenant}/{label}")
    await database.hset(adapter_key(tenant, name), "aliases", ALIASES.dump_json(left))
    doomed = [version for number, version in adapter.versions.items() if number in numbers]
    await Versions(database).prune(tenant, name, lambda _: doomed, ACTOR)
    if len(doomed) == len(adapter.versions):
        await Warmth(database).forget(tenant, name)
    return stranded
