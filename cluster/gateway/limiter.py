"""This gateway's claims on its tenants' quotas. A tenant with no such quota costs no Redis call."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import redis

from adapter_store.rates import Rates, is_limited
from adapter_store.tenants import Tenant

logger = logging.getLogger(__name__)

PERIOD_S = 1


@dataclass(eq=False)
class Claim:
    tenant: Tenant
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    unsettled_tokens: int = 0

    def take_tokens(self) -> int:
        tokens, self.unsettled_tokens = self.unsettled_tokens, 0
        return tokens


class Limiter:
    def __init__(self, rates: Rates) -> None:
        self._rates = rates
        self._open: dict[Claim, None] = {}  # oldest first

    @asynccontextmanager
    async def claim(self, tenant: Tenant, prompt_tokens: int) -> AsyncIterator[Claim]:
        """The claim has ended when this returns, so the caller's next request finds room."""
        claim = Claim(tenant)
        if not is_limited(tenant):
            yield claim
            return
        admitting = asyncio.create_task(self._rates.admit(tenant, claim.id, prompt_tokens))
        try:
            await asyncio.shield(admitting)
            self._open[claim] = None
            yield claim
        finally:
            self._open.pop(claim, None)
            await asyncio.shield(self._end(claim, admitting))

    async def settle(self) -> None:
        """Renews open requests' claims, and counts their tokens so far."""
        by_tenant: dict[str, list[Claim]] = {}
        for claim in self._open:
            by_tenant.setdefault(claim.tenant.name, []).append(claim)
        await asyncio.gather(*(self._settle(claims) for claims in by_tenant.values()))

    async def keep_settling(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            await self.settle()

    async def _end(self, claim: Claim, admitting: asyncio.Task[None]) -> None:
        await asyncio.wait([admitting])  # a caller may leave before Redis has answered
        if not admitting.exception():
            await self._settle([claim], ended=claim.id)

    async def _settle(self, claims: list[Claim], ended: str = "") -> None:
        tokens, running = sum(claim.take_tokens() for claim in claims), [c.id for c in claims]
        try:
            await self._rates.settle(claims[-1].tenant, tokens, running, ended)
        except redis.RedisError as error:
            logger.warning("Could not count requests against their quotas: %s", error)
