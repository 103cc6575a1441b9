"""This gateway's claims on its tenants' quotas. A tenant with no such quota costs no Redis call."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import redis
from cachetools import TTLCache

from lorafleet_cluster.gateway.lookup.contact import Contact
from lorafleet_cluster.gateway.quotas.brake import Brake
from lorafleet_cluster.gateway.quotas.shares import Shares
from lorafleet_store.rates import CLAIM_S, Rates, is_limited
from lorafleet_store.tenants import Tenant

logger = logging.getLogger(__name__)

PERIOD_S = 1


@dataclass(eq=False)
class Claim:
    tenant: Tenant
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    unsettled_tokens: int = 0
    renewal: asyncio.Task[None] | None = None  # the latest
    brake: Brake = field(default_factory=Brake)  # its tenant's, once it is open

    def take_tokens(self) -> int:
        tokens, self.unsettled_tokens = self.unsettled_tokens, 0
        return tokens


class Limiter:
    def __init__(
        self,
        rates: Rates,
        shares: Shares,
        contact: Contact,
        current: Callable[[str], Awaitable[Tenant]],
    ) -> None:
        """`current` gives a tenant with today's quotas, which hold for running requests too."""
        self._rates = rates
        self._shares = shares
        self._contact = contact
        self._current = current
        self._open: dict[str, set[Claim]] = {}  # by tenant
        self._brakes: dict[str, Brake] = {}  # of the same tenants
        self._is_stopping = False
        self._last_admitted: set[str] = set()  # those of them whose latest claim was let in
        # Ended while Redis was away, where they would hold a place until they lapsed.
        self._untold: TTLCache[Claim, None] = TTLCache(100_000, ttl=CLAIM_S)

    async def check(self, tenant: Tenant) -> None:
        """Refuses early what `claim` would, and takes nothing. A busy tenant with room skips it."""
        if is_limited(tenant) and tenant.name not in self._last_admitted:
            # Shielded, because redis-py can swallow a cancellation.
            await asyncio.shield(self._admit(tenant, None, prompt_tokens=1))

    @asynccontextmanager
    async def claim(self, tenant: Tenant, prompt_tokens: int) -> AsyncIterator[Claim]:
        """The claim has ended when this returns, so the caller's next request finds room."""
        claim, admitting = Claim(tenant), None
        try:
            if is_limited(tenant):
                admitting = asyncio.create_task(self._admit(tenant, claim, prompt_tokens))
                await asyncio.shield(admitting)
            self._add(claim)
            self._last_admitted.add(tenant.name)
            claim.brake.set(False)  # a tenant in debt would have been refused
            yield claim
        finally:
            if admitting or is_limited(claim.tenant):
                await asyncio.shield(self._end(claim, admitting))
            else:
                self._remove(claim)

    async def settle(self) -> None:
        """Renews open requests' claims, even lapsed ones, and counts their tokens so far."""
        endings = [self._settle(each.tenant, [], each) for each in list(self._untold)]
        await asyncio.gather(*endings, *map(self._renew, list(self._open)))

    async def keep_settling(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            await self.settle()

    def release_brakes(self) -> None:
        """For good, as the gateway is stopping and would cut off the answers that it held back."""
        self._is_stopping = True
        for brake in self._brakes.values():
            brake.set(False)

    async def _admit(self, tenant: Tenant, claim: Claim | None, prompt_tokens: int) -> None:
        def admit_alone() -> None:
            num_running = len(self._open.get(tenant.name, ()))
            self._shares.admit(tenant, prompt_tokens, num_running, counts=bool(claim))
            if claim:
                self._add(claim)  # before the next one is counted

        name = claim.id if claim else ""
        await self._contact.ask(lambda: self._rates.admit(tenant, name, prompt_tokens), admit_alone)

    async def _renew(self, name: str) -> None:
        with suppress(redis.RedisError):  # then nothing can be renewed
            tenant = await self._current(name)
            claims = list(self._open.get(name, ()))
            renewal = asyncio.create_task(self._settle(tenant, claims))
            for claim in claims:
                claim.tenant, claim.renewal = tenant, renewal
            await renewal

    async def _end(self, claim: Claim, admitting: asyncio.Task[None] | None) -> None:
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
        self, tenant: Tenant, claims: Collection[Claim], ended: Claim | None = None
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
            is_in_debt = bool(ended or is_limited(tenant)) and await self._contact.ask(
                tell_redis, lambda: self._shares.settle(tenant, tokens)
            )
        except redis.RedisError as error:
            logger.warning("Could not count requests against their quotas: %s", error)
            return
        # Not at an ending, whose claim may know only the quotas of a while ago.
        if not ended and (brake := self._brakes.get(tenant.name)):
            brake.set(is_in_debt and not self._is_stopping)

    def _add(self, claim: Claim) -> None:
        self._open.setdefault(claim.tenant.name, set()).add(claim)
        claim.brake = self._brakes.setdefault(claim.tenant.name, claim.brake)

    def _remove(self, claim: Claim) -> None:
        claims = self._open.get(claim.tenant.name, set())
        claims.discard(claim)
        if not claims:
            self._open.pop(claim.tenant.name, None)
            self._brakes.pop(claim.tenant.name, None)
            self._last_admitted.discard(claim.tenant.name)
