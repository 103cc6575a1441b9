"""Tenants, keys and their records, to and from the contract's messages."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from lorafleet.errors import InvalidRequestError
from lorafleet.v1 import tenants_pb2 as pb
from lorafleet_cluster.gateway.api.grpc.convert import set_fields, timestamp
from lorafleet_cluster.validation import validating_request
from lorafleet_deployments.intake.sources import BucketUri
from lorafleet_store.audit import AuditEvent
from lorafleet_store.names import check_name, quoted
from lorafleet_store.tenants.api_keys import SCOPES, Grant
from lorafleet_store.tenants.tenants import Quotas, StorageUsage, Tenant
from lorafleet_store.tenants.usage import UsageCounts, UsageKey, start_of

SCOPE_NUMBERS = {scope: pb.Scope.Value(f"SCOPE_{scope.upper()}") for scope in SCOPES}


def with_settings(tenant: Tenant, settings: pb.TenantSettings) -> Tenant:
    changes = {k: v for k, v in set_fields(settings).items() if k in ("weight", "max_mixes")}
    if settings.HasField("sources"):
        changes["sources"] = [str(BucketUri.parse(uri)) for uri in settings.sources.prefixes]
    if settings.HasField("is_suspended"):
        changes["state"] = "suspended" if settings.is_suspended else "active"
    limits = set_fields(settings.quotas)
    for name in settings.unlimited:
        if name not in Quotas.model_fields or name in limits:
            raise InvalidRequestError(
                f"{quoted(name)} cannot be made unlimited. Name one of these, and give it no "
                f"number: {', '.join(Quotas.model_fields)}."
            )
    changes["quotas"] = dict(tenant.quotas) | limits | dict.fromkeys(settings.unlimited)
    with validating_request():
        return Tenant.model_validate(dict(tenant) | changes)


def requested_grant(tenant: str, request: pb.CreateKeyRequest) -> Grant:
    scopes = {scope for scope, number in SCOPE_NUMBERS.items() if number in request.scopes}
    if len(scopes) != len(set(request.scopes)):
        raise InvalidRequestError(f"The scopes are {', '.join(SCOPES)}.", param="scopes")
    if request.adapter and "admin" in scopes:
        raise InvalidRequestError(
            "A key with the scope `admin` can make itself any other, so it cannot be limited to "
            "an adapter. Leave one of them out."
        )
    expires = timestamp(request, "expire_time")
    if expires and expires <= datetime.now(UTC):
        raise InvalidRequestError("The key would have expired already. Give a later time.")
    with validating_request():
        return Grant(
            tenant=tenant,
            scopes=frozenset(scopes or ("infer", "manage")),
            adapter=check_name(request.adapter) if request.adapter else None,
            label=request.label,
            expires=expires,
        )


def tenant_message(tenant: Tenant, holdings: StorageUsage) -> pb.Tenant:
    fields = tenant.model_dump(exclude={"state", "created"}) | asdict(holdings)
    fields |= {"state": f"STATE_{tenant.state.upper()}", "create_time": tenant.created}
    return pb.Tenant(**fields)


def key_message(grant: Grant) -> pb.Key:
    fields = grant.model_dump(include={"id", "tenant", "adapter", "label"})
    fields |= {"create_time": grant.created, "expire_time": grant.expires}
    return pb.Key(**fields, scopes=sorted(SCOPE_NUMBERS[scope] for scope in grant.scopes))


def usage_message(row: tuple[UsageKey, UsageCounts]) -> pb.UsageRow:
    account, counts = row
    fields: dict[str, Any] = {**account._asdict(), **counts, "hour": start_of(account.hour)}
    return pb.UsageRow(**fields)


def event_message(event: AuditEvent) -> pb.AuditEvent:
    return pb.AuditEvent(**asdict(event))
