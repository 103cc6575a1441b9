"""Authenticates API keys, and revokes running calls whose key or tenant is stopped."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from datetime import UTC, datetime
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

# One call's right to go on, which may be withdrawn while the call is under way.


CANCEL_AGAIN_S = 1  # redis-py can swallow a cancellation. Any sooner would cut a clean-up short


class Caller:
    def __init__(
        self,
        grant: Grant,
        watching: Callable[["Caller"], AbstractContextManager[None]],
        weight: float,
    ) -> None:
        self.grant = grant
        self.share = Share(grant.tenant, weight)
        self.refusal: LorafleetError | None = None  # once it is withdrawn
        self._watching = watching
        self._is_running = False
        self._is_done = False
        self._interrupt: Callable[[], None] | None = None

    def mark_running(self) -> None:
        """From here on the call outlives its key, though not its tenant."""
        self._is_running = True

    def mark_done(self) -> None:
        """Its work is done and billed, so nothing is left to stop."""
        self._is_done = True

    def revoke(self, refusal: LorafleetError, spare_running: bool) -> None:
        if self.refusal or self._is_done or (spare_running and self._is_running):
            return
        self.refusal = copy(refusal)  # many calls get it, and each adds its traceback
        if self._interrupt:
            self._interrupt()

    def raise_if_revoked(self) -> None:
        if self.refusal:
            raise self.refusal

    @contextmanager
    def cancel_on_revoke(self) -> Iterator[None]:
        """A withdrawal cancels this block, which then raises the refusal. One block at a time."""
        task = asyncio.current_task()
        assert task
        others, timers = task.cancelling(), list[asyncio.TimerHandle]()

        def interrupt() -> None:
            task.cancel()
            timers.append(task.get_loop().call_later(CANCEL_AGAIN_S, interrupt))

        with self._watching(self):
            self.raise_if_revoked()
            self._interrupt = interrupt
            try:
                yield
            except asyncio.CancelledError:
                if timers and task.cancelling() <= others + len(timers):  # nobody else cancelled
                    self.raise_if_revoked()
                raise
            finally:
                self._interrupt = None
                for timer in timers:
                    timer.cancel()
                    task.uncancel()


# Withdraws the permits of calls under way, when their key or their tenant ceases to stand.


# A call may be let in just after a change, on an answer from before it: one that was remembered,
# or slow to come. So what has changed is checked at each beat for this long.
DOUBT_S = 30

Refusals = tuple[LorafleetError | None, LorafleetError | None]  # of the key, and of its tenant


class Revoker:
    def __init__(
        self,
        monitor: RedisMonitor,
        refusals: Callable[[str, Grant], Awaitable[Refusals]],
        invalidate: Callable[[], None],
    ) -> None:
        """`refusals` takes a key's hash and grant, and may answer from memory until `invalidate`."""
        self._refusals = refusals
        self._forget = invalidate
        self._open: dict[Subject, dict[Caller, str]] = {}  # with their keys' hashes
        self._doubted: TTLCache[Subject, None] = TTLCache(100_000, DOUBT_S)
        self._unchecked: set[Subject] = set()  # as Redis failed, for however long that lasts
        monitor.listeners.append(self._review)

    def issue(self, key_hash: str, grant: Grant, weight: float) -> Caller:
        return Caller(grant, lambda caller: self._watching(key_hash, caller), weight)

    def revoke_all(self, refusal: LorafleetError) -> None:
        for permits in self._open.values():
            for caller in permits:
                caller.revoke(refusal, spare_running=False)

    @contextmanager
    def _watching(self, key_hash: str, caller: Caller) -> Iterator[None]:
        grant, expiry = caller.grant, None
        if grant.expires:
            left_s = (grant.expires - datetime.now(UTC)).total_seconds()
            expiry = asyncio.get_running_loop().call_later(left_s, _expire, caller)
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

    async def _review(self, changed: set[Subject]) -> None:
        changed, self._unchecked = changed | self._unchecked, set()
        self._doubted.update(dict.fromkeys(changed))
        if any(subject in self._open for subject in changed):
            self._forget()
        grants = {
            key_hash: caller.grant
            for subject, permits in self._open.items()
            if subject in self._doubted
            for caller, key_hash in permits.items()
        }
        await asyncio.gather(*(self._check(*each) for each in grants.items()))

    async def _check(self, key_hash: str, grant: Grant) -> None:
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


def _expired_key(grant: Grant) -> AuthenticationError:
    return AuthenticationError(
        f"The API key expired at {grant.expires:%Y-%m-%d %H:%M:%S} UTC. Ask for a new one."
    )


def _expire(caller: Caller) -> None:
    caller.revoke(_expired_key(caller.grant), spare_running=True)


# From an `authorization` header to what its key may do.


Need = Scope | Literal["operator"]


class Authenticator:
    def __init__(self, keys: ApiKeys, resolver: ModelResolver, monitor: RedisMonitor) -> None:
        self._keys = keys
        self._resolver = resolver
        known = FallbackCache(monitor, self._look_up, lambda _, grant: (grant.tenant, grant.id))
        self._grants = AsyncTTLCache(known.get, size=100_000, ttl_s=1)
        self.revoker = Revoker(monitor, self._refusals, self.invalidate)

    async def grant(self, authorization: str | None, *any_of: Need) -> Grant:
        return (await self.authenticate(authorization, *any_of)).grant

    async def authenticate(self, authorization: str | None, *any_of: Need) -> Caller:
        """For work that lasts, and must stop if its key or its tenant does."""
        scheme, _, api_key = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer" or not api_key.strip():
            raise AuthenticationError(
                "The API key is missing. Send the header `authorization: Bearer KEY`, or set "
                "LORAFLEET_API_KEY for the SDK and the CLI."
            )
        grant = await self._valid_grant(key_hash := hash_key(api_key.strip()))
        tenant = await self._resolver.tenant(grant.tenant)
        if refusal := _refusal_of(tenant):
            raise refusal
        _check_scope(grant, any_of)
        return self.revoker.issue(key_hash, grant, tenant.weight)

    def invalidate(self) -> None:
        """After a write through this gateway. Other gateways catch up within a second."""
        self._grants.clear()
        self._resolver.invalidate()

    async def _valid_grant(self, key_hash: str) -> Grant:
        grant = await self._grants.get(key_hash)
        if grant.expires and grant.expires <= datetime.now(UTC):
            raise _expired_key(grant)
        return grant

    async def _refusals(self, key_hash: str, grant: Grant) -> Refusals:
        of_tenant = _refusal_of(await self._resolver.tenant(grant.tenant))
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
