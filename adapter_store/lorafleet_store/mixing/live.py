"""The mixes that a tenant has used lately. Each costs replicas as much as a stored adapter does.

tenant:T:mixes    sorted set: digest -> when it stops being live
"""

from lorafleet.errors import QuotaExceededError
from lorafleet_store.database import Database, key

LIVE_S = 60

# Gives 0, or the seconds until there is room. Redis's clock is the one that all gateways share.
CLAIM = """
local digest, limit, live_s = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local now = tonumber(redis.call('TIME')[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
if not redis.call('ZSCORE', KEYS[1], digest) and redis.call('ZCARD', KEYS[1]) >= limit then
    return redis.call('ZRANGE', KEYS[1], -limit, -limit, 'WITHSCORES')[2] - now
end
redis.call('ZADD', KEYS[1], now + live_s, digest)
redis.call('EXPIRE', KEYS[1], live_s)
return 0
"""


class LiveMixes:
    def __init__(self, database: Database) -> None:
        self._claim = database.register_script(CLAIM)

    async def claim(self, tenant: str, digest: str, limit: int) -> None:
        remedy = "store the mix with `lorafleet merge`"
        if not limit:
            raise QuotaExceededError(
                f"This tenant's max_mixes is 0. To use it, {remedy}.", quota="max_mixes"
            )
        if wait_s := await self._claim([key("tenant", tenant, "mixes")], [digest, limit, LIVE_S]):
            raise QuotaExceededError(
                f"This tenant has used {limit} different mixes in the last {LIVE_S} s, which is "
                f"its max_mixes. Use one of those, try again in {wait_s} s, or {remedy}.",
                quota="max_mixes",
                retry_after=wait_s,
            )
