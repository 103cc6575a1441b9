"""Verbs on tenants and their API keys, and the listings of their usage and audit events."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, cast

from pydantic import BaseModel, ConfigDict, WithJsonSchema

from lorafleet import types
from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.management.arguments import Int32, Int64, Time
from lorafleet_cluster.gateway.management.verbs import ManagementContext, verb
from lorafleet_cluster.validation import validating_request
from lorafleet_deployments.intake.sources import BucketUri
from lorafleet_store import tenant_deletion
from lorafleet_store.database import Page, PageRequest
from lorafleet_store.names import DEFAULT_TENANT, check_name, quoted
from lorafleet_store.tenants.api_keys import SCOPES, ApiKeys, Grant
from lorafleet_store.tenants.tenants import Quotas, Tenant, Tenants, tenant_not_found
from lorafleet_store.tenants.usage import COUNTERS, UsageCounts, UsageKey, start_of

DEFAULT_SCOPES = ("infer", "manage")
# `create_key` refuses any other in its own words.
ScopeName = Annotated[str, WithJsonSchema({"type": "string", "enum": list(SCOPES)})]


class SourcePrefixes(BaseModel):
    """The buckets' prefixes under which a tenant may push from."""

    model_config = ConfigDict(extra="forbid")

    prefixes: tuple[str, ...] = ()


class TenantChanges(BaseModel):
    """Changes to a tenant's settings. What is None or not named stays as it is."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    weight: float | None = None
    sources: SourcePrefixes | None = None  # these replace all that it had
    max_mixes: Int32 | None = None
    quotas: dict[types.Quota, Int64] = {}
    unlimited: tuple[str, ...] = ()  # the names of quotas to lift
    is_suspended: bool | None = None

    def apply(self, tenant: Tenant) -> Tenant:
        """Returns the changed tenant, or refuses a value that is out of range."""
        changes = self.model_dump(include={"weight", "max_mixes"}, exclude_none=True)
        if self.sources is not None:
            changes["sources"] = [str(BucketUri.parse(uri)) for uri in self.sources.prefixes]
        if self.is_suspended is not None:
            changes["state"] = "suspended" if self.is_suspended else "active"
        for name in self.unlimited:
            if name not in Quotas.model_fields or name in self.quotas:
                raise InvalidRequestError(
                    f"{quoted(name)} cannot be made unlimited. Name one of these, and give it no "
                    f"number: {', '.join(Quotas.model_fields)}."
                )
        changes["quotas"] = dict(tenant.quotas) | self.quotas | dict.fromkeys(self.unlimited)
        with validating_request():
            return Tenant.model_validate(dict(tenant) | changes)


NO_CHANGES = TenantChanges()


@verb("operator")
async def create_tenant(
    context: ManagementContext, caller: Caller, name: str, settings: TenantChanges = NO_CHANGES
) -> types.Tenant:
    """Makes a tenant, with no keys yet."""
    tenant = settings.apply(Tenant(name=_required_name(name)))
    await Tenants(context.database).create(tenant, caller.grant.actor)
    await _publish(context)
    return (await _describe_tenants(context, [tenant]))[0]


@verb("manage", "admin")
async def get_tenant(context: ManagementContext, caller: Caller, name: str = "") -> types.Tenant:
    """Returns a tenant's settings, and how much it stores."""
    name = caller.grant.target_tenant(name)
    tenant = await Tenants(context.database).get(name)
    if tenant is None or tenant.state == "deleted":
        raise tenant_not_found(name)
    return (await _describe_tenants(context, [tenant]))[0]


@verb("operator")
async def list_tenants(
    context: ManagementContext, caller: Caller, page_size: int = 0, page_token: str = ""
) -> Page[types.Tenant]:
    """Lists tenants in order of name. Deleted ones are left out, so a page may be short."""
    page = await Tenants(context.database).page(PageRequest.checked(page_size, page_token))
    tenants = [tenant for tenant in page.items if tenant.state != "deleted"]
    return Page(await _describe_tenants(context, tenants), page.next_token)


@verb("operator")
async def update_tenant(
    context: ManagementContext, caller: Caller, name: str, settings: TenantChanges = NO_CHANGES
) -> types.Tenant:
    """Changes a tenant's settings, or suspends or resumes it."""
    tenants = Tenants(context.database)
    tenant = await tenants.update(_required_name(name), settings.apply, caller.grant.actor)
    await _publish(context)
    return (await _describe_tenants(context, [tenant]))[0]


@verb("operator")
async def delete_tenant(context: ManagementContext, caller: Caller, name: str) -> None:
    """Deletes a tenant's keys and adapters. The deletion goes on if the caller leaves."""
    name, actor = _required_name(name), caller.grant.actor
    await asyncio.shield(tenant_deletion.delete_tenant(context.database, name, actor))
    await _publish(context)


@verb("admin")
async def create_key(
    context: ManagementContext,
    caller: Caller,
    tenant: str = "",
    scopes: Sequence[ScopeName] = (),
    adapter: str = "",
    label: str = "",
    expire_time: Time | None = None,
) -> types.NewKey:
    """Makes an API key, whose secret is returned only this once."""
    owner = caller.grant.target_tenant(tenant)
    if not set(scopes) <= set(SCOPES):
        raise InvalidRequestError(f"The scopes are {', '.join(SCOPES)}.", param="scopes")
    if adapter and "admin" in scopes:
        raise InvalidRequestError(
            "A key with the scope `admin` can make itself any other, so it cannot be limited to "
            "an adapter. Leave one of them out."
        )
    if expire_time and expire_time <= datetime.now(UTC):
        raise InvalidRequestError("The key would have expired already. Give a later time.")
    with validating_request():
        grant = Grant(
            tenant=owner,
            scopes=frozenset(scope for scope in SCOPES if scope in (scopes or DEFAULT_SCOPES)),
            adapter=check_name(adapter) if adapter else None,
            label=label,
            expires=expire_time,
        )
    if grant.is_operator and not tenant:
        raise InvalidRequestError(
            "This would be an operator's key, with power over every tenant. To make one, "
            f"name the tenant `{DEFAULT_TENANT}`. Otherwise name the key's own.",
            param="tenant",
        )
    secret = await ApiKeys(context.database).create(grant, caller.grant.actor)
    await _publish(context)
    return types.NewKey(_describe_key(grant), secret)


@verb("admin")
async def list_keys(
    context: ManagementContext,
    caller: Caller,
    tenant: str = "",
    page_size: int = 0,
    page_token: str = "",
) -> Page[types.Key]:
    """Lists a tenant's keys in order of id, without their secrets."""
    owner = await Tenants(context.database).require(caller.grant.target_tenant(tenant))
    wanted = PageRequest.checked(page_size, page_token)
    page = await ApiKeys(context.database).page(owner.name, wanted)
    return Page(list(map(_describe_key, page.items)), page.next_token)


@verb("admin")
async def revoke_key(context: ManagementContext, caller: Caller, id: str, tenant: str = "") -> None:
    """Revokes a key. Every gateway refuses it within 2 s."""
    grant = caller.grant
    await ApiKeys(context.database).revoke(grant.target_tenant(tenant), id, grant.actor)
    await _publish(context)


@verb("manage", "admin")
async def list_usage(
    context: ManagementContext,
    caller: Caller,
    tenant: str = "",
    start_time: Time | None = None,
    end_time: Time | None = None,
    page_size: int = 0,
    page_token: str = "",
) -> Page[types.UsageRow]:
    """Lists metered tokens in order of hour, with all that this gateway has counted so far."""
    owner = await _tenant_filter(context, caller.grant, tenant)
    wanted = PageRequest.checked(page_size, page_token)
    await context.meter.flush()
    read = partial(context.archiver.usage.page, owner, start_time, end_time, wanted)
    page = await context.archive_reads.run_to_completion(caller.share, read)
    return Page([_describe_usage(key, counts) for key, counts in page.items], page.next_token)


@verb("manage", "admin")
async def list_audit_events(
    context: ManagementContext,
    caller: Caller,
    tenant: str = "",
    page_size: int = 0,
    page_token: str = "",
) -> Page[types.AuditEvent]:
    """Lists who changed what, newest first."""
    owner = await _tenant_filter(context, caller.grant, tenant)
    read = partial(context.archiver.audit.page, owner, PageRequest.checked(page_size, page_token))
    page = await context.archive_reads.run_to_completion(caller.share, read)
    return Page([types.AuditEvent(**asdict(event)) for event in page.items], page.next_token)


async def _publish(context: ManagementContext) -> None:
    """Makes a change hold on this gateway and after a restore, before it is acknowledged."""
    context.auth.invalidate()
    await context.journal.sync()


def _required_name(name: str) -> str:
    """Checks the tenant's name in an operator's change, where empty must not mean `default`."""
    if not name:
        raise InvalidRequestError("This call needs a tenant's name. Give one.", param="name")
    return check_name(name, "a tenant's")


async def _tenant_filter(context: ManagementContext, grant: Grant, name: str) -> str | None:
    """Returns whose records to list, or None for everybody's. The tenant may be a deleted one."""
    if grant.is_operator and not name:
        return None
    name = grant.target_tenant(name)
    if not await Tenants(context.database).get(name):
        raise tenant_not_found(name)  # or a misspelt name would read as an empty bill
    return name


async def _describe_tenants(
    context: ManagementContext, tenants: Sequence[Tenant]
) -> list[types.Tenant]:
    usages = await Tenants(context.database).storage_usage([tenant.name for tenant in tenants])
    return [
        types.Tenant(
            name=tenant.name,
            weight=tenant.weight,
            sources=list(tenant.sources),
            max_mixes=tenant.max_mixes,
            state=None if tenant.state == "deleted" else tenant.state,
            quotas=cast(dict[types.Quota, int], tenant.quotas.model_dump(exclude_none=True)),
            adapters=usage.adapters,
            stored_bytes=usage.stored_bytes,
            create_time=tenant.created,
        )
        for tenant, usage in zip(tenants, usages, strict=True)
    ]


def _describe_key(grant: Grant) -> types.Key:
    return types.Key(
        id=grant.id,
        tenant=grant.tenant,
        scopes=[scope for scope in SCOPES if scope in grant.scopes],
        adapter=grant.adapter or "",
        label=grant.label,
        create_time=grant.created,
        expire_time=grant.expires,
    )


def _describe_usage(key: UsageKey, counts: UsageCounts) -> types.UsageRow:
    totals = {name: counts[name] for name in COUNTERS}
    hour = start_of(key.hour)
    return types.UsageRow(
        hour, key.tenant, key.base, key.adapter, key.version, **totals, is_batch=key.is_batch
    )
