"""lorafleet.v1.TenantService."""

from adapter_store.names import check_name
from adapter_store.tenants import Tenants
from cluster.gateway.auth import Authenticator
from cluster.gateway.grpc_api.calls import Context, call
from deployments.intake.bucket import Location
from lorafleet.errors import InvalidRequestError, NotFoundError
from lorafleet.v1 import tenants_pb2 as pb
from lorafleet.v1.tenants_pb2_grpc import TenantServiceServicer

LEAST_WEIGHT, MOST_WEIGHT = 0.01, 100


class TenantService(TenantServiceServicer):
    def __init__(self, auth: Authenticator, tenants: Tenants) -> None:
        self._auth = auth
        self._tenants = tenants

    async def UpdateTenant(self, request: pb.UpdateTenantRequest, context: Context) -> pb.Tenant:
        async with call(self._auth, context, "admin"):
            name = check_name(request.name, "a tenant's")
            if tenant := await self._tenants.update(name, _changes(request)):
                return pb.Tenant(**tenant.model_dump(exclude={"created"}))
            raise NotFoundError(f"There is no tenant {name}.")


def _changes(request: pb.UpdateTenantRequest) -> dict[str, object]:
    changes: dict[str, object] = {}
    if request.HasField("weight"):
        if not LEAST_WEIGHT <= request.weight <= MOST_WEIGHT:
            raise InvalidRequestError(f"Give a weight from {LEAST_WEIGHT} to {MOST_WEIGHT}.")
        changes["weight"] = request.weight
    if request.HasField("sources"):
        changes["sources"] = tuple(str(Location.parse(uri)) for uri in request.sources.prefixes)
    if request.HasField("max_mixes"):
        if request.max_mixes < 0:
            raise InvalidRequestError("Give a max_mixes of 0 or more.")
        changes["max_mixes"] = request.max_mixes
    return changes
