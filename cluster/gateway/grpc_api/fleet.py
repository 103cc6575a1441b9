"""lorafleet.v1.FleetService."""

from adapter_store.catalog import Catalog
from adapter_store.placement import NO_REPORT, Report
from cluster.gateway.auth import Authenticator
from cluster.gateway.directory import Directory
from cluster.gateway.dispatcher import Dispatcher
from cluster.gateway.grpc_api.calls import Context, call
from cluster.gateway.wire import TIERS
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
