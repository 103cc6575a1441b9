"""Admission: claims a request's share of its tenant's quotas, and bills what it is given."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from lorafleet_cluster.gateway.access.metering import Meter
from lorafleet_cluster.gateway.access.rate_limits import QuotaClaim, RateLimiter
from lorafleet_cluster.gateway.access.resolver import ResolvedModel
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.tenants.tenants import Tenant
from lorafleet_store.tenants.usage import UsageCounts, UsageKey, hour_of


class RequestUsage:
    """Bills one request: a stream as it goes, and a whole reply at its end, unless it fails."""

    def __init__(
        self, meter: Meter, claim: QuotaClaim, model: ResolvedModel, is_streamed: bool
    ) -> None:
        self.unbilled: UsageCounts = Counter()
        self.throttle = claim.throttle
        self._meter = meter
        self._claim = claim
        self._model = model
        self._is_streamed = is_streamed
        self._is_counted = False

    def spend(self, output_tokens: int) -> None:
        """Charges tokens to the rate limit, which counts all that were made, read or not."""
        self._claim.unsettled_tokens += output_tokens

    def count(self, prompt_tokens: int, output_tokens: int) -> None:
        """Adds tokens that the caller gets to the bill."""
        requests, self._is_counted = int(not self._is_counted), True
        self.unbilled.update(
            requests=requests, prompt_tokens=prompt_tokens, output_tokens=output_tokens
        )
        if self._is_streamed:
            self.bill()

    def bill(self) -> None:
        model, hour = self._model, hour_of(datetime.now(UTC))
        if self.unbilled:
            account = UsageKey(hour, self._claim.tenant.name, model.base.id, *model.billed_as)
            self._meter.add(account, self.unbilled)
            self.unbilled.clear()


class Admission:
    def __init__(self, limiter: RateLimiter, meter: Meter, blob_leases: BlobLeases) -> None:
        self._limiter = limiter
        self._meter = meter
        self._blob_leases = blob_leases

    async def check(self, tenant: Tenant) -> None:
        """Refuses a tenant that is over a quota, without claiming anything."""
        await self._limiter.check(tenant)

    @asynccontextmanager
    async def admit(
        self, tenant: Tenant, model: ResolvedModel, prompt_tokens: int, is_streamed: bool
    ) -> AsyncIterator[RequestUsage]:
        """Holds the request's quotas and its adapter's blobs, and bills it as the block ends."""
        # Its adapter may be deleted before a replica has fetched it.
        with self._blob_leases.lease(tenant.name, model.content.parts if model.content else ()):
            async with self._limiter.claim(tenant, prompt_tokens) as claim:
                usage = RequestUsage(self._meter, claim, model, is_streamed)
                try:
                    yield usage
                except Exception:  # which a caller's leaving is not
                    usage.unbilled.clear()
                    raise
                finally:
                    usage.bill()
