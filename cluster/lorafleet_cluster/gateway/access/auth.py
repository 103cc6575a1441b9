"""Authenticates API keys, and revokes running calls whose key or tenant is stopped."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from datetime import UTC, datetime
from functools import partial
from typing import Literal

import redis
from cachetools import TTLCache

from lorafleet.errors import (
    AuthenticationError,
    LorafleetError,
    PermissionDeniedError,
    TenantSuspendedError,
)
from lorafleet_cluster.gateway.access.cache import (
    AsyncTTLCache,
    FallbackCache,
    RedisMonitor,
    Subject,
)
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_deployments.fairness.policy import Share
from lorafleet_store.tenants.api_keys import ApiKeys, Grant, Scope, hash_key
from lorafleet_store.tenants.tenants import Tenant

RequiredAccess = Scope | Literal["operator"]
Refusals = tuple[LorafleetError | None, LorafleetError | None]  # of a key, and of its tenant

# redis-py can swallow a cancellation, so it is repeated. Any sooner would cut a clean-up short.
CANCEL_AGAIN_S = 1
# A call may be let in just after a change, on a lookup from before it that was cached or slow. So
# a key or tenant that has changed is checked at each poll for this long.
RECHECK_FOR_S = 30


class Caller:
    """The authenticated caller of one call. Its access may be revoked while the call runs."""

    def __init__(
        self,
        grant: Grant,
        register: Callable[["Caller"], AbstractContextManager[None]],
        weight: float,
    ) -> None:
        self.grant = grant
        self.share = Share(grant.tenant, weight)
        self._register = register  # makes it known to the `Revoker`
        self._revoked_with: LorafleetError | None = None
        self._is_running = False
        self._is_done = False
        self._interrupt: Callable[[], None] | None = None

    def mark_running(self) -> None:
        """Let the call outlive its key from now on, though not its tenant."""
        self._is_running = True

    def mark_done(self) -> None:
        """Ignore revocation from now on, since the call's work is done and billed."""
        self._is_done = True

    def revoke(self, error: LorafleetError, spare_running: bool) -> None:
        """Fail the call with this error."""
        if self._revoked_with or self._is_done or (spare_running and self._is_running):
            return
        self._revoked_with = copy(error)  # many calls get it, and each adds its traceback
        if self._interrupt:
            self._interrupt()

    def raise_if_revoked(self) -> None:
        if self._revoked_with:
            raise self._revoked_with

    @contextmanager
    def cancel_on_revoke(self) -> Iterator[None]:
        """Cancel the block if the caller is revoked, and raise why. Use one block at a time."""
        task = asyncio.current_task()
        assert task
        num_earlier, timers = task.cancelling(), list[asyncio.TimerHandle]()

        def interrupt() -> None:
            task.cancel()
            timers.append(task.get_loop().call_later(CANCEL_AGAIN_S, interrupt))

        with self._register(self):
            self.raise_if_revoked()
            self._interrupt = interrupt
            try:
                yield
            except asyncio.CancelledError:
                if timers and task.cancelling() <= num_earlier + len(timers):  # nobody else did
                    self.raise_if_revoked()
                raise
            finally:
                self._interrupt = None
                for timer in timers:
                    timer.cancel()
                    task.uncancel()


class Authenticator:
    """Turns an `authorization` header into a caller, and checks its scopes."""

    def __init__(self, keys: ApiKeys, resolver: ModelResolver, monitor: RedisMonitor) -> None:
        self._keys = keys
        self._resolver = resolver
        grants = FallbackCache(monitor, self._look_up, lambda _, grant: (grant.tenant, grant.id))
        self._grants = AsyncTTLCache(grants.get, size=100_000, ttl_s=1)
        self.revoker = Revoker(monitor, self._refusals, self.invalidate)

    async def authenticate(self, authorization: str | None, *any_of: RequiredAccess) -> Caller:
        """Return the caller, or raise unless its key is valid and has one of these scopes."""
        scheme, _, api_key = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer" or not api_key.strip():
            raise AuthenticationError(
                "The API key is missing. Send the header `authorization: Bearer KEY`, or set "
                "LORAFLEET_API_KEY for the SDK and the CLI."
            )
        grant = await self._valid_grant(key_hash := hash_key(api_key.strip()))
        tenant = await self._resolver.tenant(grant.tenant)
        if refusal := _tenant_refusal(tenant):
            raise refusal
        check_scope(grant, any_of)
        return Caller(grant, partial(self.revoker.register, key_hash), tenant.weight)

    async def grant(self, authorization: str | None, *any_of: RequiredAccess) -> Grant:
        """Authenticate a short call, which need not stop if its key or its tenant does."""
        return (await self.authenticate(authorization, *any_of)).grant

    def invalidate(self) -> None:
        """Clear the caches after a write through this gateway. Others catch up within a second."""
        self._grants.clear()
        self._resolver.invalidate()

    async def _valid_grant(self, key_hash: str) -> Grant:
        grant = await self._grants.get(key_hash)
        if grant.expires and grant.expires <= datetime.now(UTC):
            raise _expired_key(grant)
        return grant

    async def _refusals(self, key_hash: str, grant: Grant) -> Refusals:
        """Return the errors that this key and its tenant would get now."""
        of_tenant = _tenant_refusal(await self._resolver.tenant(grant.tenant))
        try:
            await self._valid_grant(key_hash)
        except AuthenticationError as of_key:
            return of_key, of_tenant
        return None, of_tenant

    async def _look_up(self, key_hash: str) -> Grant:
        if grant := await self._keys.grant(key_hash):
            return grant
        raise _unknown_key()


class Revoker:
    """Revokes open calls whose key is revoked or expires, or whose tenant is stopped."""

    def __init__(
        self,
        monitor: RedisMonitor,
        refusals: Callable[[str, Grant], Awaitable[Refusals]],
        invalidate: Callable[[], None],
    ) -> None:
        """`refusals` takes a key's hash and grant, and may use a cache until `invalidate`."""
        self._refusals = refusals
        self._invalidate = invalidate
        self._open: dict[Subject, dict[Caller, str]] = {}  # with their keys' hashes
        self._recently_changed: TTLCache[Subject, None] = TTLCache(100_000, RECHECK_FOR_S)
        self._unchecked: set[Subject] = set()  # because Redis failed, for however long that lasts
        monitor.listeners.append(self._on_change)

    @contextmanager
    def register(self, key_hash: str, caller: Caller) -> Iterator[None]:
        """Watch a caller's key and tenant for the length of the block."""
        grant, expiry = caller.grant, None
        if grant.expires:
            left_s = (grant.expires - datetime.now(UTC)).total_seconds()
            expiry = asyncio.get_running_loop().call_later(
                left_s, lambda: caller.revoke(_expired_key(grant), spare_running=True)
            )
        subjects = {(grant.tenant, grant.tenant), (grant.tenant, grant.id)}
        for subject in subjects:
            self._open.setdefault(subject, {})[caller] = key_hash
        try:
            yield
        finally:
            if expiry:
                expiry.cancel()
            for subject in subjects:
                del self._open[subject][caller]
                if not self._open[subject]:
                    del self._open[subject]

    def revoke_all(self, error: LorafleetError) -> None:
        """Fail every open call, running or not."""
        for callers in self._open.values():
            for caller in callers:
                caller.revoke(error, spare_running=False)

    async def _on_change(self, changed: set[Subject]) -> None:
        changed, self._unchecked = changed | self._unchecked, set()
        self._recently_changed.update(dict.fromkeys(changed))
        if any(subject in self._open for subject in changed):
            self._invalidate()
        grants = {
            key_hash: caller.grant
            for subject, callers in self._open.items()
            if subject in self._recently_changed
            for caller, key_hash in callers.items()
        }
        await asyncio.gather(*(self._recheck(*each) for each in grants.items()))

    async def _recheck(self, key_hash: str, grant: Grant) -> None:
        """Revoke a key's open calls if it, or its tenant, would now be refused."""
        subject = (grant.tenant, grant.id)
        try:
            of_key, of_tenant = await self._refusals(key_hash, grant)
        except redis.RedisError:
            self._unchecked.add(subject)
            return
        if refusal := of_key or of_tenant:
            for caller, its_hash in self._open.get(subject, {}).items():
                if its_hash == key_hash:  # a new first key has the id of the old one
                    caller.revoke(refusal, spare_running=not of_tenant)


def check_scope(grant: Grant, any_of: tuple[RequiredAccess, ...]) -> None:
    if "operator" in any_of:
        if not grant.is_operator:
            raise PermissionDeniedError(
                "This call needs an operator's key: one with the scope `admin` in the tenant "
                "`default`."
            )
    elif grant.scopes.isdisjoint(any_of):
        scopes = " or ".join(f"`{scope}`" for scope in any_of)
        raise PermissionDeniedError(f"This call needs a key with the scope {scopes}.")


def _tenant_refusal(tenant: Tenant) -> LorafleetError | None:
    if tenant.state == "suspended":
        return TenantSuspendedError(f"The tenant {tenant.name} is suspended. Ask the operator.")
    return _unknown_key() if tenant.is_gone else None


def _unknown_key() -> AuthenticationError:
    return AuthenticationError(
        "The API key is not one of this fleet's, or has been revoked. Check it, or ask the "
        "operator for one."
    )


def _expired_key(grant: Grant) -> AuthenticationError:
    return AuthenticationError(
        f"The API key expired at {grant.expires:%Y-%m-%d %H:%M:%S} UTC. Ask for a new one."
    )
