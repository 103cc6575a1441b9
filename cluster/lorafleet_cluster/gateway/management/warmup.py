"""Warms adapters on replicas: on request, before a release, and for as long as they are kept."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

import redis

from lorafleet.errors import LorafleetError, NotFoundError, UnavailableError
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_cluster.gateway.routing.dispatcher import PATIENCE
from lorafleet_cluster.gateway.routing.mirror import PlacementMirror
from lorafleet_cluster.ray_compat import PoolHandle
from lorafleet_cluster.scheduling.routing import rendezvous_order
from lorafleet_cluster.scheduling.view import PoolView, ReplicaView
from lorafleet_deployments.config import Pool
from lorafleet_store.fleet.placement import Tier
from lorafleet_store.fleet.warm_adapters import KeepWarmRule, WarmAdapters
from lorafleet_store.names import quoted
from lorafleet_store.records import Content, Version

logger = logging.getLogger(__name__)

RECONCILE_PERIOD_S = 2
RELEASE_WAIT_S = 60


class AdapterWarmer:
    def __init__(
        self,
        resolver: ModelResolver,
        warm_adapters: WarmAdapters,
        mirror: PlacementMirror,
        views: Mapping[str, PoolView],
        handles: Mapping[str, PoolHandle],
    ) -> None:
        self.warm_adapters = warm_adapters
        self._resolver = resolver
        self._mirror = mirror
        self._views = views
        self._handles = handles

    async def warm(self, tenant: str, name: str, copies: int) -> list[str]:
        """Returns the replicas that now have it, or one of its versions if it is split."""
        versions = await self._versions(tenant, name)
        replicas = await asyncio.gather(*(self._warm(version, copies) for version in versions))
        await self._mirror.refresh()
        return sorted({replica for each in replicas for replica in each})

    async def warm_before_release(self, old: Sequence[Content], new: Sequence[Content]) -> None:
        """Brings new versions to where old ones are hot. A release goes ahead if this fails."""
        await self._mirror.refresh()
        calls = [
            self._handles[pool.name].call("warm_if_free", replica.id, content.for_replicas())
            for content in new
            for pool in self._resolver.sources[content.base].pools
            if content not in old and not pool.capabilities.why_not(content, None)
            for replica in self._views[pool.name].serving
            if any(replica.tiers.get(each.digest) in (Tier.SLOT, Tier.HOST) for each in old)
        ]
        waits = [asyncio.wait_for(call, RELEASE_WAIT_S) for call in calls]
        for failure in filter(None, await asyncio.gather(*waits, return_exceptions=True)):
            logger.warning("Could not warm a version before its release: %r", failure)
        await self._mirror.refresh()

    async def keep(self, kept: KeepWarmRule) -> None:
        if kept.copies:
            for version in await self._versions(kept.tenant, kept.model):
                self._resolver.pools_for(version)  # refuses one that no pool serves
        if not await self.warm_adapters.keep(kept):
            raise NotFoundError(f"{quoted(kept.model)} is not kept warm. See `lorafleet status`.")

    async def num_warm(self, kept: KeepWarmRule) -> int:
        with suppress(LorafleetError):  # no pool serves it any more
            return min(
                sum(version.content.digest in replica.tiers for replica in self._homes(version))
                for version in await self._versions(kept.tenant, kept.model)
            )
        return 0

    async def cordon(self, replica: str, is_cordoned: bool) -> None:
        pool = next((name for name, view in self._views.items() if replica in view.replicas), None)
        if pool is None:
            raise NotFoundError(f"There is no replica {quoted(replica)}. See `lorafleet status`.")
        await self._handles[pool].call("cordon", replica, is_cordoned)
        await self._mirror.refresh()

    async def reconcile_warm_adapters(self) -> None:
        """Every gateway does this, and all draw the same lots."""
        while True:
            try:
                for replica, contents in (await self._assign_kept()).items():
                    self._handles[replica.pool].notify("keep_warm", replica.id, contents)
            except redis.RedisError as error:
                logger.warning("Could not read which adapters to keep warm: %s", error)
            await asyncio.sleep(RECONCILE_PERIOD_S)

    async def _assign_kept(self) -> dict[ReplicaView, list[Content]]:
        assigned: dict[ReplicaView, list[Content]] = {}
        for kept in await self.warm_adapters.kept():
            with suppress(LorafleetError):
                for version in await self._versions(kept.tenant, kept.model):
                    for replica in self._homes(version)[: kept.copies]:
                        assigned.setdefault(replica, []).append(version.content.for_replicas())
        return assigned

    async def _warm(self, version: Version, copies: int) -> list[str]:
        content = version.content.for_replicas()
        homes = sorted(self._homes(version), key=lambda r: content.digest not in r.tiers)
        calls = [(replica.pool, replica.id) for replica in homes[:copies]]
        pool = self._pools(version)[0]
        if not calls and self._views[pool.name].replicas:
            raise UnavailableError(f"Every replica for {version.label} is cordoned. Uncordon one.")
        try:
            async with asyncio.timeout(PATIENCE * pool.startup_s):
                replicas: list[str] = await asyncio.gather(
                    *(
                        self._handles[where].call("warm", replica, content)
                        for where, replica in calls or [(pool.name, "")]  # which wakes the pool
                    )
                )
        except TimeoutError:
            raise UnavailableError(f"No replica took {version.label} in time. Try again.") from None
        return replicas

    async def _versions(self, tenant: str, name: str) -> list[Version]:
        return [version for version, _ in await self._resolver.split(tenant, name)]

    def _pools(self, version: Version) -> list[Pool]:
        return sorted(self._resolver.pools_for(version), key=lambda pool: pool.rank_class)

    def _homes(self, version: Version) -> list[ReplicaView]:
        """In the order in which routing would choose them for a cold adapter."""
        digest, pools = version.content.digest, self._pools(version)
        return [
            r for pool in pools for r in rendezvous_order(digest, self._views[pool.name].serving)
        ]
