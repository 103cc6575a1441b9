"""Adds, prunes and deletes versions. Each change is one transaction, with its audit event."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from lorafleet.errors import (
    AuthenticationError,
    QuotaExceededError,
    TenantSuspendedError,
    VersionInUseError,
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
from lorafleet_store.records import Alias, Content, Origin, Retention, Version
from lorafleet_store.tenants.api_keys import ApiKeys, Grant
from lorafleet_store.tenants.tenants import Tenants

READ_AT_ONCE = 64  # versions, while a push looks for those that are old enough to prune


@dataclass(frozen=True)
class StagedVersion:
    """A version whose blobs are stored, and which is not in the catalog yet."""

    content: Content
    origin: Origin
    blobs: dict[str, int]  # digest -> bytes
    warnings: tuple[str, ...] = ()
    other_base: str = ""  # how the base that it was trained on differs from the served one
    labels: dict[str, str] = field(default_factory=dict)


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
        retention: Retention | None = None,
        pinned: Collection[int] = (),
    ) -> Version:
        """Commits a staged version, and with `promote` points the default alias at it.

        If an existing version has the same content and labels, that one is used. `grant` must
        still be valid. The adapter's rule, which `retention` replaces, then prunes its other
        versions but for the `pinned` ones.
        """
        tenant = staged.content.tenant
        last_numbers = tenant_key(tenant, "last_numbers")
        fields = vars(staged) | {"origin": staged.origin.model_copy(update={"actor": actor})}

        async def add(pipe: Database) -> Version:
            catalog = Catalog(pipe)
            version = existing = await Versions(pipe).check(name, staged, grant)
            if version is None:
                await lease_for_commit(pipe, tenant, staged.blobs)
                number = int(await pipe.hget(last_numbers, name) or 0) + 1
                version = Version(name=name, number=number, **fields)
            aliases = old_aliases = await catalog.aliases(tenant, name)
            if promote:
                moved = Alias.after(aliases.get(DEFAULT_ALIAS), {version.number: 1})
                aliases = aliases | {DEFAULT_ALIAS: moved}
            old_rule = await catalog.retention(tenant, name)
            rule = retention or old_rule
            pruned = await _displaced_by(version, catalog, rule, aliases, pinned)
            pipe.multi()
            if not existing:
                _write_version(pipe, version, actor)
            if promote:
                write_alias(pipe, tenant, Reference(name), old_aliases, moved, actor, "alias.set")
            if rule != old_rule:
                _write_retention(pipe, tenant, name, rule, actor)
            _remove_versions(pipe, pruned, aliases)
            _log_removals(pipe, pruned, actor, "version.prune", audit.BY_RULE)
            return version

        counts = (tenant_key(tenant, "adapters"), tenant_key(tenant, "stored_bytes"))
        watched = (tenant_key(tenant), adapter_key(tenant, name), last_numbers, *counts)
        return await transaction(self._database, add, *watched, tenant_key(tenant, "keys"))

    async def check(self, name: str, staged: StagedVersion, grant: Grant | None) -> Version | None:
        """Rejects what `add` would. Returns the version that it would use again, if any."""
        if grant:
            await _check_grant_is_valid(self._database, grant)
        existing = await self.find_same(name, staged.content, staged.other_base, staged.labels)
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

    async def find_same(
        self, name: str, content: Content, other_base: str, labels: Mapping[str, str]
    ) -> Version | None:
        """Returns the version that a push of these would only repeat, if there is one."""
        stored = adapter_key(content.tenant, name)
        if number := await self._database.hget(stored, _content_field(content, other_base, labels)):
            return await Catalog(self._database).find(FullName(content.tenant, name, int(number)))
        return None

    async def set_retention(self, tenant: str, name: str, rule: Retention, actor: str) -> bool:
        """Sets the rule for an adapter's later pushes, and returns whether the adapter exists."""

        async def set_rule(pipe: Database) -> bool:
            adapters = await pipe.exists(adapter_key(tenant, name))
            old_rule = await Catalog(pipe).retention(tenant, name)
            pipe.multi()
            if adapters and rule != old_rule:
                _write_retention(pipe, tenant, name, rule, actor)
            return bool(adapters)

        return await transaction(self._database, set_rule, adapter_key(tenant, name))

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
            _remove_versions(pipe, pruned, adapter.aliases)
            if len(pruned) == len(adapter.versions):
                _remove_adapter(pipe, tenant, name)
            _log_removals(pipe, pruned, actor, "version.prune")
            return pruned

        return await transaction(self._database, prune, adapter_key(tenant, name))

    async def delete(self, name: FullName, actor: str) -> bool:
        """Deletes a version that no alias points at, and returns whether it existed.

        An adapter goes with its only version.
        """

        async def delete(pipe: Database) -> bool:
            catalog = Catalog(pipe)
            if not (version := await catalog.find(name)):
                return False
            aliases = await catalog.aliases(name.tenant, name.name)
            _check_unused(version, aliases)
            is_only_one = len(await catalog.numbers(name.tenant, name.name)) == 1
            pipe.multi()
            _remove_versions(pipe, [version], aliases)
            _log_removals(pipe, [version], actor, "version.delete")
            if is_only_one:
                _remove_adapter(pipe, name.tenant, name.name)
                _log_adapter_removal(pipe, name.tenant, name.name, [name.number], actor)
            return True

        return await transaction(self._database, delete, adapter_key(name.tenant, name.name))

    async def delete_adapter(self, tenant: str, name: str, actor: str) -> bool:
        """Deletes an adapter with all of its versions, and returns whether it existed."""

        async def delete(pipe: Database) -> bool:
            adapter = await Catalog(pipe).adapter(tenant, name)
            pipe.multi()
            pipe.delete(push_key(tenant, name))
            if adapter:
                _remove_versions(pipe, adapter.versions.values(), adapter.aliases)
                _remove_adapter(pipe, tenant, name)
                _log_adapter_removal(pipe, tenant, name, adapter.versions, actor)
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


async def _displaced_by(
    pushed: Version,
    catalog: Catalog,
    rule: Retention,
    aliases: Mapping[str, Alias],
    pinned: Collection[int],
) -> list[Version]:
    """Returns the versions that a push prunes. It reads few others, however many the rule keeps."""
    if rule.keeps_all:
        return []
    tenant, name = pushed.content.tenant, pushed.name
    numbers = {*await catalog.numbers(tenant, name), pushed.number}
    candidates = rule.candidates(numbers, aliases.values(), {*pinned, pushed.number})
    found: list[Version] = []
    for start in range(0, len(candidates), READ_AT_ONCE):
        versions = await catalog.versions(tenant, name, candidates[start : start + READ_AT_ONCE])
        found += filter(rule.is_old_enough, versions.values())
        if len(found) < start + READ_AT_ONCE:  # the rest are younger still
            break
    return found


def _check_unused(version: Version, aliases: Mapping[str, Alias]) -> None:
    serving = [name for name, alias in aliases.items() if version.number in alias.weights]
    if serving:
        names = " and ".join(str(Reference(version.name, name)) for name in sorted(serving))
        raise VersionInUseError(
            f"{version.label} answers for {names}, so it was not deleted. First promote another "
            "version there, or delete the whole adapter."
        )


def _content_field(content: Content, other_base: str, labels: Mapping[str, str]) -> str:
    """Returns the hash field that maps this content to its version's number.

    `other_base` and the labels are a part of it because versions are immutable: pushing the same
    weights with another account of them makes a new version.
    """
    parts = ["digest", content.digest, content.base]  # one model may be served under two ids
    if other_base:
        parts.append(hashlib.sha256(other_base.encode()).hexdigest())
    if labels:
        parts += "labels", hashlib.sha256(json.dumps(labels, sort_keys=True).encode()).hexdigest()
    return ":".join(parts)


def _write_version(pipe: Database, version: Version, actor: str) -> None:
    content, origin = version.content, version.origin
    tenant, adapter = content.tenant, adapter_key(content.tenant, version.name)
    pipe.hset(tenant_key(tenant, "last_numbers"), version.name, version.number)
    pipe.hset(adapter, f"version:{version.number}", version.model_dump_json())
    pipe.hset(adapter, _content_field(content, version.other_base, version.labels), version.number)
    pipe.hsetnx(adapter, "aliases", "{}")
    pipe.zadd(tenant_key(tenant, "adapters"), {version.name: 0})
    add_references(pipe, tenant, version.blobs, +1)
    action = "version.merge" if origin.recipe else "version.push"
    source = origin.recipe or origin.uri or ("memory" if origin.from_memory else "an upload")
    detail = f"{content.digest[:12]} from {source}"
    audit.append_event(pipe, tenant, actor, action, version.label, detail)


def _write_retention(pipe: Database, tenant: str, name: str, rule: Retention, actor: str) -> None:
    stored = rule.model_dump_json(exclude_none=True)
    pipe.hset(adapter_key(tenant, name), "retention", stored)
    audit.append_event(pipe, tenant, actor, "retention.set", name, stored)  # a restore reads it


def _remove_versions(
    pipe: Database, versions: Collection[Version], aliases: Mapping[str, Alias]
) -> None:
    """Queues the removal of some of one adapter's versions, also from its aliases' histories."""
    if not versions:
        return
    for version in versions:
        stored = adapter_key(version.content.tenant, version.name)
        by_content = _content_field(version.content, version.other_base, version.labels)
        pipe.hdel(stored, f"version:{version.number}", by_content)
        add_references(pipe, version.content.tenant, version.blobs, -1)
    numbers = {version.number for version in versions}
    left = {name: alias.without(numbers) for name, alias in aliases.items()}
    pipe.hset(stored, "aliases", ALIASES.dump_json(left))


def _remove_adapter(pipe: Database, tenant: str, name: str) -> None:
    pipe.delete(adapter_key(tenant, name))
    pipe.zrem(tenant_key(tenant, "adapters"), name)


def _log_removals(
    pipe: Database, versions: Sequence[Version], actor: str, action: str, detail: str = ""
) -> None:
    for version in versions:
        audit.append_event(pipe, version.content.tenant, actor, action, version.label, detail)


def _log_adapter_removal(
    pipe: Database, tenant: str, name: str, numbers: Collection[int], actor: str
) -> None:
    detail = f"versions {', '.join(map(str, numbers))}"  # for `deleted_versions`
    audit.append_event(pipe, tenant, actor, "adapter.delete", name, detail)
