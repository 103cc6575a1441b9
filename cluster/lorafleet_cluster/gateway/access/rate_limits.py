"""Enforces tenants' rate limits and concurrency quotas on this gateway."""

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
from lorafleet_store.tenants.rate_limits import (
    CONCURRENCY_LEASE_S,
    RATE_QUOTAS,
    RedisRateLimiter,
    check_fits_quotas,
    has_rate_limits,
    raise_if_rate_limited,
)
from lorafleet_store.tenants.tenants import Tenant

# Counts what each tenant has open.


class InFlightCounter:
    def __init__(self) -> None:
        self._open: Counter[str] = Counter()

    @contextmanager
    def track(self, tenant: str) -> Iterator[int]:
        """Gives how many the tenant has, with this one."""
        self._open[tenant] += 1
        try:
            yield self._open[tenant]
        finally:
            self._open[tenant] -= 1
            if not self._open[tenant]:
                del self._open[tenant]


# Holds a tenant that is in debt to one running answer on this gateway, which is its oldest.


T = TypeVar("T")


class ThrottledError(Exception):
    """The answer may not run for now."""


class RunGate:
    """One answer's leave to run."""

    def __init__(self) -> None:
        self.opened = asyncio.Event()
        self._waiting: asyncio.Timeout | None = None

    def withdraw(self) -> None:
        self.opened.clear()
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)

    async def while_open(self, step: Awaitable[T]) -> T:
        """A withdrawal cancels the step, since an answer may be in a queue for long."""
        try:
            async with asyncio.timeout(None if self.opened.is_set() else 0) as waiting:
                self._waiting = waiting
                return await step
        except TimeoutError:
            if waiting.expired():
                raise ThrottledError from None
            raise
        finally:
            self._waiting = None


class DebtThrottle:
    def __init__(self) -> None:
        self._is_on = False
        self._leaves: dict[RunGate, None] = {}  # oldest first

    def set(self, is_on: bool) -> None:
        if is_on == self._is_on:
            return
        self._is_on = is_on
        for gate in list(self._leaves)[1:]:
            if is_on:
                gate.withdraw()
            else:
                gate.opened.set()

    @contextmanager
    def gate(self) -> Iterator[RunGate]:
        gate = RunGate()
        if not (self._is_on and self._leaves):
            gate.opened.set()
        self._leaves[gate] = None
        try:
            yield gate
        finally:
            del self._leaves[gate]
            if self._leaves:
                next(iter(self._leaves)).opened.set()


# One gateway's share of each quota, which it counts by itself while Redis is away.


REQUESTS, TOKENS, _ = RATE_QUOTAS


class LocalQuotas:
    def __init__(self, num_gateways: int) -> None:
        self._num_gateways = num_gateways
        # By tenant and quota: when all that has been spent will have drained away.
        self._empty_at: LRUCache[tuple[str, str], float] = LRUCache(100_000)

    def admit(self, tenant: Tenant, prompt_tokens: int, num_running: int, counts: bool) -> None:
        check_fits_quotas(tenant, prompt_tokens)
        most = tenant.quotas.concurrent_requests
        is_full = most is not None and num_running >= math.ceil(most / self._num_gateways)
        waits = [self._wait(tenant, REQUESTS, 1), self._wait(tenant, TOKENS, prompt_tokens)]
        limit = "what one gateway may grant without Redis of its quota"
        raise_if_rate_limited(tenant, [*waits, float(is_full)], limit)
        if counts:
            self._spend(tenant, REQUESTS, 1)
            self._spend(tenant, TOKENS, prompt_tokens)

    def settle(self, tenant: Tenant, output_tokens: int) -> bool:
        """Whether it is in debt."""
        self._spend(tenant, TOKENS, output_tokens)
        return tenant.quotas.tokens_per_minute == 0 or self._owed_s(tenant, TOKENS) > 60

    def _wait(self, tenant: Tenant, quota: str, amount: int) -> float:
        """What is too much for a whole minute's share still passes when nothing is owed."""
        if not (needed_s := self._seconds_for(tenant, quota, amount)):
            return 0
        return max(self._owed_s(tenant, quota) + min(needed_s, 60) - 60, 0)

    def _spend(self, tenant: Tenant, quota: str, amount: int) -> None:
        owed_s = self._owed_s(tenant, quota) + self._seconds_for(tenant, quota, amount)
        self._empty_at[tenant.name, quota] = monotonic() + owed_s

    def _owed_s(self, tenant: Tenant, quota: str) -> float:
        return max(self._empty_at.get((tenant.name, quota), -math.inf) - monotonic(), 0)

    def _seconds_for(self, tenant: Tenant, quota: str, amount: int) -> float:
        limit: int | None = getattr(tenant.quotas, quota)
        return 60 * amount * self._num_gateways / limit if limit else 0


# This gateway's claims on its tenants' quotas. A tenant with no such quota costs no Redis call.


logger = logging.getLogger(__name__)

PERIOD_S = 1


@dataclass(eq=False)
class QuotaClaim:
    tenant: Tenant
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    unsettled_tokens: int = 0
    renewal: asyncio.Task[None] | None = None  # the latest
    throttle: DebtThrottle = field(default_factory=DebtThrottle)  # its tenant's, once it is open

    def take_tokens(self) -> int:
        tokens, self.unsettled_tokens = self.unsettled_tokens, 0
        return tokens


class RateLimiter:
    def __init__(
        self,
        rates: RedisRateLimiter,
        shares: LocalQuotas,
        monitor: RedisMonitor,
        current: Callable[[str], Awaitable[Tenant]],
    ) -> None:
        """`current` gives a tenant with today's quotas, which hold for running requests too."""
        self._rates = rates
        self._shares = shares
        self._monitor = monitor
        self._current = current
        self._open: dict[str, set[QuotaClaim]] = {}  # by tenant
        self._throttles: dict[str, DebtThrottle] = {}  # of the same tenants
        self._is_stopping = False
        self._last_admitted: set[str] = set()  # those of them whose latest claim was let in
        # Ended while Redis was away, where they would hold a place until they lapsed.
        self._untold: TTLCache[QuotaClaim, None] = TTLCache(100_000, ttl=CONCURRENCY_LEASE_S)

    async def check(self, tenant: Tenant) -> None:
        """Refuses early what `claim` would, and takes nothing. A busy tenant with room skips it."""
        if has_rate_limits(tenant) and tenant.name not in self._last_admitted:
            # Shielded, because redis-py can swallow a cancellation.
            await asyncio.shield(self._admit(tenant, None, prompt_tokens=1))

    @asynccontextmanager
    async def claim(self, tenant: Tenant, prompt_tokens: int) -> AsyncIterator[QuotaClaim]:
        """The claim has ended when this returns, so the caller's next request finds room."""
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
                await asyncio.shield(self._end(claim, admitting))
            else:
                self._remove(claim)

    async def settle(self) -> None:
        """Renews open requests' claims, even lapsed ones, and counts their tokens so far."""
        endings = [self._settle(each.tenant, [], each) for each in list(self._untold)]
        await asyncio.gather(*endings, *map(self._renew, list(self._open)))

    async def settle_forever(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            await self.settle()

    def stop_throttling(self) -> None:
        """For good, as the gateway is stopping and would cut off the answers that it held back."""
        self._is_stopping = True
        for throttle in self._throttles.values():
            throttle.set(False)

    async def _admit(self, tenant: Tenant, claim: QuotaClaim | None, prompt_tokens: int) -> None:
        def admit_alone() -> None:
            num_running = len(self._open.get(tenant.name, ()))
            self._shares.admit(tenant, prompt_tokens, num_running, counts=bool(claim))
            if claim:
                self._add(claim)  # before the next one is counted

        name = claim.id if claim else ""
        await self._monitor.with_fallback(
            lambda: self._rates.admit(tenant, name, prompt_tokens), admit_alone
        )

    async def _renew(self, name: str) -> None:
        with suppress(redis.RedisError):  # then nothing can be renewed
            tenant = await self._current(name)
            claims = list(self._open.get(name, ()))
            renewal = asyncio.create_task(self._settle(tenant, claims))
            for claim in claims:
                claim.tenant, claim.renewal = tenant, renewal
            await renewal

    async def _end(self, claim: QuotaClaim, admitting: asyncio.Task[None] | None) -> None:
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
        tokens, running = sum(claim.take_tokens() for claim in claims), [c.id for c in claims]

        async def tell_redis() -> bool:
            is_in_debt = await self._rates.settle(
                tenant, tokens, running, ended.id if ended else ""
            )
            if ended:
                self._untold.pop(ended, None)
            return is_in_debt

        if ended:
            self._untold.setdefault(ended)
        try:
            is_in_debt = bool(
                ended or has_rate_limits(tenant)
            ) and await self._monitor.with_fallback(
                tell_redis, lambda: self._shares.settle(tenant, tokens)
            )
        except redis.RedisError as error:
            logger.warning("Could not count requests against their quotas: %s", error)
            return
        # Not at an ending, whose claim may know only the quotas of a while ago.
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
