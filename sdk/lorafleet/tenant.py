"""Handles on a tenant's name."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from types import EllipsisType
from typing import Any, Unpack, get_args

from lorafleet._checks import to_list
from lorafleet._convert import (
    build,
    checked_name,
    each,
    enum_value,
    nothing,
    one,
    tenant_name,
    tenant_settings,
    timestamp,
)
from lorafleet._transport import AsyncTransport, PagedCall, Transport, UnaryCall
from lorafleet._verbs import Handle, Via, verb
from lorafleet.errors import InvalidRequestError
from lorafleet.types import Key, NewKey, Scope, Tenant, TenantSettings
from lorafleet.v1 import tenants_pb2 as pb


class _TenantVerbs(Handle[Via]):
    """The verbs that `TenantHandle` and `AsyncTenantHandle` share."""

    def __init__(self, transport: Via, name: str | EllipsisType) -> None:
        super().__init__(transport, "" if name is ... else tenant_name(checked_name(name)))

    @verb
    def create(self, **settings: Unpack[TenantSettings]) -> UnaryCall[Tenant]:
        """Makes the tenant, with no keys yet. Needs an operator's key."""
        request = build(pb.CreateTenantRequest, name=self.name, settings=tenant_settings(settings))
        return UnaryCall("CreateTenant", request, one(Tenant), may_retry=False)

    @verb
    def get(self) -> UnaryCall[Tenant]:
        """Returns its settings, and how much it stores."""
        return UnaryCall(
            "GetTenant", pb.GetTenantRequest(name=self.name), one(Tenant), may_retry=True
        )

    @verb
    def update(self, **settings: Unpack[TenantSettings]) -> UnaryCall[Tenant]:
        """Changes what is given. Needs an operator's key."""
        return self._update(tenant_settings(settings))

    @verb
    def suspend(self) -> UnaryCall[Tenant]:
        """Refuses its keys, and keeps its data. Needs an operator's key."""
        return self._update({"is_suspended": True})

    @verb
    def resume(self) -> UnaryCall[Tenant]:
        """Ends a suspension. Needs an operator's key."""
        return self._update({"is_suspended": False})

    @verb
    def delete(self) -> UnaryCall[None]:
        """Deletes its keys and adapters. Its usage and audit log stay. Needs an operator's key."""
        request = pb.DeleteTenantRequest(name=self.name)
        return UnaryCall("DeleteTenant", request, nothing, may_retry=False)

    @verb
    def create_key(
        self,
        scopes: Sequence[Scope] = ("infer", "manage"),
        *,
        adapter: str | None = None,
        label: str | None = None,
        expires: datetime | timedelta | None = None,
    ) -> UnaryCall[NewKey]:
        """Makes a key, whose secret is given only this once. `adapter` confines it to that one."""
        # The fleet reads empty values as its defaults, which would give more than was asked for.
        if not scopes:
            raise InvalidRequestError("A key needs at least one scope.", param="scopes")
        if adapter == "":
            raise InvalidRequestError(
                "The adapter's name is empty. For a key to all adapters, leave it out.",
                param="adapter",
            )
        request = build(
            pb.CreateKeyRequest,
            tenant=self.name,
            scopes=[enum_value("scope", scope, get_args(Scope)) for scope in to_list(scopes)],
            adapter=adapter,
            label=label,
            expire_time=timestamp("expires", expires),
        )
        return UnaryCall("CreateKey", request, one(NewKey), may_retry=False)

    @verb
    def keys(self) -> PagedCall[Key]:
        """Lists its keys, in order of id and without their secrets."""
        return PagedCall("ListKeys", pb.ListKeysRequest(tenant=self.name), each(Key, "keys"))

    @verb
    def revoke_key(self, id: str) -> UnaryCall[None]:
        """Revokes a key. Every gateway refuses it within 2 s."""
        request = build(pb.RevokeKeyRequest, tenant=self.name, id=id)
        return UnaryCall("RevokeKey", request, nothing, may_retry=False)

    def _update(self, settings: dict[str, Any]) -> UnaryCall[Tenant]:
        request = build(pb.UpdateTenantRequest, name=self.name, settings=settings)
        return UnaryCall("UpdateTenant", request, one(Tenant), may_retry=True)


class TenantHandle(_TenantVerbs[Transport]):
    """A handle on a name. The tenant need not exist yet: `create` makes it."""


class AsyncTenantHandle(_TenantVerbs[AsyncTransport]):
    """Like `TenantHandle`, with verbs to await and `keys` for `async for`."""
