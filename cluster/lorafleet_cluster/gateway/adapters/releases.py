"""Moves traffic between an adapter's versions, and retires them."""

import math
from collections.abc import Mapping, Sequence

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.adapters.controls import Controls
from lorafleet_cluster.gateway.lookup.directory import Directory
from lorafleet_cluster.gateway.lookup.permit import Permit
from lorafleet_store.aliases import Aliases, Expected
from lorafleet_store.catalog import Adapter, Catalog
from lorafleet_store.database import Database
from lorafleet_store.garbage import Garbage
from lorafleet_store.journal import Journal
from lorafleet_store.keys import Grant
from lorafleet_store.names import Reference, check_name
from lorafleet_store.pruning import Rule
from lorafleet_store.records import Alias, Content, Version
from lorafleet_store.reservations import Reservations
from lorafleet_store.versions import Staged, Versions

MAX_SPLIT = 16  # versions


class Releases:
    def __init__(
        self,
        database: Database,
        garbage: Garbage,
        directory: Directory,
        controls: Controls,
        journal: Journal,
    ) -> None:
        self.reservations = Reservations(database)
        self._catalog = Catalog(database)
        self._aliases = Aliases(database)
        self._versions = Versions(database)
        self._garbage = garbage
        self._directory = directory
        self._controls = controls
        self._journal = journal

    async def check_room(self, grant: Grant, name: str) -> None:
        await self._versions.check_room(grant.tenant, name, blobs={})

    async def add(self, permit: Permit, name: str, staged: Staged, promote: bool) -> Version:
        """The transaction is never interrupted, since it checks the key and the tenant itself."""
        grant = permit.grant
        with self._garbage.holding(grant.tenant, staged.blobs):
            if promote:
                await self._versions.check(name, staged, grant)  # warming evicts others' adapters
                with permit.enforced():
                    await self._prepare(grant.tenant, Reference(name), [staged.content])
            version = await self._versions.add(name, staged, grant.actor, promote, grant)
        await self._publish()
        return version

    async def set_alias(
        self, permit: Permit, alias: Reference, weights: Mapping[int, float]
    ) -> Alias:
        grant, shares = permit.grant, shares_of(weights)
        labels = [f"{alias.name}@{number}" for number in shares]
        models = [await self._directory.resolve(grant.tenant, label) for label in labels]
        with permit.enforced():
            await self._prepare(grant.tenant, alias, [m.content for m in models if m.content])
        moved = await self._aliases.set(grant.tenant, alias, shares, grant.actor)
        self._directory.forget()
        return moved

    async def roll_back(self, grant: Grant, alias: Reference, expected: Expected | None) -> Alias:
        """It warms nothing first, since whoever rolls back is in a hurry."""
        moved = await self._aliases.roll_back(grant.tenant, alias, grant.actor, expected)
        self._directory.forget()
        return moved

    async def delete_alias(self, grant: Grant, alias: Reference) -> None:
        await self._aliases.delete(grant.tenant, alias, grant.actor)
        await self._publish()
        await self._controls.warmth.forget(grant.tenant, str(alias))

    async def prune(self, grant: Grant, name: str, rule: Rule, dry_run: bool) -> Sequence[Version]:
        tenant, pinned = grant.tenant, await self._pinned(grant.tenant, check_name(name))

        def choose(adapter: Adapter) -> list[Version]:
            return rule.choose(adapter, pinned)

        if dry_run:
            adapter = await self._catalog.adapter(tenant, name)
            pruned: Sequence[Version] | None = choose(adapter) if adapter else None
        else:
            pruned = await self._versions.prune(tenant, name, choose, grant.actor)
            await self._publish()
        if pruned is None:
            raise await self._directory.not_found(tenant, name)
        return pruned

    async def delete(self, grant: Grant, name: str) -> None:
        if not await self._versions.delete_adapter(grant.tenant, check_name(name), grant.actor):
            raise await self._directory.not_found(grant.tenant, name)
        await self._publish()
        await self._controls.warmth.forget(grant.tenant, name)

    async def _publish(self) -> None:
        """Before a change is acknowledged, this gateway goes by it, and so would a restore."""
        self._directory.forget()
        await self._journal.sync()

    async def _prepare(self, tenant: str, alias: Reference, new: Sequence[Content]) -> None:
        old = [version.content for version, _ in await self._catalog.resolve(tenant, alias)]
        await self._controls.warm_beside(old, new)

    async def _pinned(self, tenant: str, name: str) -> set[int]:
        """The versions that the operator has asked for by number."""
        pools = [pool for source in self._directory.sources.values() for pool in source.pools]
        fixed = [each for pool in pools for each in pool.capabilities.fixed_set or ()]
        kept = [k.model for k in await self._controls.warmth.kept() if k.tenant == tenant]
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
