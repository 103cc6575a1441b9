"""Counts a tenant's requests and tokens against its quotas, for all gateways together.

tenant:T:rate:QUOTA    hash: how much was used, and when. It drains by a sixtieth a second
tenant:T:running       sorted set: request -> when its claim lapses, unless it is renewed
"""

import math
from collections.abc import Collection, Sequence

from lorafleet.errors import QuotaExceededError
from lorafleet_store.database import NOW, Database, key
from lorafleet_store.tenants import Tenant

CLAIM_S = 10
RATES = ("requests_per_minute", "tokens_per_minute", "concurrent_requests")

# A quota that is unlimited comes as an empty string, and so is nil.
PRELUDE = f"""{NOW}
local requests, tokens, running = KEYS[1], KEYS[2], KEYS[3]
local limits = {{[requests] = tonumber(ARGV[1]), [tokens] = tonumber(ARGV[2])}}
local most_running, num_tokens = tonumber(ARGV[3]), tonumber(ARGV[4])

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
local function claim(request)
    redis.call('ZADD', running, now + {CLAIM_S}, request)
    redis.call('EXPIRE', running, {CLAIM_S})
end
"""
# Gives the milliseconds until each quota has room. If all have it, a named request is counted.
ADMIT = f"""{PRELUDE}
local function wait(bucket, amount)
    if not limits[bucket] then return 0 end
    return math.ceil(math.max(used(bucket) + amount - limits[bucket], 0) * 60000 / limits[bucket])
end
local is_full = most_running and redis.call('ZCOUNT', running, now, '+inf') >= most_running
local waits = {{wait(requests, 1), wait(tokens, num_tokens), is_full and 1000 or 0}}
if math.max(unpack(waits)) == 0 and ARGV[5] ~= '' then
    spend(requests, 1)
    spend(tokens, num_tokens)
    if most_running then
        redis.call('ZREMRANGEBYSCORE', running, 0, now)
        claim(ARGV[5])
    end
end
return waits
"""
# Gives whether the tenant is in debt.
SETTLE = f"""{PRELUDE}
spend(tokens, num_tokens)
for request in string.gmatch(ARGV[5], '%S+') do
    if most_running then claim(request) end
end
redis.call('ZREM', running, ARGV[6])
if limits[tokens] and (limits[tokens] == 0 or used(tokens) > limits[tokens]) then return 1 end
return 0
"""


def is_limited(tenant: Tenant) -> bool:
    return any(getattr(tenant.quotas, name) is not None for name in RATES)


class Rates:
    def __init__(self, database: Database) -> None:
        self._admit = database.register_script(ADMIT)
        self._settle = database.register_script(SETTLE)

    async def admit(self, tenant: Tenant, request: str, prompt_tokens: int) -> None:
        """Counts a request and its prompt, or refuses it. One with no name is not counted."""
        check_fit(tenant, prompt_tokens)
        waits = await self._admit(_keys(tenant), [*_limits(tenant), prompt_tokens, request])
        refuse_if_waiting(tenant, [wait_ms / 1000 for wait_ms in waits])

    async def settle(
        self, tenant: Tenant, output_tokens: int, running: Collection[str] = (), ended: str = ""
    ) -> bool:
        """Whether it is in debt: tokens past the quota, which later requests wait out."""
        arguments = [*_limits(tenant), output_tokens, " ".join(running), ended]
        return bool(await self._settle(_keys(tenant), arguments))


def refuse_if_waiting(tenant: Tenant, waits_s: Sequence[float], limit: str = "its quota") -> None:
    """There is a wait for each of RATES."""
    wait_s, name = max(zip(waits_s, RATES, strict=True))
    if wait_s:
        raise QuotaExceededError(
            f"This tenant has reached {limit} `{name}` of {getattr(tenant.quotas, name):,}. "
            f"Try again in {math.ceil(wait_s)} s.",
            quota=name,
            retry_after=wait_s,
        )


def check_fit(tenant: Tenant, prompt_tokens: int) -> None:
    for name, need in zip(RATES, (1, prompt_tokens, 1), strict=True):
        if (limit := getattr(tenant.quotas, name)) is not None and need > limit:
            raise QuotaExceededError(
                f"This request needs {need:,} of the quota `{name}`, which is {limit:,}, so "
                "waiting will not help. Ask the operator for more.",
                quota=name,
            )


def _keys(tenant: Tenant) -> list[str]:
    buckets = [key("tenant", tenant.name, "rate", name) for name in RATES[:2]]
    return [*buckets, key("tenant", tenant.name, "running")]


def _limits(tenant: Tenant) -> list[int | str]:
    return ["" if (limit := getattr(tenant.quotas, name)) is None else limit for name in RATES]
