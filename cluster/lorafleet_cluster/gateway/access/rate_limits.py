"""Enforces tenants' rate limits and concurrency quotas on this gateway.

`RateLimiter` counts each request in Redis, or in `LocalQuotas` while Redis is down. Output tokens
are charged as they are generated, so a tenant can fall into debt. `DebtThrottle` then slows it.
"""

import asyncio
import logging
import math
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

import redis
from cachetools import LRUCache, TTLCache

from lorafleet_cluster.gateway.access.cache import RedisMonitor
from lorafleet_deployments.runtime.streams import CancelScope
from lorafleet_store.tenants.rate_limits import (
    CONCURRENCY_LEASE_S,
    RATE_QUOTAS,
    RedisRateLimiter,
    check_fits_quotas,
    has_rate_limits,
    raise_if_rate_limited,
)
from lorafleet_store.tenants.tenants import Tenant

logger = logging.getLogger(__name__)

T = TypeVar("T")

SETTLE_PERIOD_S = 1
REQUESTS, TOKENS, _ = RATE_QUOTAS


class InFlightCounter:
    """Counts each tenant's open calls."""

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()

    @contextmanager
    def track(self, tenant: str) -> Iterator[int]:
        """Count one call during the block. Yield how many the tenant has, including this one."""
        self._open[tenant] += 1
        try:
            yield self._open[tenant]
        finally:
            self._open[tenant] -= 1
            if not self._open[tenant]:
                del self._open[tenant]


class ThrottledError(Exception):
    """An answer's gate has closed. It may go on when the gate opens again."""


class RunGate:
    """Says whether one answer may run."""

    def __init__(self) -> None:
        self.opened = asyncio.Event()
        self._step: CancelScope | None = None

    def close(self) -> None:
        self.opened.clear()
        if self._step:
            self._step.cancel()

    async def while_open(self, step: Awaitable[T]) -> T:
        """Await a step, or cancel it and raise ThrottledError if the gate is or becomes closed.

        The step is not left to finish, since an answer may wait in a queue for long.
        """
        try:
            async with CancelScope() as scope:
                self._step = scope
                if not self.opened.is_set():
                    scope.cancel()
                return await step
            raise ThrottledError
        finally:
            self._step = None


class DebtThrottle:
    """While it is on, holds a tenant to one running answer on this gateway: its oldest."""

    def __init__(self) -> None:
        self._is_on = False
        self._gates: dict[RunGate, None] = {}  # oldest first

    def set(self, is_on: bool) -> None:
        if is_on == self._is_on:
            return
        self._is_on = is_on
        for gate in list(self._gates)[1:]:
            if is_on:
                gate.close()
            else:
                gate.opened.set()

    @contextmanager
    def gate(self) -> Iterator[RunGate]:
        """Yield a gate for one answer. When the block ends, the oldest remaining gate opens."""
        gate = RunGate()
        if not (self._is_on and self._gates):
            gate.opened.set()
        self._gates[gate] = None
        try:
            yield gate
        finally:
            del self._gates[gate]
            if self._gates:
                next(iter(self._gates)).opened.set()


class LocalQuotas:
    """Leaky buckets for this gateway's equal part of each quota, used while Redis is down."""

    def __init__(self, num_gateways: int) -> None:
        self._num_gateways = num_gateways
        # By tenant and quota, when the bucket will be empty. A full one holds 60 s.
        self._empty_at: LRUCache[tuple[str, str], float] = LRUCache(100_000)

    def admit(self, tenant: Tenant, prompt_tokens: int, num_running: int, charge: bool) -> None:
        """Raise if a request is over a quota. Otherwise count it, if `charge` is set."""
        check_fits_quotas(tenant, prompt_tokens)
        most = tenant.quotas.concurrent_requests
        is_full = most is not None and num_running >= math.ceil(most / self._num_gateways)
        waits = [self._wait_s(tenant, REQUESTS, 1), self._wait_s(tenant, TOKENS, prompt_tokens)]
        limit = "one gateway's share, while Redis is down, of its quota"
        raise_if_rate_limited(tenant, [*waits, float(is_full)], limit)
        if charge:
            self._charge(tenant, REQUESTS, 1)
            self._charge(tenant, TOKENS, prompt_tokens)

    def settle(self, tenant: Tenant, output_tokens: int) -> bool:
        """Charge output tokens, and return whether the tenant is now in debt."""
        self._charge(tenant, TOKENS, output_tokens)
        return tenant.quotas.tokens_per_minute == 0 or self._level_s(tenant, TOKENS) > 60

    def _wait_s(self, tenant: Tenant, quota: str, amount: int) -> float:
        """Return the wait until an amount fits. More than a bucketful fits an empty bucket."""
        if not (cost_s := self._cost_s(tenant, quota, amount)):
            return 0
        return max(self._level_s(tenant, quota) + min(cost_s, 60) - 60, 0)

    def _charge(self, tenant: Tenant, quota: str, amount: int) -> None:
        level_s = self._level_s(tenant, quota) + self._cost_s(tenant, quota, amount)
        self._empty_at[tenant.name, quota] = monotonic() + level_s

    def _level_s(self, tenant: Tenant, quota: str) -> float:
        return max(self._empty_at.get((tenant.name, quota), -math.inf) - monotonic(), 0)

    def _cost_s(self, tenant: Tenant, quota: str, amount: int) -> float:
        limit: int | None = getattr(tenant.quotas, quota)
        return 60 * amount * self._num_gateways / limit if limit else 0


@dataclass(eq=False)
class QuotaClaim:
    """One running request's claim on its tenant's quotas."""

    tenant: Tenant
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    unsettled_tokens: int = 0  # generated, and not yet charged
    renewal: asyncio.Task[None] | None = None  # the latest
    throttle: DebtThrottle = field(default_factory=DebtThrottle)  # its tenant's, once it is open

    def take_tokens(self) -> int:
        tokens, self.unsettled_tokens = self.unsettled_tokens, 0
        return tokens


class RateLimiter:
    """Admits requests against their tenants' quotas, and renews their claims while they run.

    A tenant with no rate limit costs no Redis call.
    """

    def __init__(
        self,
        redis_limiter: RedisRateLimiter,
        local_quotas: LocalQuotas,
        monitor: RedisMonitor,
        get_tenant: Callable[[str], Awaitable[Tenant]],
    ) -> None:
        """`get_tenant` returns a tenant's current quotas, which hold for running requests too."""
        self._redis_limiter = redis_limiter
        self._local_quotas = local_quotas
        self._monitor = monitor
        self._get_tenant = get_tenant
        self._open: dict[str, set[QuotaClaim]] = {}  # by tenant
        self._throttles: dict[str, DebtThrottle] = {}  # of the same tenants
        self._last_admitted: set[str] = set()  # those of them whose latest claim was let in
        self._is_stopping = False
        # Claims that ended while Redis was down. There they would hold a place until they lapsed.
        self._unreleased: TTLCache[QuotaClaim, None] = TTLCache(100_000, ttl=CONCURRENCY_LEASE_S)

    async def check(self, tenant: Tenant) -> None:
        """Reject early what `claim` would, without charging. A busy tenant with room skips this."""
        if has_rate_limits(tenant) and tenant.name not in self._last_admitted:
            # Shielded, because redis-py can swallow a cancellation.
            await asyncio.shield(self._admit(tenant, None, prompt_tokens=1))

    @asynccontextmanager
    async def claim(self, tenant: Tenant, prompt_tokens: int) -> AsyncIterator[QuotaClaim]:
        """Charge a request and its prompt, or reject it, and hold its place during the block.

        The place is released before the block is left, so the caller's next request finds room.
        """
        claim, admitting = QuotaClaim(tenant), None
        try:
            if has_rate_limits(tenant):
                admitting = asyncio.create_task(self._admit(tenant, claim, prompt_tokens))
                await asyncio.shield(admitting)
            self._add(claim)
            self._last_admitted.add(tenant.name)
            claim.throttle.set(False)  # a tenant in debt would have been refused
            yield claim
        finally:
            if admitting or has_rate_limits(claim.tenant):
                await asyncio.shield(self._release(claim, admitting))
            else:
                self._remove(claim)

    async def settle(self) -> None:
        """Renew open requests' claims, even lapsed ones, and charge their tokens so far."""
        releases = [self._settle(each.tenant, [], each) for each in list(self._unreleased)]
        await asyncio.gather(*releases, *map(self._renew, list(self._open)))

    async def settle_forever(self) -> None:
        while True:
            await asyncio.sleep(SETTLE_PERIOD_S)
            await self.settle()

    def stop_throttling(self) -> None:
        """Let every answer run from now on, or a stopping gateway would cut some off."""
        self._is_stopping = True
        for throttle in self._throttles.values():
            throttle.set(False)

    async def _admit(self, tenant: Tenant, claim: QuotaClaim | None, prompt_tokens: int) -> None:
        """Raise if a request is over a quota. Charge it only if it has a claim."""

        async def in_redis() -> None:
            await self._redis_limiter.admit(tenant, claim.id if claim else "", prompt_tokens)

        def locally() -> None:
            num_running = len(self._open.get(tenant.name, ()))
            self._local_quotas.admit(tenant, prompt_tokens, num_running, charge=bool(claim))
            if claim:
                self._add(claim)  # before the next one is counted

        await self._monitor.with_fallback(in_redis, locally)

    async def _renew(self, name: str) -> None:
        with suppress(redis.RedisError):  # then nothing can be renewed
            tenant = await self._get_tenant(name)
            claims = list(self._open.get(name, ()))
            renewal = asyncio.create_task(self._settle(tenant, claims))
            for claim in claims:
                claim.tenant, claim.renewal = tenant, renewal
            await renewal

    async def _release(self, claim: QuotaClaim, admitting: asyncio.Task[None] | None) -> None:
        if admitting:
            await asyncio.wait([admitting])  # a caller may leave before Redis has answered
            if admitting.exception():
                self._last_admitted.discard(claim.tenant.name)
                return
        self._remove(claim)
        if claim.renewal:
            await asyncio.wait([claim.renewal])  # or it could bring the claim back
        await self._settle(claim.tenant, [claim], ended=claim)

    async def _settle(
        self, tenant: Tenant, claims: Collection[QuotaClaim], ended: QuotaClaim | None = None
    ) -> None:
        """Charge and renew these claims, release `ended`, and throttle a tenant in debt."""
        tokens, running = sum(claim.take_tokens() for claim in claims), [c.id for c in claims]

        async def in_redis() -> bool:
            ended_id = ended.id if ended else ""
            is_in_debt = await self._redis_limiter.settle(tenant, tokens, running, ended_id)
            if ended:
                self._unreleased.pop(ended, None)
            return is_in_debt

        def locally() -> bool:
            return self._local_quotas.settle(tenant, tokens)

        if ended:
            self._unreleased.setdefault(ended)
        is_in_debt = False
        if ended or has_rate_limits(tenant):
            try:
                is_in_debt = await self._monitor.with_fallback(in_redis, locally)
            except redis.RedisError as error:
                logger.warning("Could not count requests against their quotas: %s", error)
                return
        # Not at a release, since its claim may know only the quotas of a while ago.
        if not ended and (throttle := self._throttles.get(tenant.name)):
            throttle.set(is_in_debt and not self._is_stopping)

    def _add(self, claim: QuotaClaim) -> None:
        self._open.setdefault(claim.tenant.name, set()).add(claim)
        claim.throttle = self._throttles.setdefault(claim.tenant.name, claim.throttle)

    def _remove(self, claim: QuotaClaim) -> None:
        claims = self._open.get(claim.tenant.name, set())
        claims.discard(claim)
        if not claims:
            self._open.pop(claim.tenant.name, None)
            self._throttles.pop(claim.tenant.name, None)
            self._last_admitted.discard(claim.tenant.name)
