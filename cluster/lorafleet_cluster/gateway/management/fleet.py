"""Verbs on the fleet: its bases, its status, the adapters that it keeps warm, and cordoning."""

from collections.abc import Mapping
from typing import cast

from lorafleet import types
from lorafleet.errors import InvalidRequestError, NotFoundError
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.management.arguments import Int32
from lorafleet_cluster.gateway.management.verbs import ManagementContext, verb
from lorafleet_cluster.scheduling.view import PoolView, ReplicaView
from lorafleet_deployments.config import Pool
from lorafleet_store.audit import AuditLog
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.fleet.load import ReplicaLoad
from lorafleet_store.fleet.placement import Tier
from lorafleet_store.fleet.starts import Start
from lorafleet_store.fleet.warm_adapters import KeepWarmRule, WarmAdapters
from lorafleet_store.names import quoted
from lorafleet_store.records import Base
from lorafleet_store.tenants.api_keys import SCOPES

TIER_ORDER = {tier: place for place, tier in enumerate(Tier)}


@verb(*SCOPES)
async def list_bases(context: ManagementContext, caller: Caller) -> list[types.Base]:
    """Lists the base models, with the limits of their pools."""
    bases = []
    for source in context.resolver.sources.values():
        pinned = await Catalog(context.database).base(source.id)
        pools = [_describe_limits(pool, pinned) for pool in source.pools]
        bases.append(types.Base(source.id, (pinned and pinned.commit) or "", pools))
    return bases


@verb("operator")
async def get_fleet_status(context: ManagementContext, caller: Caller) -> types.FleetStatus:
    """Returns every pool's replicas and what they hold. Only the caller's adapters are named."""
    labels = {
        version.content.digest: version.label
        async for adapter in Catalog(context.database).adapters(caller.grant.tenant)
        for version in adapter.versions.values()
    }
    await context.mirror.refresh()
    pools = [
        _describe_pool(
            source.id,
            pool,
            context.views[pool.name],
            labels,
            await context.starts.current(pool.name),
        )
        for source in context.resolver.sources.values()
        for pool in source.pools
    ]
    kept = [
        types.KeptAdapter(rule.tenant, rule.model, rule.copies, await context.warmer.num_warm(rule))
        for rule in await WarmAdapters(context.database).kept()
    ]
    refusal = await context.write_probe.probe()
    return types.FleetStatus(pools, kept, refusal.explanation if refusal else "")


@verb("operator")
async def keep_warm(
    context: ManagementContext, caller: Caller, model: str, copies: Int32, tenant: str = ""
) -> None:
    """Keeps copies of an adapter warm as replicas come and go, or stops at 0 copies."""
    if copies < 0:
        raise InvalidRequestError("Ask for some copies, or for 0 to stop keeping it.")
    tenant = caller.grant.target_tenant(tenant)
    if copies:
        for version, _ in await context.resolver.split(tenant, model):
            context.resolver.pools_for(version)  # refuses one that no pool serves
    if not await WarmAdapters(context.database).keep(KeepWarmRule(tenant, model, copies)):
        raise NotFoundError(f"{quoted(model)} is not kept warm. See `lorafleet status`.")
    audit = AuditLog(context.database)
    await audit.record(tenant, caller.grant.actor, "adapter.keep_warm", model, f"{copies} copies")


@verb("operator")
async def cordon_replica(
    context: ManagementContext, caller: Caller, replica: str, undo: bool = False
) -> None:
    """Stops new requests going to a replica, or with `undo` lets them again."""
    pool = next((name for name, view in context.views.items() if replica in view.replicas), None)
    if pool is None:
        raise NotFoundError(f"There is no replica {quoted(replica)}. See `lorafleet status`.")
    await context.handles[pool].call("cordon", replica, not undo)
    await context.mirror.refresh()
    grant, action = caller.grant, "replica.uncordon" if undo else "replica.cordon"
    await AuditLog(context.database).record(grant.tenant, grant.actor, action, replica)


def _describe_limits(pool: Pool, base: Base | None) -> types.PoolLimits:
    """`base` is None until its first replica has started."""
    return types.PoolLimits(
        name=pool.name,
        max_rank=pool.max_rank,
        max_adapter_bytes=pool.capabilities.max_adapter_bytes,
        context_length=pool.context_for(base) if base else 0,
        dtype=pool.dtype,
        quantization=(base and pool.quantization_for(base)) or "",
        has_fixed_set=pool.adapters is not None,
    )


def _describe_pool(
    base: str, pool: Pool, view: PoolView, labels: Mapping[str, str], starts: list[Start]
) -> types.PoolStatus:
    return types.PoolStatus(
        name=pool.name,
        base=base,
        hardware=pool.hardware,
        engine=pool.engine,
        min_replicas=pool.min_replicas,
        max_replicas=pool.max_replicas,
        replicas=[_describe_replica(replica, labels) for replica in view.replicas.values()],
        starts=[types.ReplicaStart(s.replica, s.stage, s.age_s, s.idle_s, s.error) for s in starts],
    )


def _describe_replica(replica: ReplicaView, labels: Mapping[str, str]) -> types.ReplicaStatus:
    status, tiers = replica.report.status, replica.report.tiers
    load = ReplicaLoad.total(status.work.values())
    adapters = [
        types.HeldAdapter(
            digest=digest,
            model=labels.get(digest, ""),
            tier=cast(types.Tier, tiers[digest]),
            requests=load.adapters.get(digest, 0),
        )
        for digest in sorted(tiers, key=lambda d: (TIER_ORDER[tiers[d]], labels.get(d, "")))
    ]
    return types.ReplicaStatus(
        id=replica.id,
        requests=load.requests,
        adapters=adapters,
        counters=dict(status.counters),
        slots=status.limits.slots,
        is_cordoned=status.is_cordoned,
    )
