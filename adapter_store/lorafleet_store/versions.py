"""Adds and deletes versions. Each change is one transaction, with its entry in the audit log."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from lorafleet.errors import AuthenticationError, QuotaExceededError, TenantSuspendedError
from lorafleet_store import audit, garbage
from lorafleet_store.aliases import write_alias
from lorafleet_store.catalog import ALIASES, Adapter, Catalog, adapter_key, push_key
from lorafleet_store.database import Database, key, transaction
from lorafleet_store.keys import Grant, Keys
from lorafleet_store.names import DEFAULT_ALIAS, FullName, Reference
from lorafleet_store.records import Alias, Content, Origin, Version
from lorafleet_store.reservations import over_quota
from lorafleet_store.tenants import Tenants, tenant_key


@dataclass(frozen=True)
class Staged:
    """A version whose blobs are stored, and which the catalog does not name yet."""

    content: Content
    origin: Origin
    blobs: dict[str, int]  # digest -> bytes
    warnings: tuple[str, ...] = ()
    other_base: str = ""


class Versions:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(
        self,
        name: str,
        staged: Staged,
        actor: str,
        promote: bool = True,
        grant: Grant | None = None,
    ) -> Version:
        """Makes no new version if an old one has the same content. `grant` must still stand."""
        tenant = staged.content.tenant
        last_numbers = key("tenant", tenant, "last_numbers")

        async def add(pipe: Database) -> Version:
            version = known = await Versions(pipe).check(name, staged, grant)
            aliases = await Catalog(pipe).aliases(tenant, name)
            if version is None:
                await garbage.secure(pipe, tenant, staged.blobs)
                number = int(await pipe.hget(last_numbers, name) or 0) + 1
                version = Version(name=name, number=number, **vars(staged))
            pipe.multi()
            if not known:
                _write(pipe, version, actor)
            if promote:
                alias = Alias.after(aliases.get(DEFAULT_ALIAS), {version.number: 1})
                write_alias(pipe, tenant, Reference(name), aliases, alias, actor, "alias.set")
            return version

        counts = (key("tenant", tenant, "adapters"), key("tenant", tenant, "stored_bytes"))
        watched = (tenant_key(tenant), adapter_key(tenant, name), last_numbers, *counts)
        return await transaction(self._database, add, *watched, key("tenant", tenant, "keys"))

    async def check(self, name: str, staged: Staged, grant: Grant | None) -> Version | None:
        """Refuses what `add` would. Returns the version that already has this content."""
        if grant:
            await _check_standing(self._database, grant)
        known = await _with_the_same(self._database, name, staged.content, staged.other_base)
        await self.check_room(staged.content.tenant, name, {} if known else staged.blobs)
        return known

    async def check_room(self, tenant: str, name: str, blobs: dict[str, int]) -> None:
        """For these blobs under this name, within the tenant's quotas."""
        quotas = (await Tenants(self._database).living(tenant)).quotas
        if quotas.adapters is not None:
            names = key("tenant", tenant, "adapters")
            is_new = await self._database.zscore(names, name) is None
            if is_new and await self._database.zcard(names) >= quotas.adapters:
                raise QuotaExceededError(
                    f"This tenant has reached its quota `adapters` of {quotas.adapters}. Try "
                    "again after deleting one, or ask the operator for more.",
                    quota="adapters",
                )
        if quotas.stored_bytes is not None:
            stored = int(await self._database.get(key("tenant", tenant, "stored_bytes")) or 0)
            more = sum(blobs[each] for each in await garbage.unnamed(self._database, tenant, blobs))
            if more and stored + more > quotas.stored_bytes:
                raise over_quota(stored, more, quotas.stored_bytes)

    async def has_content(self, name: str, content: Content, other_base: str) -> bool:
        return await _with_the_same(self._database, name, content, other_base) is not None

    async def prune(
        self, tenant: str, name: str, choose: Callable[[Adapter], Sequence[Version]], actor: str
    ) -> Sequence[Version] | None:
        """`choose` must leave every version that an alias points at. None: no such adapter."""

        async def prune(pipe: Database) -> Sequence[Version] | None:
            if not (adapter := await Catalog(pipe).adapter(tenant, name)):
                return None
            doomed = choose(adapter)
            pipe.multi()
            _remove(pipe, tenant, adapter, {version.number for version in doomed})
            for version in doomed:
                audit.note(pipe, tenant, actor, "version.prune", version.label)
            return doomed

        return await transaction(self._database, prune, adapter_key(tenant, name))

    async def delete_adapter(self, tenant: str, name: str, actor: str) -> bool:
        async def delete(pipe: Database) -> bool:
            adapter = await Catalog(pipe).adapter(tenant, name)
            pipe.multi()
            pipe.delete(push_key(tenant, name))
            if adapter:
                _remove(pipe, tenant, adapter, adapter.versions)
                versions = ", ".join(map(str, adapter.versions))  # which a restore reads back
                audit.note(pipe, tenant, actor, "adapter.delete", name, f"versions {versions}")
            return adapter is not None

        return await transaction(self._database, delete, adapter_key(tenant, name))


async def _check_standing(database: Database, grant: Grant) -> None:
    """A push may end an hour after its key was accepted."""
    keys = Keys(database)
    key_hash = await keys.hash_of(grant.tenant, grant.id)
    has_expired = grant.expires and grant.expires <= datetime.now(UTC)
    if has_expired or not key_hash or await keys.grant(key_hash) != grant:
        raise AuthenticationError(
            "The API key was revoked or expired during the push, so no version was added. Push "
            "again with another key."
        )
    if (await Tenants(database).living(grant.tenant)).state == "suspended":
        raise TenantSuspendedError(
            f"The tenant {grant.tenant} was suspended during the push, so no version was added. "
            "Ask the operator."
        )


async def _with_the_same(
    pipe: Database, name: str, content: Content, other_base: str
) -> Version | None:
    number = await pipe.hget(adapter_key(content.tenant, name), _content_field(content, other_base))
    return await Catalog(pipe).find(FullName(content.tenant, name, int(number))) if number else None


def _content_field(content: Content, other_base: str) -> str:
    """A version never changes, so the same weights need a new one to say more of their base."""
    field = f"digest:{content.digest}:{content.base}"  # one model may be served under two ids
    return f"{field}:{hashlib.sha256(other_base.encode()).hexdigest()}" if other_base else field


def _write(pipe: Database, version: Version, actor: str) -> None:
    content, origin = version.content, version.origin
    tenant, adapter = content.tenant, adapter_key(content.tenant, version.name)
    pipe.hset(key("tenant", tenant, "last_numbers"), version.name, version.number)
    pipe.hset(adapter, f"version:{version.number}", version.model_dump_json())
    pipe.hset(adapter, _content_field(content, version.other_base), version.number)
    pipe.hsetnx(adapter, "aliases", "{}")
    pipe.zadd(key("tenant", tenant, "adapters"), {version.name: 0})
    garbage.count_names(pipe, tenant, version.blobs, +1)
    action = "version.merge" if origin.recipe else "version.push"
    detail = f"{content.digest[:12]} from {origin.recipe or origin.uri or 'an upload'}"
    audit.note(pipe, tenant, actor, action, version.label, detail)


def _remove(pipe: Database, tenant: str, adapter: Adapter, numbers: Collection[int]) -> None:
    stored = adapter_key(tenant, adapter.name)
    for version in (adapter.versions[number] for number in numbers):
        by_content = _content_field(version.content, version.other_base)
        pipe.hdel(stored, f"version:{version.number}", by_content)
        garbage.count_names(pipe, tenant, version.blobs, -1)
    if len(numbers) == len(adapter.versions):
        pipe.delete(stored)
        pipe.zrem(key("tenant", tenant, "adapters"), adapter.name)
    elif numbers:
        aliases = {name: alias.without(numbers) for name, alias in adapter.aliases.items()}
        pipe.hset(stored, "aliases", ALIASES.dump_json(aliases))
