"""What gateways have served lately, for the console. It all expires, and holds no prompts.

tenant:T:activity:requests    sorted set of the last requests as JSON, by when they ended
tenant:T:activity:STEP        sorted set of each STEP seconds' counts as JSON, by when they began
activity:requests             the same, for all tenants
activity:STEP
"""

import json
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lorafleet_store.database import NOW, Database, redis_key, tenant_key
from lorafleet_store.names import DEFAULT_TENANT

REQUESTS_KEPT = 50
KEPT_S = 3600
STEPS_S = (5, 60)
STEPS_KEPT = 60

# A request may end after its tenant has, and must not bring the tenant's keys back.
ADD_BATCH = f"""
local owner = redis.call('GET', KEYS[1])
if not owner or cjson.decode(owner).state:find('^delet') then return end
{NOW}
for i, step in ipairs({{{", ".join(map(str, STEPS_S))}}}) do
    local name, start = KEYS[3 + i], math.floor(now / step) * step
    local stored = redis.call('ZRANGEBYSCORE', name, start, start)[1]
    local counts = stored and cjson.decode(stored) or {{start = start}}
    for counter, amount in pairs(cjson.decode(ARGV[1])) do
        counts[counter] = (counts[counter] or 0) + amount
    end
    if stored then redis.call('ZREM', name, stored) end
    redis.call('ZADD', name, start, cjson.encode(counts))
    redis.call('ZREMRANGEBYSCORE', name, '-inf', start - step * {STEPS_KEPT})
    redis.call('EXPIRE', name, step * {STEPS_KEPT})
end
if #ARGV == 1 then return end
for i = 2, 3 do
    redis.call('ZADD', KEYS[i], unpack(ARGV, 2))
    redis.call('ZREMRANGEBYRANK', KEYS[i], 0, -{REQUESTS_KEPT + 1})
    redis.call('EXPIRE', KEYS[i], {KEPT_S})
end
"""

ActivityEntry = dict[str, Any]  # with at least its `tenant`, and when it `ended` in Unix seconds


@dataclass(frozen=True)
class ActivityBatch:
    """One tenant's unsent activity at one gateway. It stays small however long it waits."""

    counts: Counter[str] = field(default_factory=Counter)
    requests: deque[ActivityEntry] = field(default_factory=lambda: deque(maxlen=REQUESTS_KEPT))


class Activity:
    """Stores and reads recent activity. A tenant of None means all tenants."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._add = database.register_script(ADD_BATCH)

    async def add(self, batches: Mapping[str, ActivityBatch]) -> None:
        """Adds a gateway's batches, which are keyed by tenant."""
        total: Counter[str] = Counter()
        async with self._database.pipeline(transaction=False) as pipe:
            for tenant, batch in batches.items():
                total.update(batch.counts)
                scored = [part for r in batch.requests for part in (r["ended"], json.dumps(r))]
                await self._add(_script_keys(tenant), [json.dumps(batch.counts), *scored], pipe)
            await self._add(_script_keys(None), [json.dumps(total)], pipe)
            await pipe.execute()

    async def requests(self, tenant: str | None) -> list[ActivityEntry]:
        """Returns the latest requests, the last to end first."""
        now, _ = await self._database.time()
        stored = await self._database.zrevrangebyscore(_key(tenant), "+inf", now - KEPT_S)
        return list(map(json.loads, stored))

    async def steps(self, tenant: str | None, step_s: int) -> tuple[float, dict[int, Counter[str]]]:
        """Returns the time now, and each step's counts by its start. The last is not over yet."""
        seconds, microseconds = await self._database.time()
        stored = map(json.loads, await self._database.zrange(_key(tenant, step_s), 0, -1))
        found = {counts.pop("start"): counts for counts in stored}
        starts = [(seconds // step_s - ago) * step_s for ago in reversed(range(STEPS_KEPT))]
        return seconds + microseconds / 1e6, {start: Counter(found.get(start)) for start in starts}

    async def forget(self, tenant: str) -> None:
        """Deletes a tenant's activity. Its share of the totals stays, since that names nobody."""
        await self._database.delete(_key(tenant), *(_key(tenant, step) for step in STEPS_S))
        stored = await self._database.zrange(_key(None), 0, -1)
        if own := [each for each in stored if json.loads(each)["tenant"] == tenant]:
            await self._database.zrem(_key(None), *own)


def _key(tenant: str | None, part: int | str = "requests") -> str:
    return tenant_key(tenant, "activity", str(part)) if tenant else redis_key("activity", str(part))


def _script_keys(tenant: str | None) -> list[str]:
    owner = tenant_key(tenant or DEFAULT_TENANT)  # which is never deleted
    return [owner, _key(tenant), _key(None), *(_key(tenant, step) for step in STEPS_S)]
