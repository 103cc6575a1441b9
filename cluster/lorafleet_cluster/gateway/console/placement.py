"""Which replica holds which adapter in which tier, as much of it as one tenant may see."""

import asyncio
from collections.abc import Iterable, Mapping

from lorafleet_cluster.gateway.lookup.memo import Memo
from lorafleet_cluster.gateway.request import Json
from lorafleet_cluster.scheduling.view import PoolView, ReplicaView
from lorafleet_deployments.settings import BaseSource
from lorafleet_store.catalog import Catalog
from lorafleet_store.names import FullName
from lorafleet_store.paging import every
from lorafleet_store.placement import Tier
from lorafleet_store.tenants import Tenants
from lorafleet_store.work import Work

# Of one replica. The rest are counted, and a search finds them.
SHOWN = {Tier.SLOT: 32, Tier.HOST: 10, Tier.DISK: 10}


class Placement:
    def __init__(
        self,
        sources: Iterable[BaseSource],
        views: Mapping[str, PoolView],
        catalog: Catalog,
        tenants: Tenants,
    ) -> None:
        self._sources = sources
        self._views = views
        self._catalog = catalog
        self._tenants = tenants
        # Open pages share these, and ask every 2 s.
        self._own_names = Memo(self._look_up, size=100, keep_s=5)
        self._all_names = Memo(self._look_up, size=1, keep_s=10)

    async def pools(self, tenant: str | None, search: str) -> list[Json]:
        """With no tenant, it is the operator's view, which alone has replicas' sizes and loads."""
        names = await (self._own_names if tenant else self._all_names).get(tenant)
        pools = []
        for source in list(self._sources):
            for pool in source.pools:
                replicas = []
                for view in list(self._views[pool.name].replicas.values()):
                    replicas.append(_replica(view, names, tenant, search.lower()))
                    await asyncio.sleep(0)  # each may hold thousands, and streams must go on
                about = {"name": pool.name, "base": source.id}
                if not tenant:
                    about |= {"hardware": pool.hardware, "engine": pool.engine}
                if any(replicas) or not tenant:
                    pools.append(about | {"replicas": list(filter(None, replicas))})
        return pools

    async def _look_up(self, tenant: str | None) -> dict[str, FullName]:
        tenants = [tenant] if tenant else [each.name async for each in every(self._tenants.page)]
        return await self._catalog.names(tenants)


def _replica(
    view: ReplicaView, names: Mapping[str, FullName], tenant: str | None, search: str
) -> Json | None:
    status, work = view.report.status, Work.total(view.report.status.work.values())
    held: dict[Tier, list[tuple[str, int]]] = {tier: [] for tier in SHOWN}
    for digest, tier in view.report.tiers.items():
        if name := names.get(digest):
            label = f"{name.name}@{name.number}" if tenant else str(name).removeprefix("default/")
            held[tier].append((label, work.adapters.get(digest, 0)))
        elif not tenant:  # a mix, or a version too new for `names`
            held[tier].append((digest[:12], work.adapters.get(digest, 0)))
    tiers = {tier: _tier(held[tier], search, limit) for tier, limit in SHOWN.items()}
    replica: Json = {"id": view.id, "tiers": tiers}
    if tenant:
        return replica if any(held.values()) else None
    size = {"slots": status.limits.slots, "requests": work.requests}
    return replica | size | {"is_cordoned": status.is_cordoned}


def _tier(held: list[tuple[str, int]], search: str, limit: int) -> Json:
    found = sorted(
        (not requests, name, requests) for name, requests in held if search in name.lower()
    )
    shown = [{"name": name, "requests": requests} for _, name, requests in found[:limit]]
    return {"held": len(held), "found": len(found), "adapters": shown}
