"""From an `authorization` header to what its key may do."""

from datetime import UTC, datetime
from typing import Literal

from lorafleet.errors import (
    AuthenticationError,
    LorafleetError,
    PermissionDeniedError,
    TenantSuspendedError,
)
from lorafleet_cluster.gateway.lookup.contact import Contact
from lorafleet_cluster.gateway.lookup.directory import Directory
from lorafleet_cluster.gateway.lookup.known import Known
from lorafleet_cluster.gateway.lookup.memo import Memo
from lorafleet_cluster.gateway.lookup.permit import Permit
from lorafleet_cluster.gateway.lookup.permits import Permits, Refusals, expired
from lorafleet_store.keys import Grant, Keys, Scope, hash_key
from lorafleet_store.tenants import Tenant

Need = Scope | Literal["operator"]


class Authenticator:
    def __init__(self, keys: Keys, directory: Directory, contact: Contact) -> None:
        self._keys = keys
        self._directory = directory
        known = Known(contact, self._look_up, lambda _, grant: (grant.tenant, grant.id))
        self._grants = Memo(known.get, size=100_000, keep_s=1)
        self.permits = Permits(contact, self._refusals, self.forget)

    async def grant(self, authorization: str | None, *any_of: Need) -> Grant:
        return (await self.permit(authorization, *any_of)).grant

    async def permit(self, authorization: str | None, *any_of: Need) -> Permit:
        """For work that lasts, and must stop if its key or its tenant does."""
        scheme, _, api_key = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer" or not api_key.strip():
            raise AuthenticationError(
                "The API key is missing. Send the header `authorization: Bearer KEY`, or set "
                "LORAFLEET_API_KEY for the SDK and the CLI."
            )
        grant = await self._valid_grant(key_hash := hash_key(api_key.strip()))
        tenant = await self._directory.tenant(grant.tenant)
        if refusal := _refusal_of(tenant):
            raise refusal
        _check_scope(grant, any_of)
        return self.permits.issue(key_hash, grant, tenant.weight)

    def forget(self) -> None:
        """After a write through this gateway. Other gateways catch up within a second."""
        self._grants.clear()
        self._directory.forget()

    async def _valid_grant(self, key_hash: str) -> Grant:
        grant = await self._grants.get(key_hash)
        if grant.expires and grant.expires <= datetime.now(UTC):
            raise expired(grant)
        return grant

    async def _refusals(self, key_hash: str, grant: Grant) -> Refusals:
        of_tenant = _refusal_of(await self._directory.tenant(grant.tenant))
        try:
            await self._valid_grant(key_hash)
        except AuthenticationError as of_key:
            return of_key, of_tenant
        return None, of_tenant

    async def _look_up(self, key_hash: str) -> Grant:
        if grant := await self._keys.grant(key_hash):
            return grant
        raise _unknown_key()


def _refusal_of(tenant: Tenant) -> LorafleetError | None:
    if tenant.state == "suspended":
        return TenantSuspendedError(f"The tenant {tenant.name} is suspended. Ask the operator.")
    return _unknown_key() if tenant.is_gone else None


def _check_scope(grant: Grant, any_of: tuple[Need, ...]) -> None:
    if "operator" in any_of:
        if not grant.is_operator:
            raise PermissionDeniedError(
                "This call needs an operator's key: one with the scope `admin` in the tenant "
                "`default`."
            )
    elif grant.scopes.isdisjoint(any_of):
        scopes = " or ".join(f"`{scope}`" for scope in any_of)
        raise PermissionDeniedError(f"This call needs a key with the scope {scopes}.")


def _unknown_key() -> AuthenticationError:
    return AuthenticationError(
        "The API key is not one of this fleet's, or has been revoked. Check it, or ask the "
        "operator for one."
    )
