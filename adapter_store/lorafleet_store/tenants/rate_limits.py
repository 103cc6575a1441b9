"""Rate limits that all gateways share: requests, tokens, concurrency and distinct mixes.

tenant:T:rate:QUOTA    hash: a leaky bucket's amount and time. It leaks QUOTA / 60 a second
tenant:T:running       sorted set: request -> when its lease expires, unless it is renewed
tenant:T:mixes         sorted set: digest -> when it stops counting as in use

Batch jobs' rows are counted apart, under `tenant:T:background:`. They have the same limits, and
can never use up what a tenant's interactive requests need.
"""

import math
from collections.abc import Callable, Collection, Sequence

from lorafleet.errors import QuotaExceededError
from lorafleet_store.database import NOW, Database, tenant_key
from lorafleet_store.tenants.tenants import Tenant

CONCURRENCY_LEASE_S = 10
MIX_WINDOW_S = 60
RATE_QUOTAS = ("requests_per_minute", "tokens_per_minute", "concurrent_requests")

# A quota that is unlimited comes as an empty string, and so is nil.
PRELUDE = f"""{NOW}
local requests, tokens, running = KEYS[1], KEYS[2], KEYS[3]
local limits = {{[requests] = tonumber(ARGV[1]), [tokens] = tonumber(ARGV[2])}}
local max_running, num_tokens = tonumber(ARGV[3]), tonumber(ARGV[4])

local function used(bucket)
    local amount, since = unpack(redis.call('HMGET', bucket, 'amount', 'since'))
    return math.max((amount or 0) - (now - (since or now)) * limits[bucket] / 60, 0)
end
local function spend(bucket, amount)
    if (limits[bucket] or 0) == 0 or amount == 0 then return end
    amount = used(bucket) + amount
    redis.call('HSET', bucket, 'amount', amount, 'since', now)
    redis.call('EXPIRE', bucket, math.ceil(amount * 60 / limits[bucket]))
end
local function lease(request)
    redis.call('ZADD', running, now + {CONCURRENCY_LEASE_S}, request)
    redis.call('EXPIRE', running, {CONCURRENCY_LEASE_S})
end
"""
# Returns the milliseconds until each quota has room. If all have it, a request with an id counts.
ADMIT = f"""{PRELUDE}
local function wait(bucket, amount)
    if not limits[bucket] then return 0 end
    return math.ceil(math.max(used(bucket) + amount - limits[bucket], 0) * 60000 / limits[bucket])
end
local is_full = max_running and redis.call('ZCOUNT', running, now, '+inf') >= max_running
local waits = {{wait(requests, 1), wait(tokens, num_tokens), is_full and 1000 or 0}}
if math.max(unpack(waits)) == 0 and ARGV[5] ~= '' then
    spend(requests, 1)
    spend(tokens, num_tokens)
    if max_running then
        redis.call('ZREMRANGEBYSCORE', running, 0, now)
        lease(ARGV[5])
    end
end
return waits
"""
# Returns whether the tenant is in debt.
SETTLE = f"""{PRELUDE}
spend(tokens, num_tokens)
for request in string.gmatch(ARGV[5], '%S+') do
    if max_running then lease(request) end
end
redis.call('ZREM', running, ARGV[6])
if limits[tokens] and (limits[tokens] == 0 or used(tokens) > limits[tokens]) then return 1 end
return 0
"""
# Returns 0, or the seconds until there is room. Redis's clock is the one that all gateways share.
ADMIT_MIX = """
local digest, limit, window_s = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local now = tonumber(redis.call('TIME')[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
if not redis.call('ZSCORE', KEYS[1], digest) and redis.call('ZCARD', KEYS[1]) >= limit then
    return redis.call('ZRANGE', KEYS[1], -limit, -limit, 'WITHSCORES')[2] - now
end
redis.call('ZADD', KEYS[1], now + window_s, digest)
redis.call('EXPIRE', KEYS[1], window_s)
return 0
"""


def has_rate_limits(tenant: Tenant) -> bool:
    return any(getattr(tenant.quotas, name) is not None for name in RATE_QUOTAS)


class RedisRateLimiter:
    """Enforces `RATE_QUOTAS` atomically, for all gateways together."""

    def __init__(self, database: Database, is_background: bool = False) -> None:
        self._key = _key_maker(is_background)
        self._admit = database.register_script(ADMIT)
        self._settle = database.register_script(SETTLE)

    async def admit(self, tenant: Tenant, request: str, prompt_tokens: int) -> None:
        """Counts a request and its prompt, or rejects it. An empty id only checks."""
        check_fits_quotas(tenant, prompt_tokens)
        arguments = [*_script_limits(tenant), prompt_tokens, request]
        waits = await self._admit(self._script_keys(tenant), arguments)
        raise_if_rate_limited(tenant, [wait_ms / 1000 for wait_ms in waits])

    async def settle(
        self, tenant: Tenant, output_tokens: int, running: Collection[str] = (), ended: str = ""
    ) -> bool:
        """Counts output tokens, renews the leases of `running`, and releases that of `ended`.

        Returns whether the tenant is in debt: past its token quota, which later requests wait out.
        """
        arguments = [*_script_limits(tenant), output_tokens, " ".join(running), ended]
        return bool(await self._settle(self._script_keys(tenant), arguments))

    def _script_keys(self, tenant: Tenant) -> list[str]:
        buckets = [self._key(tenant.name, "rate", name) for name in RATE_QUOTAS[:2]]
        return [*buckets, self._key(tenant.name, "running")]


class MixLimiter:
    """Limits the distinct mixes in use. Each costs replicas as much as a stored adapter does."""

    def __init__(self, database: Database, is_background: bool = False) -> None:
        self._key = _key_maker(is_background)
        self._admit = database.register_script(ADMIT_MIX)

    async def claim(self, tenant: str, digest: str, limit: int) -> None:
        """Counts a mix as in use for the next `MIX_WINDOW_S`, or rejects it."""
        remedy = "store the mix with `lorafleet merge`"
        if not limit:
            raise QuotaExceededError(
                f"This tenant's max_mixes is 0. To use it, {remedy}.", quota="max_mixes"
            )
        wait_s = await self._admit([self._key(tenant, "mixes")], [digest, limit, MIX_WINDOW_S])
        if wait_s:
            raise QuotaExceededError(
                f"This tenant has used {limit} different mixes in the last {MIX_WINDOW_S} s, "
                f"which is its max_mixes. Use one of those, try again in {wait_s} s, or "
                f"{remedy}.",
                quota="max_mixes",
                retry_after=wait_s,
            )


def raise_if_rate_limited(
    tenant: Tenant, waits_s: Sequence[float], limit: str = "its quota"
) -> None:
    """Raises for the quota with the longest wait, given a wait for each of `RATE_QUOTAS`."""
    wait_s, name = max(zip(waits_s, RATE_QUOTAS, strict=True))
    if wait_s:
        raise QuotaExceededError(
            f"This tenant has reached {limit} `{name}` of {getattr(tenant.quotas, name):,}. "
            f"Try again in {math.ceil(wait_s)} s.",
            quota=name,
            retry_after=wait_s,
        )


def check_fits_quotas(tenant: Tenant, prompt_tokens: int) -> None:
    """Rejects a request that exceeds a quota by itself, so that no wait would admit it."""
    for name, need in zip(RATE_QUOTAS, (1, prompt_tokens, 1), strict=True):
        if (limit := getattr(tenant.quotas, name)) is not None and need > limit:
            raise QuotaExceededError(
                f"This request needs {need:,} of the quota `{name}`, which is {limit:,}, so "
                "waiting will not help. Ask the operator for more.",
                quota=name,
            )


def _key_maker(is_background: bool) -> Callable[..., str]:
    lane = ["background"] if is_background else []
    return lambda tenant, *parts: tenant_key(tenant, *lane, *parts)


def _script_limits(tenant: Tenant) -> list[int | str]:
    return [
        "" if (limit := getattr(tenant.quotas, name)) is None else limit for name in RATE_QUOTAS
    ]
