"""Verbs on a tenant's adapters, versions and aliases."""

import math
from collections.abc import Mapping, Sequence

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_cluster.gateway.management.warmup import AdapterWarmer
from lorafleet_store.archive.journal import AuditJournal
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.catalog.aliases import Aliases, ExpectedAlias
from lorafleet_store.catalog.reads import AdapterEntry, Catalog
from lorafleet_store.catalog.storage_quota import StorageQuota
from lorafleet_store.catalog.versions import RetentionPolicy, StagedVersion, Versions
from lorafleet_store.database import Database
from lorafleet_store.names import Reference, check_name
from lorafleet_store.records import Alias, Content, Version
from lorafleet_store.tenants.api_keys import Grant

MAX_SPLIT = 16  # versions


class Releases:
    def __init__(
        self,
        database: Database,
        blob_leases: BlobLeases,
        resolver: ModelResolver,
        controls: AdapterWarmer,
        journal: AuditJournal,
    ) -> None:
        self.reservations = StorageQuota(database)
        self._catalog = Catalog(database)
        self._aliases = Aliases(database)
        self._versions = Versions(database)
        self._blob_leases = blob_leases
        self._resolver = resolver
        self._controls = controls
        self._journal = journal

    async def check_quotas(self, grant: Grant, name: str) -> None:
        await self._versions.check_quotas(grant.tenant, name, blobs={})

    async def add(self, caller: Caller, name: str, staged: StagedVersion, promote: bool) -> Version:
        """The transaction is never interrupted, since it checks the key and the tenant itself."""
        grant = caller.grant
        with self._blob_leases.lease(grant.tenant, staged.blobs):
            if promote:
                await self._versions.check(name, staged, grant)  # warming evicts others' adapters
                with caller.cancel_on_revoke():
                    await self._prepare(grant.tenant, Reference(name), [staged.content])
            version = await self._versions.add(name, staged, grant.actor, promote, grant)
        await self._publish()
        return version

    async def set_alias(
        self, caller: Caller, alias: Reference, weights: Mapping[int, float]
    ) -> Alias:
        grant, shares = caller.grant, shares_of(weights)
        labels = [f"{alias.name}@{number}" for number in shares]
        models = [await self._resolver.resolve(grant.tenant, label) for label in labels]
        with caller.cancel_on_revoke():
            await self._prepare(grant.tenant, alias, [m.content for m in models if m.content])
        moved = await self._aliases.set(grant.tenant, alias, shares, grant.actor)
        self._resolver.invalidate()
        return moved

    async def roll_back(
        self, grant: Grant, alias: Reference, expected: ExpectedAlias | None
    ) -> Alias:
        """It warms nothing first, since whoever rolls back is in a hurry."""
        moved = await self._aliases.roll_back(grant.tenant, alias, grant.actor, expected)
        self._resolver.invalidate()
        return moved

    async def delete_alias(self, grant: Grant, alias: Reference) -> None:
        await self._aliases.delete(grant.tenant, alias, grant.actor)
        await self._publish()
        await self._controls.warm_adapters.forget(grant.tenant, str(alias))

    async def prune(
        self, grant: Grant, name: str, rule: RetentionPolicy, dry_run: bool
    ) -> Sequence[Version]:
        tenant, pinned = grant.tenant, await self._pinned(grant.tenant, check_name(name))

        def choose(adapter: AdapterEntry) -> list[Version]:
            return rule.choose(adapter, pinned)

        if dry_run:
            adapter = await self._catalog.adapter(tenant, name)
            pruned: Sequence[Version] | None = choose(adapter) if adapter else None
        else:
            pruned = await self._versions.prune(tenant, name, choose, grant.actor)
            await self._publish()
        if pruned is None:
            raise await self._resolver.not_found(tenant, name)
        return pruned

    async def delete(self, grant: Grant, name: str) -> None:
        if not await self._versions.delete_adapter(grant.tenant, check_name(name), grant.actor):
            raise await self._resolver.not_found(grant.tenant, name)
        await self._publish()
        await self._controls.warm_adapters.forget(grant.tenant, name)

    async def _publish(self) -> None:
        """Before a change is acknowledged, this gateway goes by it, and so would a restore."""
        self._resolver.invalidate()
        await self._journal.sync()

    async def _prepare(self, tenant: str, alias: Reference, new: Sequence[Content]) -> None:
        old = [version.content for version, _ in await self._catalog.resolve(tenant, alias)]
        await self._controls.warm_before_release(old, new)

    async def _pinned(self, tenant: str, name: str) -> set[int]:
        """The versions that the operator has asked for by number."""
        pools = [pool for source in self._resolver.sources.values() for pool in source.pools]
        fixed = [each for pool in pools for each in pool.capabilities.fixed_set or ()]
        kept = [k.model for k in await self._controls.warm_adapters.kept() if k.tenant == tenant]
        return {each.number for each in fixed if (each.tenant, each.name) == (tenant, name)} | {
            each.selector
            for each in map(Reference.parse, kept)
            if each and each.name == name and isinstance(each.selector, int)
        }


def shares_of(weights: Mapping[int, float]) -> dict[int, float]:
    total = sum(weights.values())
    if not 0 < total < math.inf or min(weights.values()) < 0 or len(weights) > MAX_SPLIT:
        raise InvalidRequestError(
            f"Give up to {MAX_SPLIT} versions a weight of 0 or more, and at least one more than 0."
        )
    return {number: weight / total for number, weight in weights.items() if weight}
