"""Warms adapters on replicas: on request, before an alias moves, and while they are kept."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

import redis

from lorafleet.errors import LorafleetError, UnavailableError
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_cluster.gateway.routing.mirror import PlacementMirror
from lorafleet_cluster.gateway.routing.start_wait import wait_for_replica
from lorafleet_cluster.ray_compat import PoolHandle
from lorafleet_cluster.scheduling.routing import rendezvous_order
from lorafleet_cluster.scheduling.view import PoolView, ReplicaView
from lorafleet_deployments.config import Pool
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import Database
from lorafleet_store.fleet.placement import Tier
from lorafleet_store.fleet.starts import Starts
from lorafleet_store.fleet.warm_adapters import KeepWarmRule, WarmAdapters
from lorafleet_store.names import Reference
from lorafleet_store.records import Content, Version

logger = logging.getLogger(__name__)

RECONCILE_PERIOD_S = 2
ALIAS_MOVE_WAIT_S = 60


class AdapterWarmer:
    """Asks replicas to load adapters ahead of their requests."""

    def __init__(
        self,
        database: Database,
        resolver: ModelResolver,
        mirror: PlacementMirror,
        views: Mapping[str, PoolView],
        handles: Mapping[str, PoolHandle],
        starts: Starts,
    ) -> None:
        self._catalog = Catalog(database)
        self._warm_adapters = WarmAdapters(database)
        self._resolver = resolver
        self._mirror = mirror
        self._views = views
        self._handles = handles
        self._starts = starts

    async def warm(self, tenant: str, name: str, copies: int) -> list[str]:
        """Warms an adapter now. Returns the replicas that have it, or any version of a split."""
        versions = await self._versions(tenant, name)
        replicas = await asyncio.gather(*(self._warm(version, copies) for version in versions))
        await self._mirror.refresh()
        return sorted({replica for each in replicas for replica in each})

    async def warm_before_alias_move(
        self, tenant: str, alias: Reference, new: Sequence[Content]
    ) -> None:
        """Brings new versions to the replicas that have the alias's present ones in memory.

        A replica's failure is only logged, so the alias still moves.
        """
        old = [version.content for version, _ in await self._catalog.resolve(tenant, alias)]
        await self._mirror.refresh()
        calls = [
            self._handles[pool.name].call("warm_if_free", replica.id, content.for_replicas())
            for content in new
            for pool in self._resolver.sources[content.base].pools
            if content not in old and not pool.capabilities.why_not(content, None)
            for replica in self._views[pool.name].serving
            if any(replica.tiers.get(each.digest) in (Tier.SLOT, Tier.HOST) for each in old)
        ]
        waits = [asyncio.wait_for(call, ALIAS_MOVE_WAIT_S) for call in calls]
        for failure in filter(None, await asyncio.gather(*waits, return_exceptions=True)):
            logger.warning("Could not warm a version before its alias moved: %r", failure)
        await self._mirror.refresh()

    async def num_warm(self, rule: KeepWarmRule) -> int:
        """Counts the replicas that have a kept adapter. Of a split, the rarest version counts."""
        with suppress(LorafleetError):  # no pool serves it any more
            return min(
                sum(version.content.digest in each.tiers for each in self._candidates(version))
                for version in await self._versions(rule.tenant, rule.model)
            )
        return 0

    async def pinned_versions(self, tenant: str, name: str) -> set[int]:
        """Returns the versions that the operator has named, in a fixed set or to be kept warm."""
        pinned = {
            version.number
            for source in self._resolver.sources.values()
            for pool in source.pools
            for version in pool.capabilities.fixed_set or ()
            if (version.tenant, version.name) == (tenant, name)
        }
        for rule in await self._warm_adapters.kept():
            kept = Reference.parse(rule.model)
            is_ours = kept and (rule.tenant, kept.name) == (tenant, name)
            if kept and is_ours and isinstance(kept.selector, int):
                pinned.add(kept.selector)
        return pinned

    async def reconcile_warm_adapters(self) -> None:
        """Tells replicas which adapters to keep warm, for ever. Hashing makes gateways agree."""
        while True:
            try:
                for replica, contents in (await self._assign_kept_adapters()).items():
                    self._handles[replica.pool].notify("keep_warm", replica.id, contents)
            except redis.RedisError as error:
                logger.warning("Could not read which adapters to keep warm: %s", error)
            await asyncio.sleep(RECONCILE_PERIOD_S)

    async def _assign_kept_adapters(self) -> dict[ReplicaView, list[Content]]:
        assigned: dict[ReplicaView, list[Content]] = {}
        for rule in await self._warm_adapters.kept():
            with suppress(LorafleetError):
                for version in await self._versions(rule.tenant, rule.model):
                    for replica in self._candidates(version)[: rule.copies]:
                        assigned.setdefault(replica, []).append(version.content.for_replicas())
        return assigned

    async def _warm(self, version: Version, copies: int) -> list[str]:
        content, first_pool = version.content.for_replicas(), self._pools(version)[0]
        holders_first = sorted(
            self._candidates(version), key=lambda replica: content.digest not in replica.tiers
        )
        targets = [(replica.pool, replica.id) for replica in holders_first[:copies]]
        if not targets and self._views[first_pool.name].replicas:
            raise UnavailableError(f"Every replica for {version.label} is cordoned. Uncordon one.")
        targets = targets or [(first_pool.name, "")]  # any replica, which scales the pool from zero
        calls = (self._handles[pool].call("warm", replica, content) for pool, replica in targets)
        replicas: asyncio.Future[list[str]] = asyncio.gather(*calls)
        try:
            if await wait_for_replica(replicas, [first_pool], self._starts):
                return replicas.result()
            raise UnavailableError(f"No replica took {version.label} in time. Try again.")
        finally:
            if replicas.cancel():
                await asyncio.gather(replicas, return_exceptions=True)

    async def _versions(self, tenant: str, name: str) -> list[Version]:
        return [version for version, _ in await self._resolver.split(tenant, name)]

    def _pools(self, version: Version) -> list[Pool]:
        return sorted(self._resolver.pools_for(version), key=lambda pool: pool.rank_class)

    def _candidates(self, version: Version) -> list[ReplicaView]:
        """Returns the replicas that serve a version, in the order that routing tries when cold."""
        return [
            replica
            for pool in self._pools(version)
            for replica in rendezvous_order(version.content.digest, self._views[pool.name].serving)
        ]
