"""One gateway's share of each quota, which it counts by itself while Redis is away."""

import math
from time import monotonic

from cachetools import LRUCache

from lorafleet_store.rates import RATES, check_fit, refuse_if_waiting
from lorafleet_store.tenants import Tenant

REQUESTS, TOKENS, _ = RATES


class Shares:
    def __init__(self, num_gateways: int) -> None:
        self._num_gateways = num_gateways
        # By tenant and quota: when all that has been spent will have drained away.
        self._empty_at: LRUCache[tuple[str, str], float] = LRUCache(100_000)

    def admit(self, tenant: Tenant, prompt_tokens: int, num_running: int, counts: bool) -> None:
        check_fit(tenant, prompt_tokens)
        most = tenant.quotas.concurrent_requests
        is_full = most is not None and num_running >= math.ceil(most / self._num_gateways)
        waits = [self._wait(tenant, REQUESTS, 1), self._wait(tenant, TOKENS, prompt_tokens)]
        limit = "what one gateway may grant without Redis of its quota"
        refuse_if_waiting(tenant, [*waits, float(is_full)], limit)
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
