"""Deletes the blobs that no version names and nobody holds. Every gateway runs one."""

import asyncio
import logging
import time
from collections.abc import Sequence

import redis

from lorafleet.errors import LorafleetError, UnavailableError
from lorafleet_store import custody, garbage
from lorafleet_store.audit import CURSORS, STREAM
from lorafleet_store.blobs import UPLOADS, Blobs, tenant_area
from lorafleet_store.database import Database, key
from lorafleet_store.garbage import GRACE_S, LEASE_S, PERIOD_S, PRELUDE

logger = logging.getLogger(__name__)

BATCH = 100
SEARCH_PERIOD_S = 10
REMINDER_S = 600

LIST = f"""{PRELUDE}
for i = 1, #ARGV do
    if not redis.call('ZSCORE', collecting, ARGV[i]) then
        redis.call('ZADD', garbage, 'NX', now + {GRACE_S}, ARGV[i])
    end
end
"""
CLAIM = f"""{PRELUDE}
local fleet, event = ARGV[1], ARGV[2]
-- Redis may have been replaced since the mark was confirmed.
if redis.call('HGET', '{key("fleet")}', 'id') ~= fleet then return {{}} end
local is_archived = event == '' or event == redis.call('HGET', '{CURSORS}', 'archive')
if not is_archived and #redis.call('XRANGE', '{STREAM}', event, event) == 0 then return {{}} end
-- Holds lapse while Redis is away, so their holders get a whole grace to renew them.
if now < (redis.call('GET', renewing) or now) + {GRACE_S} then return {{}} end

local claimed = {{}}
local function claim(set, due)
    for _, blob in ipairs(redis.call('ZRANGE', set, 0, due, 'BYSCORE', 'LIMIT', 0, {BATCH})) do
        redis.call('ZREM', set, blob)
        if not redis.call('HGET', names, blob) then
            redis.call('ZADD', collecting, now + {LEASE_S}, blob)
            table.insert(claimed, blob)
        end
    end
end
claim(garbage, now)
claim(collecting, now - {GRACE_S})  -- a push that waits for the lease's end comes first
return claimed
"""


class Collector:
    def __init__(self, database: Database, store: Blobs) -> None:
        self._database = database
        self._store = store
        self.is_paused = False

    async def collect(self) -> int:
        """Deletes some of what is due, and returns how many went."""
        mark = await custody.confirm(self._database, self._store)
        deadline = time.monotonic() + LEASE_S / 2
        claimed = await garbage.run(self._database, CLAIM, mark.id, mark.event)
        outcomes = await asyncio.gather(*(self._delete(blob, deadline) for blob in claimed))
        if deleted := [blob for blob, is_gone in zip(claimed, outcomes, strict=True) if is_gone]:
            async with self._database.pipeline() as pipe:
                pipe.zrem(key("collecting"), *deleted).incrby(key("collected"), len(deleted))
                await pipe.execute()
        return len(deleted)

    async def find_leftovers(self) -> None:
        """In the store itself, so that it misses nothing that a crash of Redis has forgotten."""
        await self._store.clear_partial()
        ids = {path.partition("/")[0] for path in await self._store.sizes(UPLOADS)}
        await self.list_as_garbage([f"/{UPLOADS}/{each}" for each in ids])

    async def list_as_garbage(self, blobs: Sequence[str]) -> None:
        """Each still stays if a version names it, or somebody holds it."""
        for start in range(0, len(blobs), BATCH):
            await garbage.run(self._database, LIST, *blobs[start : start + BATCH])

    async def keep_collecting(self) -> None:
        next_search, next_reminder, last_problem = 0.0, 0.0, ""
        while True:
            try:
                while await self.collect():
                    pass
                if time.monotonic() >= next_search:
                    next_search = time.monotonic() + SEARCH_PERIOD_S
                    await self.find_leftovers()
                last_problem, self.is_paused = "", False
            except (custody.PausedError, redis.RedisError, LorafleetError) as error:
                self.is_paused = True
                if str(error) != last_problem or time.monotonic() >= next_reminder:
                    last_problem, next_reminder = str(error), time.monotonic() + REMINDER_S
                    logger.warning("No blob was collected. %s", error)
                await asyncio.sleep(GRACE_S / 2)
            await asyncio.sleep(PERIOD_S)

    async def _delete(self, blob: str, deadline: float) -> bool:
        """Past its lease, a deletion could meet a blob that has been stored anew."""
        if (left_s := deadline - time.monotonic()) <= 0:
            return False
        try:
            async with asyncio.timeout(left_s):
                tenant, _, name = blob.partition("/")
                if tenant:
                    await self._store.delete(tenant_area(tenant), [name])
                else:
                    await self._store.delete(name, await self._store.sizes(name))
        except (UnavailableError, TimeoutError) as error:
            logger.warning("Could not delete %s, and will try again: %r", blob, error)
            return False
        return True
