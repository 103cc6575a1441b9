"""What people can ask of placement: warm an adapter, keep it warm, and cordon a replica."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress

import redis

from adapter_store.names import quoted
from adapter_store.records import Content
from adapter_store.warmth import Kept, Warmth
from cluster.gateway.directory import Directory, Model
from cluster.gateway.dispatcher import PATIENCE
from cluster.gateway.mirror import Mirror
from cluster.ray_internals import PoolHandle
from cluster.scheduling.routing import by_lot
from cluster.scheduling.view import PoolView, ReplicaView
from lorafleet.errors import InvalidRequestError, LorafleetError, NotFoundError, UnavailableError

logger = logging.getLogger(__name__)

KEEPING_PERIOD_S = 2


class Controls:
    def __init__(
        self,
        directory: Directory,
        warmth: Warmth,
        mirror: Mirror,
        views: Mapping[str, PoolView],
        handles: Mapping[str, PoolHandle],
    ) -> None:
        self.warmth = warmth
        self._directory = directory
        self._mirror = mirror
        self._views = views
        self._handles = handles

    async def warm(self, tenant: str, name: str, copies: int) -> list[str]:
        """Returns the replicas that now have it."""
        model, content = await self._adapter(tenant, name)
        homes = sorted(self._homes(model, content), key=lambda r: content.digest not in r.tiers)
        calls = [(replica.pool, replica.id) for replica in homes[:copies]]
        pool = min(model.pools, key=lambda pool: pool.rank_class)
        if not calls and self._views[pool.name].replicas:
            raise UnavailableError(f"Every replica for {model.label} is cordoned. Uncordon one.")
        try:
            async with asyncio.timeout(PATIENCE * pool.startup_s):
                replicas = await asyncio.gather(
                    *(
                        self._handles[where].call("warm", replica, content)
                        for where, replica in calls or [(pool.name, "")]  # which wakes the pool
                    )
                )
        except TimeoutError:
            raise UnavailableError(f"No replica took {model.label} in time. Try again.") from None
        await self._mirror.refresh()
        return sorted(set(replicas))

    async def keep(self, kept: Kept) -> None:
        if kept.copies:
            await self._adapter(kept.tenant, kept.model)
        if not await self.warmth.keep(kept):
            raise NotFoundError(f"{quoted(kept.model)} is not kept warm. See `lorafleet status`.")

    async def num_warm(self, kept: Kept) -> int:
        with suppress(LorafleetError):  # no pool serves it any more
            model, content = await self._adapter(kept.tenant, kept.model)
            return sum(content.digest in replica.tiers for replica in self._homes(model, content))
        return 0

    async def cordon(self, replica: str, is_cordoned: bool) -> None:
        pool = next((name for name, view in self._views.items() if replica in view.replicas), None)
        if pool is None:
            raise NotFoundError(f"There is no replica {quoted(replica)}. See `lorafleet status`.")
        await self._handles[pool].call("cordon", replica, is_cordoned)
        await self._mirror.refresh()

    async def keep_keeping(self) -> None:
        """Every gateway does this, and all draw the same lots."""
        while True:
            try:
                for replica, contents in (await self._assign_kept()).items():
                    self._handles[replica.pool].tell("keep", replica.id, contents)
            except redis.RedisError as error:
                logger.warning("Could not read which adapters to keep warm: %s", error)
            await asyncio.sleep(KEEPING_PERIOD_S)

    async def _assign_kept(self) -> dict[ReplicaView, list[Content]]:
        assigned: dict[ReplicaView, list[Content]] = {}
        for kept in await self.warmth.kept():
            with suppress(LorafleetError):
                model, content = await self._adapter(kept.tenant, kept.model)
                for replica in self._homes(model, content)[: kept.copies]:
                    assigned.setdefault(replica, []).append(content)
        return assigned

    async def _adapter(self, tenant: str, name: str) -> tuple[Model, Content]:
        model = await self._directory.resolve(tenant, name)
        if model.content is None:
            raise InvalidRequestError(f"{model.label} is a base model. Name an adapter.")
        return model, model.content.for_replicas()

    def _homes(self, model: Model, content: Content) -> list[ReplicaView]:
        """In the order in which routing would choose them for a cold adapter."""
        pools = sorted(model.pools, key=lambda pool: pool.rank_class)
        return [r for pool in pools for r in by_lot(content.digest, self._views[pool.name].serving)]
