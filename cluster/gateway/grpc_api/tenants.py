"""lorafleet.v1.TenantService."""

from adapter_store.names import check_name
from adapter_store.tenants import Tenants
from cluster.gateway.auth import Authenticator
from cluster.gateway.grpc_api.calls import Context, call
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
            name, changes = check_name(request.name, "a tenant's"), {}
            if request.HasField("weight"):
                if not LEAST_WEIGHT <= request.weight <= MOST_WEIGHT:
                    raise InvalidRequestError(
                        f"Give a weight from {LEAST_WEIGHT} to {MOST_WEIGHT}."
                    )
                changes["weight"] = request.weight
            if tenant := await self._tenants.update(name, changes):
                return pb.Tenant(name=tenant.name, weight=tenant.weight)
            raise NotFoundError(f"There is no tenant {name}.")
