"""From an `authorization` header to a tenant."""

from adapter_store.tenants import Grant, Scope, Tenants, hash_key
from cluster.gateway.memo import Memo
from lorafleet.errors import AuthenticationError, PermissionDeniedError


class Authenticator:
    def __init__(self, tenants: Tenants) -> None:
        self._tenants = tenants
        self._grants = Memo(self._look_up, size=100_000, keep_s=1)

    async def grant(self, authorization: str | None, scope: Scope) -> Grant:
        scheme, _, api_key = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer" or not api_key.strip():
            raise AuthenticationError(
                "The API key is missing. Send the header `authorization: Bearer KEY`, or set "
                "LORAFLEET_API_KEY for the SDK and the CLI."
            )
        grant = await self._grants.get(hash_key(api_key.strip()))
        if scope not in grant.scopes:
            raise PermissionDeniedError(f"This call needs a key with the scope `{scope}`.")
        return grant

    async def _look_up(self, key_hash: str) -> Grant:
        if grant := await self._tenants.grant(key_hash):
            return grant
        raise AuthenticationError(
            "The API key is not one of this fleet's. Check it, or ask the operator for one."
        )
