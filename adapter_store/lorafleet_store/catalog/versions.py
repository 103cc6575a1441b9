"""Adds, prunes and deletes versions. Each change is one transaction, with its audit event."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from lorafleet.errors import (
    AuthenticationError,
    InvalidRequestError,
    QuotaExceededError,
    TenantSuspendedError,
)
from lorafleet_store import audit
from lorafleet_store.blobs.garbage_collection import (
    add_references,
    lease_for_commit,
    unreferenced_blobs,
)
from lorafleet_store.catalog.aliases import write_alias
from lorafleet_store.catalog.push_states import push_key
from lorafleet_store.catalog.reads import ALIASES, AdapterEntry, Catalog, adapter_key
from lorafleet_store.catalog.storage_quota import storage_quota_exceeded
from lorafleet_store.database import Database, tenant_key, transaction
from lorafleet_store.names import DEFAULT_ALIAS, FullName, Reference
from lorafleet_store.records import Alias, Content, Origin, Version
from lorafleet_store.tenants.api_keys import ApiKeys, Grant
from lorafleet_store.tenants.tenants import Tenants


@dataclass(frozen=True)
class StagedVersion:
    """A version whose blobs are stored, and which is not in the catalog yet."""

    content: Content
    origin: Origin
    blobs: dict[str, int]  # digest -> bytes
    warnings: tuple[str, ...] = ()
    other_base: str = ""  # how the base that it was trained on differs from the served one


@dataclass(frozen=True)
class RetentionPolicy:
    """Which of an adapter's versions to prune."""

    keep_last: int | None = None
    older_than: timedelta | None = None

    def __post_init__(self) -> None:
        if self.keep_last is None and self.older_than is None:
            raise InvalidRequestError("Say what to prune: give keep_last, older_than or both.")
        if (self.keep_last or 0) < 0 or (self.older_than or timedelta()) < timedelta():
            raise InvalidRequestError("Give a keep_last and an older_than of 0 or more.")

    def choose(self, adapter: AdapterEntry, pinned: Collection[int] = ()) -> list[Version]:
        """Returns the versions to prune.

        It spares the newest, the pinned ones, and any that an alias points at or would point at
        after one rollback.
        """
        protected = {*pinned, *sorted(adapter.versions, reverse=True)[: self.keep_last or 1]}
        for alias in adapter.aliases.values():
            protected.update(alias.weights, alias.history[-1:])
        now = datetime.now(UTC)
        return [
            version
            for number, version in adapter.versions.items()
            if number not in protected
            and (self.older_than is None or now - version.created >= self.older_than)
        ]


class Versions:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(
        self,
        name: str,
        staged: StagedVersion,
        actor: str,
        promote: bool = True,
        grant: Grant | None = None,
    ) -> Version:
        """Commits a staged version, and with `promote` points the default alias at it.

        If an existing version has the same content, that one is used. `grant` must still be valid.
        """
        tenant = staged.content.tenant
        last_numbers = tenant_key(tenant, "last_numbers")

        async def add(pipe: Database) -> Version:
            version = existing = await Versions(pipe).check(name, staged, grant)
            aliases = await Catalog(pipe).aliases(tenant, name)
            if version is None:
                await lease_for_commit(pipe, tenant, staged.blobs)
                number = int(await pipe.hget(last_numbers, name) or 0) + 1
                version = Version(name=name, number=number, **vars(staged))
            pipe.multi()
            if not existing:
                _write_version(pipe, version, actor)
            if promote:
                alias = Alias.after(aliases.get(DEFAULT_ALIAS), {version.number: 1})
                write_alias(pipe, tenant, Reference(name), aliases, alias, actor, "alias.set")
            return version

        counts = (tenant_key(tenant, "adapters"), tenant_key(tenant, "stored_bytes"))
        watched = (tenant_key(tenant), adapter_key(tenant, name), last_numbers, *counts)
        return await transaction(self._database, add, *watched, tenant_key(tenant, "keys"))

    async def check(self, name: str, staged: StagedVersion, grant: Grant | None) -> Version | None:
        """Rejects what `add` would. Returns the version that already has this content, if any."""
        if grant:
            await _check_grant_is_valid(self._database, grant)
        existing = await _find_by_content(self._database, name, staged.content, staged.other_base)
        await self.check_quotas(staged.content.tenant, name, {} if existing else staged.blobs)
        return existing

    async def check_quotas(self, tenant: str, name: str, blobs: dict[str, int]) -> None:
        """Rejects these blobs under this name if they exceed `adapters` or `stored_bytes`."""
        quotas = (await Tenants(self._database).require(tenant)).quotas
        if quotas.adapters is not None:
            names = tenant_key(tenant, "adapters")
            is_new = await self._database.zscore(names, name) is None
            if is_new and await self._database.zcard(names) >= quotas.adapters:
                raise QuotaExceededError(
                    f"This tenant has reached its quota `adapters` of {quotas.adapters}. Try "
                    "again after deleting one, or ask the operator for more.",
                    quota="adapters",
                )
        if quotas.stored_bytes is not None:
            stored = int(await self._database.get(tenant_key(tenant, "stored_bytes")) or 0)
            added_bytes = sum(
                blobs[each] for each in await unreferenced_blobs(self._database, tenant, blobs)
            )
            if added_bytes and stored + added_bytes > quotas.stored_bytes:
                raise storage_quota_exceeded(stored, added_bytes, quotas.stored_bytes)

    async def has_content(self, name: str, content: Content, other_base: str) -> bool:
        """Whether one of the adapter's versions has this content already."""
        return await _find_by_content(self._database, name, content, other_base) is not None

    async def prune(
        self,
        tenant: str,
        name: str,
        choose: Callable[[AdapterEntry], Sequence[Version]],
        actor: str,
    ) -> Sequence[Version] | None:
        """Deletes and returns the versions that `choose` picks. None: there is no such adapter.

        `choose` must spare every version that an alias points at.
        """

        async def prune(pipe: Database) -> Sequence[Version] | None:
            if not (adapter := await Catalog(pipe).adapter(tenant, name)):
                return None
            pruned = choose(adapter)
            pipe.multi()
            _remove_versions(pipe, tenant, adapter, {version.number for version in pruned})
            for version in pruned:
                audit.append_event(pipe, tenant, actor, "version.prune", version.label)
            return pruned

        return await transaction(self._database, prune, adapter_key(tenant, name))

    async def delete_adapter(self, tenant: str, name: str, actor: str) -> bool:
        """Deletes an adapter with all of its versions, and returns whether it existed."""

        async def delete(pipe: Database) -> bool:
            adapter = await Catalog(pipe).adapter(tenant, name)
            pipe.multi()
            pipe.delete(push_key(tenant, name))
            if adapter:
                _remove_versions(pipe, tenant, adapter, adapter.versions)
                versions = ", ".join(map(str, adapter.versions))  # which a restore reads back
                audit.append_event(
                    pipe, tenant, actor, "adapter.delete", name, f"versions {versions}"
                )
            return adapter is not None

        return await transaction(self._database, delete, adapter_key(tenant, name))


async def _check_grant_is_valid(database: Database, grant: Grant) -> None:
    """Checks a push's key and tenant again, since a push may end an hour after it began."""
    keys = ApiKeys(database)
    key_hash = await keys.hash_of(grant.tenant, grant.id)
    has_expired = grant.expires and grant.expires <= datetime.now(UTC)
    if has_expired or not key_hash or await keys.grant(key_hash) != grant:
        raise AuthenticationError(
            "The API key was revoked or expired during the push, so no version was added. Push "
            "again with another key."
        )
    if (await Tenants(database).require(grant.tenant)).state == "suspended":
        raise TenantSuspendedError(
            f"The tenant {grant.tenant} was suspended during the push, so no version was added. "
            "Ask the operator."
        )


async def _find_by_content(
    pipe: Database, name: str, content: Content, other_base: str
) -> Version | None:
    number = await pipe.hget(adapter_key(content.tenant, name), _content_field(content, other_base))
    return await Catalog(pipe).find(FullName(content.tenant, name, int(number))) if number else None


def _content_field(content: Content, other_base: str) -> str:
    """Returns the hash field that maps this content to its version's number.

    `other_base` is a part of it because versions are immutable: pushing the same weights with
    another account of their base makes a new version.
    """
    field = f"digest:{content.digest}:{content.base}"  # one model may be served under two ids
    return f"{field}:{hashlib.sha256(other_base.encode()).hexdigest()}" if other_base else field


def _write_version(pipe: Database, version: Version, actor: str) -> None:
    content, origin = version.content, version.origin
    tenant, adapter = content.tenant, adapter_key(content.tenant, version.name)
    pipe.hset(tenant_key(tenant, "last_numbers"), version.name, version.number)
    pipe.hset(adapter, f"version:{version.number}", version.model_dump_json())
    pipe.hset(adapter, _content_field(content, version.other_base), version.number)
    pipe.hsetnx(adapter, "aliases", "{}")
    pipe.zadd(tenant_key(tenant, "adapters"), {version.name: 0})
    add_references(pipe, tenant, version.blobs, +1)
    action = "version.merge" if origin.recipe else "version.push"
    detail = f"{content.digest[:12]} from {origin.recipe or origin.uri or 'an upload'}"
    audit.append_event(pipe, tenant, actor, action, version.label, detail)


def _remove_versions(
    pipe: Database, tenant: str, adapter: AdapterEntry, numbers: Collection[int]
) -> None:
    stored = adapter_key(tenant, adapter.name)
    for version in (adapter.versions[number] for number in numbers):
        by_content = _content_field(version.content, version.other_base)
        pipe.hdel(stored, f"version:{version.number}", by_content)
        add_references(pipe, tenant, version.blobs, -1)
    if len(numbers) == len(adapter.versions):
        pipe.delete(stored)
        pipe.zrem(tenant_key(tenant, "adapters"), adapter.name)
    elif numbers:
        aliases = {name: alias.without(numbers) for name, alias in adapter.aliases.items()}
        pipe.hset(stored, "aliases", ALIASES.dump_json(aliases))
