"""lorafleet.v1.FleetService."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from google.protobuf.empty_pb2 import Empty

from lorafleet.errors import InvalidRequestError
from lorafleet.v1 import fleet_pb2 as pb
from lorafleet.v1.fleet_pb2_grpc import FleetServiceServicer
from lorafleet_cluster.gateway.access.auth import Authenticator
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_cluster.gateway.api.grpc.calls import Context, granted
from lorafleet_cluster.gateway.api.grpc.convert import TIERS
from lorafleet_cluster.gateway.management.warmup import AdapterWarmer
from lorafleet_cluster.gateway.routing.mirror import PlacementMirror
from lorafleet_cluster.gateway.telemetry.fleet_metrics import WriteProbe
from lorafleet_cluster.scheduling.view import PoolView
from lorafleet_deployments.config import Pool
from lorafleet_store.audit import AuditLog
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.fleet.load import ReplicaLoad
from lorafleet_store.fleet.placement import ReplicaReport
from lorafleet_store.fleet.warm_adapters import KeepWarmRule
from lorafleet_store.records import Base
from lorafleet_store.tenants.api_keys import SCOPES


@dataclass
class FleetService(FleetServiceServicer):
    auth: Authenticator
    resolver: ModelResolver
    catalog: Catalog
    mirror: PlacementMirror
    views: Mapping[str, PoolView]
    controls: AdapterWarmer
    audit: AuditLog
    writes: WriteProbe

    async def ListBases(
        self, request: pb.ListBasesRequest, context: Context
    ) -> pb.ListBasesResponse:
        async with granted(self.auth, context, *SCOPES):
            reply = pb.ListBasesResponse()
            for source in self.resolver.sources.values():
                base = await self.catalog.base(source.id)
                pools = [_limits(pool, base) for pool in source.pools]
                reply.bases.add(id=source.id, commit=(base and base.commit) or "", pools=pools)
            return reply

    async def GetFleetStatus(
        self, request: pb.GetFleetStatusRequest, context: Context
    ) -> pb.FleetStatus:
        async with granted(self.auth, context, "operator") as grant:
            labels = {
                version.content.digest: version.label
                async for adapter in self.catalog.adapters(grant.tenant)
                for version in adapter.versions.values()
            }
            await self.mirror.refresh()
            pools = [
                _pool(source.id, pool, self.views[pool.name], labels)
                for source in self.resolver.sources.values()
                for pool in source.pools
            ]
            kept = [
                pb.KeptAdapter(**asdict(each), warm_copies=await self.controls.num_warm(each))
                for each in await self.controls.warm_adapters.kept()
            ]
            refusal = await self.writes.probe()
            explanation = refusal.explanation if refusal else ""
            return pb.FleetStatus(pools=pools, kept=kept, redis_write_refusal=explanation)

    async def KeepWarm(self, request: pb.KeepWarmRequest, context: Context) -> Empty:
        async with granted(self.auth, context, "operator") as grant:
            if request.copies < 0:
                raise InvalidRequestError("Ask for some copies, or for 0 to stop keeping it.")
            tenant = grant.target_tenant(request.tenant)
            await self.controls.keep(KeepWarmRule(tenant, request.model, request.copies))
            copies = f"{request.copies} copies"
            await self.audit.record(tenant, grant.actor, "adapter.keep_warm", request.model, copies)
            return Empty()

    async def CordonReplica(self, request: pb.CordonReplicaRequest, context: Context) -> Empty:
        async with granted(self.auth, context, "operator") as grant:
            await self.controls.cordon(request.replica, is_cordoned=not request.undo)
            action = "replica.uncordon" if request.undo else "replica.cordon"
            await self.audit.record(grant.tenant, grant.actor, action, request.replica)
            return Empty()


def _limits(pool: Pool, base: Base | None) -> pb.PoolLimits:
    return pb.PoolLimits(
        name=pool.name,
        max_rank=pool.max_rank,
        max_adapter_bytes=pool.capabilities.max_adapter_bytes,
        context_length=pool.context_for(base) if base else 0,
        dtype=pool.dtype,
        quantization=pool.quantization_for(base) if base else "",
        has_fixed_set=pool.adapters is not None,
    )


def _pool(base: str, pool: Pool, view: PoolView, labels: dict[str, str]) -> pb.PoolStatus:
    return pb.PoolStatus(
        name=pool.name,
        base=base,
        hardware=pool.hardware,
        engine=pool.engine,
        min_replicas=pool.min_replicas,
        max_replicas=pool.max_replicas,
        replicas=[_replica(each.id, each.report, labels) for each in view.replicas.values()],
    )


def _replica(replica: str, report: ReplicaReport, labels: dict[str, str]) -> pb.ReplicaStatus:
    work = ReplicaLoad.total(report.status.work.values())
    adapters = [
        pb.HeldAdapter(
            digest=digest,
            model=labels.get(digest, ""),
            tier=TIERS[tier],
            requests=work.adapters.get(digest, 0),
        )
        for digest, tier in report.tiers.items()
    ]
    return pb.ReplicaStatus(
        id=replica,
        slots=report.status.limits.slots,
        is_cordoned=report.status.is_cordoned,
        requests=work.requests,
        adapters=sorted(adapters, key=lambda adapter: (adapter.tier, adapter.model)),
        counters=report.status.counters,
    )
