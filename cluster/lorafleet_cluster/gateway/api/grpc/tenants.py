"""lorafleet.v1.TenantService."""

import asyncio
from functools import partial

from google.protobuf.empty_pb2 import Empty

from lorafleet.errors import InvalidRequestError
from lorafleet.v1 import tenants_pb2 as pb
from lorafleet.v1.tenants_pb2_grpc import TenantServiceServicer
from lorafleet_cluster.gateway.access.auth import Authenticator
from lorafleet_cluster.gateway.access.metering import UsageMeter
from lorafleet_cluster.gateway.api.grpc import tenant_messages as messages
from lorafleet_cluster.gateway.api.grpc.calls import Context, granted, permitted
from lorafleet_cluster.gateway.api.grpc.convert import timestamp
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.archive.journal import AuditJournal
from lorafleet_store.database import Database, PageRequest
from lorafleet_store.names import DEFAULT_TENANT, check_name
from lorafleet_store.tenant_deletion import delete_tenant
from lorafleet_store.tenants.api_keys import ApiKeys, Grant
from lorafleet_store.tenants.tenants import Tenant, Tenants, tenant_not_found


class TenantService(TenantServiceServicer):
    def __init__(
        self,
        auth: Authenticator,
        database: Database,
        meter: UsageMeter,
        archiver: Archiver,
        journal: AuditJournal,
    ) -> None:
        self._auth = auth
        self._database = database
        self._meter = meter
        self._archiver = archiver
        self._journal = journal
        self._tenants = Tenants(database)
        self._keys = ApiKeys(database)
        self._listings = FairSemaphore(
            total=2, per_tenant=1
        )  # each takes threads, and may read many files

    async def CreateTenant(self, request: pb.CreateTenantRequest, context: Context) -> pb.Tenant:
        async with granted(self._auth, context, "operator") as grant:
            tenant = Tenant(name=_named(request.name))
            tenant = messages.with_settings(tenant, request.settings)
            await self._tenants.create(tenant, grant.actor)
            await self._publish()
            return (await self._describe([tenant]))[0]

    async def GetTenant(self, request: pb.GetTenantRequest, context: Context) -> pb.Tenant:
        async with granted(self._auth, context, "manage", "admin") as grant:
            tenant = await self._tenants.get(name := grant.target_tenant(request.name))
            if tenant is None or tenant.state == "deleted":
                raise tenant_not_found(name)
            return (await self._describe([tenant]))[0]

    async def ListTenants(
        self, request: pb.ListTenantsRequest, context: Context
    ) -> pb.ListTenantsResponse:
        async with granted(self._auth, context, "operator"):
            wanted = PageRequest.checked(request.page_size, request.page_token)
            page = await self._tenants.page(wanted)
            tenants = await self._describe([t for t in page.items if t.state != "deleted"])
            return pb.ListTenantsResponse(tenants=tenants, next_page_token=page.next_token)

    async def UpdateTenant(self, request: pb.UpdateTenantRequest, context: Context) -> pb.Tenant:
        async with granted(self._auth, context, "operator") as grant:
            change = partial(messages.with_settings, settings=request.settings)
            tenant = await self._tenants.update(_named(request.name), change, grant.actor)
            await self._publish()
            return (await self._describe([tenant]))[0]

    async def DeleteTenant(self, request: pb.DeleteTenantRequest, context: Context) -> Empty:
        async with granted(self._auth, context, "operator") as grant:
            await asyncio.shield(delete_tenant(self._database, _named(request.name), grant.actor))
            await self._publish()
            return Empty()

    async def CreateKey(self, request: pb.CreateKeyRequest, context: Context) -> pb.NewKey:
        async with granted(self._auth, context, "admin") as grant:
            new = messages.requested_grant(grant.target_tenant(request.tenant), request)
            if new.is_operator and not request.tenant:
                raise InvalidRequestError(
                    "This would be an operator's key, with power over every tenant. To make one, "
                    f"name the tenant `{DEFAULT_TENANT}`. Otherwise name the key's own.",
                    param="tenant",
                )
            secret = await self._keys.create(new, grant.actor)
            await self._publish()
            return pb.NewKey(key=messages.key_message(new), secret=secret)

    async def ListKeys(self, request: pb.ListKeysRequest, context: Context) -> pb.ListKeysResponse:
        async with granted(self._auth, context, "admin") as grant:
            tenant = await self._tenants.require(grant.target_tenant(request.tenant))
            wanted = PageRequest.checked(request.page_size, request.page_token)
            page = await self._keys.page(tenant.name, wanted)
            keys = map(messages.key_message, page.items)
            return pb.ListKeysResponse(keys=keys, next_page_token=page.next_token)

    async def RevokeKey(self, request: pb.RevokeKeyRequest, context: Context) -> Empty:
        async with granted(self._auth, context, "admin") as grant:
            await self._keys.revoke(grant.target_tenant(request.tenant), request.id, grant.actor)
            await self._publish()
            return Empty()

    async def ListUsage(
        self, request: pb.ListUsageRequest, context: Context
    ) -> pb.ListUsageResponse:
        async with permitted(self._auth, context, "manage", "admin") as caller:
            tenant = await self._on_record(caller.grant, request.tenant)
            start, end = timestamp(request, "start_time"), timestamp(request, "end_time")
            wanted = PageRequest.checked(request.page_size, request.page_token)
            await self._meter.flush()
            read = partial(self._archiver.usage.page, tenant, start, end, wanted)
            page = await self._listings.run_to_completion(caller.share, read)
            rows = map(messages.usage_message, page.items)
            return pb.ListUsageResponse(rows=rows, next_page_token=page.next_token)

    async def ListAuditEvents(
        self, request: pb.ListAuditEventsRequest, context: Context
    ) -> pb.ListAuditEventsResponse:
        async with permitted(self._auth, context, "manage", "admin") as caller:
            tenant = await self._on_record(caller.grant, request.tenant)
            wanted = PageRequest.checked(request.page_size, request.page_token)
            read = partial(self._archiver.audit.page, tenant, wanted)
            page = await self._listings.run_to_completion(caller.share, read)
            events = map(messages.event_message, page.items)
            return pb.ListAuditEventsResponse(events=events, next_page_token=page.next_token)

    async def _publish(self) -> None:
        """Before a change is acknowledged, this gateway goes by it, and so would a restore."""
        self._auth.invalidate()
        await self._journal.sync()

    async def _on_record(self, grant: Grant, name: str) -> str | None:
        """Whose records to read, a deleted tenant's too. None is everybody's."""
        if grant.is_operator and not name:
            return None
        if not await self._tenants.get(name := grant.target_tenant(name)):
            raise tenant_not_found(name)  # or a misspelt name would read as an empty bill
        return name

    async def _describe(self, tenants: list[Tenant]) -> list[pb.Tenant]:
        holdings = await self._tenants.storage_usage([tenant.name for tenant in tenants])
        return list(map(messages.tenant_message, tenants, holdings))


def _named(name: str) -> str:
    """For an operator's changes, where an empty name must not stand for `default`."""
    if not name:
        raise InvalidRequestError("This call needs a tenant's name. Give one.", param="name")
    return check_name(name, "a tenant's")
