"""lorafleet.v1.FleetService."""

from adapter_store.catalog import Catalog
from adapter_store.placement import NO_REPORT, Report
from adapter_store.records import Base
from cluster.gateway.auth import Authenticator
from cluster.gateway.directory import Directory
from cluster.gateway.dispatcher import Dispatcher
from cluster.gateway.grpc_api.calls import Context, call
from cluster.gateway.wire import TIERS
from deployments.settings import Pool
from lorafleet.v1 import fleet_pb2 as pb
from lorafleet.v1.fleet_pb2_grpc import FleetServiceServicer


class FleetService(FleetServiceServicer):
    def __init__(
        self, auth: Authenticator, directory: Directory, catalog: Catalog, dispatcher: Dispatcher
    ) -> None:
        self._auth = auth
        self._directory = directory
        self._catalog = catalog
        self._dispatcher = dispatcher

    async def ListBases(
        self, request: pb.ListBasesRequest, context: Context
    ) -> pb.ListBasesResponse:
        async with call(self._auth, context, "infer"):
            reply = pb.ListBasesResponse()
            for source in self._directory.sources.values():
                base = await self._catalog.base(source.id)
                pools = [_limits(pool, base) for pool in source.pools]
                reply.bases.add(id=source.id, commit=(base and base.commit) or "", pools=pools)
            return reply

    async def GetFleetStatus(
        self, request: pb.GetFleetStatusRequest, context: Context
    ) -> pb.FleetStatus:
        async with call(self._auth, context, "admin") as tenant:
            versions = await self._catalog.current_versions(tenant)
            labels = {version.content.digest: version.label for version in versions}
            reports = await self._dispatcher.read_placement()
            return pb.FleetStatus(
                pools=[
                    pb.PoolStatus(
                        name=pool.name,
                        base=source.id,
                        hardware=pool.hardware,
                        engine=pool.engine,
                        slots=pool.slots,
                        replicas=[
                            _replica(replica, reports.get(replica, NO_REPORT), labels)
                            for replica in sorted(self._dispatcher.pools[pool.name].replicas())
                        ],
                    )
                    for source in self._directory.sources.values()
                    for pool in source.pools
                ]
            )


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


def _replica(replica: str, report: Report, labels: dict[str, str]) -> pb.ReplicaStatus:
    adapters = [
        pb.HeldAdapter(digest=digest, model=labels.get(digest, ""), tier=TIERS[tier])
        for digest, tier in report.tiers.items()
    ]
    return pb.ReplicaStatus(
        id=replica,
        requests=sum(report.status.requests.values()),
        adapters=sorted(adapters, key=lambda adapter: (adapter.tier, adapter.model)),
        counters=report.status.counters,
    )
