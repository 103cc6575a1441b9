"""The console's views of placement and usage."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial

from lorafleet.errors import InvalidRequestError
from lorafleet.types import UsageRow
from lorafleet_cluster.gateway.access.cache import AsyncTTLCache
from lorafleet_cluster.gateway.request import Json
from lorafleet_cluster.scheduling.view import PoolView, ReplicaView
from lorafleet_deployments.config import BaseSource
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import Page, PageRequest, iter_pages
from lorafleet_store.fleet.load import ReplicaLoad
from lorafleet_store.fleet.placement import Tier
from lorafleet_store.names import FullName
from lorafleet_store.tenants.tenants import Tenants
from lorafleet_store.tenants.usage import COUNTERS

# Of each replica. The rest are counted, and a search finds them.
ADAPTERS_SHOWN = {Tier.SLOT: 32, Tier.HOST: 10, Tier.DISK: 10}

HOUR_S, DAY_S = 3600, 24 * 3600
# The usage page's periods: how many steps, of what length.
PERIODS = {"hours": (3, HOUR_S), "day": (24, HOUR_S), "week": (7, DAY_S), "month": (30, DAY_S)}
ROWS_SHOWN = 100

ReadUsage = Callable[[datetime, datetime, PageRequest], Awaitable[Page[UsageRow]]]


class PlacementMap:
    """Shows which replica holds which adapter in which tier, as far as a tenant may see it."""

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
        self._own_names = AsyncTTLCache(self._names_by_digest, size=100, ttl_s=5)
        self._all_names = AsyncTTLCache(self._names_by_digest, size=1, ttl_s=10)

    async def pools(self, tenant: str | None, search: str) -> list[Json]:
        """Returns each pool's replicas, with their adapters whose names contain `search`.

        With no tenant it is the operator's view, which alone has replicas' sizes and loads.
        """
        names = await (self._own_names if tenant else self._all_names).get(tenant)
        pools = []
        for source in list(self._sources):
            for pool in source.pools:
                replicas = []
                for view in list(self._views[pool.name].replicas.values()):
                    replicas.append(_describe_replica(view, names, tenant, search.lower()))
                    await asyncio.sleep(0)  # each may hold thousands, and streams must go on
                about = {"name": pool.name, "base": source.id}
                if not tenant:
                    about |= {"hardware": pool.hardware, "engine": pool.engine}
                if any(replicas) or not tenant:
                    pools.append(about | {"replicas": list(filter(None, replicas))})
        return pools

    async def _names_by_digest(self, tenant: str | None) -> dict[str, FullName]:
        tenants = (
            [tenant] if tenant else [each.name async for each in iter_pages(self._tenants.page)]
        )
        return await self._catalog.names(tenants)


def _describe_replica(
    view: ReplicaView, names: Mapping[str, FullName], tenant: str | None, search: str
) -> Json | None:
    """Returns None if the replica holds nothing that the tenant may see."""
    status, load = view.report.status, ReplicaLoad.total(view.report.status.work.values())
    held: dict[Tier, list[tuple[str, int]]] = {tier: [] for tier in ADAPTERS_SHOWN}
    for digest, tier in view.report.tiers.items():
        if name := names.get(digest):
            label = f"{name.name}@{name.number}" if tenant else str(name).removeprefix("default/")
            held[tier].append((label, load.adapters.get(digest, 0)))
        elif not tenant:  # a mix, or a version too new for `names`
            held[tier].append((digest[:12], load.adapters.get(digest, 0)))
    tiers = {
        tier: _describe_tier(held[tier], search, limit) for tier, limit in ADAPTERS_SHOWN.items()
    }
    replica: Json = {"id": view.id, "tiers": tiers}
    if tenant:
        return replica if any(held.values()) else None
    size = {"slots": status.limits.slots, "requests": load.requests}
    return replica | size | {"is_cordoned": status.is_cordoned}


def _describe_tier(held: list[tuple[str, int]], search: str, limit: int) -> Json:
    """Lists the adapters that match, busy ones first. `held` has names and request counts."""
    found = sorted(
        (not requests, name, requests) for name, requests in held if search in name.lower()
    )
    shown = [{"name": name, "requests": requests} for _, name, requests in found[:limit]]
    return {"held": len(held), "found": len(found), "adapters": shown}


async def usage_report(read: ReadUsage, period: str) -> Json:
    """Adds up a period's usage, by time and by adapter. `read` lists it from a start to an end."""
    if period not in PERIODS:
        raise InvalidRequestError(f"The periods are {', '.join(PERIODS)}.", param="period")
    num_steps, step_s = PERIODS[period]
    start = (int(time.time()) // step_s - num_steps + 1) * step_s
    start_time = datetime.fromtimestamp(start, UTC)
    end_time = start_time + timedelta(seconds=num_steps * step_s)
    steps: list[Counter[str]] = [Counter(dict.fromkeys(COUNTERS, 0)) for _ in range(num_steps)]
    by_adapter: defaultdict[tuple[str, str, str, bool], Counter[str]] = defaultdict(Counter)
    async for usage in iter_pages(partial(read, start_time, end_time)):
        counts = {name: getattr(usage, name) for name in COUNTERS}
        steps[(int(usage.hour.timestamp()) - start) // step_s].update(counts)
        by_adapter[usage.tenant, usage.base, usage.adapter, usage.is_batch].update(counts)

    rows: list[Json] = [
        {"tenant": owner, "base": base, "adapter": adapter, "is_batch": is_batch, **used}
        for (owner, base, adapter, is_batch), used in by_adapter.items()
    ]
    rows.sort(key=lambda row: -row["prompt_tokens"] - row["output_tokens"])
    points = [{"time": start + index * step_s, **used} for index, used in enumerate(steps)]
    return {"points": points, "rows": rows[:ROWS_SHOWN], "num_rows": len(rows)}
