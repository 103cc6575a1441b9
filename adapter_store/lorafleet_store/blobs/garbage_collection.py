"""Garbage collection of blobs, by reference counts and leases.

A blob is deleted only if it is listed in `garbage`, its deadline there has passed, and no version,
file or job refers to it. A lease keeps moving that deadline on. A tenant's blob is known here as
TENANT/DIGEST, and an upload as /uploads/ID.

blobs         hash: blob -> how many versions, files and jobs refer to it
garbage       sorted set: blob -> when it may be deleted, if nothing refers to it by then
collecting    sorted set: blob -> when its deletion can no longer be under way
collected     how many blobs have been deleted, which replicas watch
renewing      since when leases have been renewed without a gap, expiring
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import redis

from lorafleet.errors import LorafleetError, UnavailableError
from lorafleet_store.audit import CURSORS, STREAM
from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.store import UPLOADS, BlobStore, tenant_area
from lorafleet_store.database import FLEET_KEY, NOW, Database, redis_key, tenant_key
from lorafleet_store.records import Content

logger = logging.getLogger(__name__)

PERIOD_S = 1
GRACE_S = 10  # well above how long a gateway caches a name, and the gap between two renewals
LEASE_S = 60  # for a commit or a deletion that is under way
GAP_S = GRACE_S // 2  # without a renewal, after which leases may have lapsed
BATCH = 100  # blobs in one script
SEARCH_PERIOD_S = 10  # between two searches of the store for leftovers
REMINDER_S = 600  # between two warnings of the same problem

REFERENCES, GARBAGE = redis_key("blobs"), redis_key("garbage")
COLLECTING, COLLECTED = redis_key("collecting"), redis_key("collected")
KEYS = (REFERENCES, GARBAGE, COLLECTING, redis_key("renewing"))
PRELUDE = f"{NOW} local references, garbage, collecting, renewing = unpack(KEYS)"

RESERVE = f"""{PRELUDE}
for i = 2, #ARGV do
    if tonumber(redis.call('ZSCORE', collecting, ARGV[i]) or 0) > now then return 0 end
    redis.call('ZREM', collecting, ARGV[i])
    redis.call('ZADD', garbage, 'GT', now + ARGV[1], ARGV[i])
end
return 1
"""
RENEW = f"""{PRELUDE}
for i = 2, #ARGV do redis.call('ZADD', garbage, 'XX', 'GT', now + ARGV[1], ARGV[i]) end
redis.call('SET', renewing, now, 'NX')
redis.call('EXPIRE', renewing, {GAP_S})
"""
LEASE_FOR_COMMIT = f"""{PRELUDE}
for i = 2, #ARGV do
    if not (redis.call('HGET', references, ARGV[i]) or redis.call('ZSCORE', garbage, ARGV[i])) then
        return 0
    end
    redis.call('ZADD', garbage, 'GT', now + ARGV[1], ARGV[i])
end
return 1
"""
ADD_REFERENCES = f"""{PRELUDE}
local stored_bytes, grace_s, step = KEYS[5], ARGV[1], tonumber(ARGV[2])
for i = 3, #ARGV, 2 do
    local blob, size = ARGV[i], ARGV[i + 1]
    local count = redis.call('HINCRBY', references, blob, step)
    if count <= 0 then
        redis.call('HDEL', references, blob)
        redis.call('ZADD', garbage, now + grace_s, blob)
        redis.call('DECRBY', stored_bytes, size)
    elseif count == step then
        redis.call('INCRBY', stored_bytes, size)
    end
end
"""
MARK_AS_GARBAGE = f"""{PRELUDE}
for i = 1, #ARGV do
    if not redis.call('ZSCORE', collecting, ARGV[i]) then
        redis.call('ZADD', garbage, 'NX', now + {GRACE_S}, ARGV[i])
    end
end
"""
CLAIM_DUE = f"""{PRELUDE}
local fleet, event = ARGV[1], ARGV[2]
-- Redis may have been replaced since the marker was confirmed.
if redis.call('HGET', '{FLEET_KEY}', 'id') ~= fleet then return {{}} end
local is_archived = event == '' or event == redis.call('HGET', '{CURSORS}', 'archive')
if not is_archived and #redis.call('XRANGE', '{STREAM}', event, event) == 0 then return {{}} end
-- Leases expire while Redis is down, so their holders get a whole grace period to renew them.
if now < (redis.call('GET', renewing) or now) + {GRACE_S} then return {{}} end

local claimed = {{}}
local function claim(set, due)
    for _, blob in ipairs(redis.call('ZRANGE', set, 0, due, 'BYSCORE', 'LIMIT', 0, {BATCH})) do
        redis.call('ZREM', set, blob)
        if not redis.call('HGET', references, blob) then
            redis.call('ZADD', collecting, now + {LEASE_S}, blob)
            table.insert(claimed, blob)
        end
    end
end
claim(garbage, now)
claim(collecting, now - {GRACE_S})  -- a push that waits for the lease's end comes first
return claimed
"""


class BlobLeases:
    """One process's leases on the blobs that it is using."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._held: Counter[str] = Counter()

    def lease(self, tenant: str, digests: Iterable[str]) -> AbstractContextManager[None]:
        """Keeps blobs, even if their versions are deleted, as long as `renew_forever` runs."""
        return self._lease(_blob_ids(tenant, digests))

    def lease_upload(self, area: str) -> AbstractContextManager[None]:
        """Keeps an upload's files. They need no `reserve`: the collector finds them itself."""
        return self._lease([f"/{area}"])

    @contextmanager
    def _lease(self, blobs: list[str]) -> Iterator[None]:
        self._held.update(blobs)
        try:
            yield
        finally:
            for blob in blobs:
                self._held[blob] -= 1
                if not self._held[blob]:
                    del self._held[blob]

    async def reserve(self, tenant: str, digests: Iterable[str]) -> None:
        """Lists blobs as garbage before they are stored, so that a failed push leaves nothing.

        It waits for any deletion of the same blobs that is under way.
        """
        blobs = _blob_ids(tenant, digests)
        for _ in range(2 * LEASE_S):
            if await _run_script(self._database, RESERVE, GRACE_S, *blobs):
                return
            await asyncio.sleep(PERIOD_S)
        raise UnavailableError("An earlier copy of these files is being deleted. Try again later.")

    async def renew(self) -> None:
        """Extends the deadline of every leased blob."""
        await _run_script(self._database, RENEW, GRACE_S, *self._held)

    async def renew_forever(self) -> None:
        while True:
            try:
                await self.renew()
            except redis.RedisError as error:
                logger.warning("Could not renew the hold on blobs in use: %s", error)
            await asyncio.sleep(PERIOD_S)

    async def num_collected(self) -> int:
        return int(await self._database.get(COLLECTED) or 0)

    async def collected(self, contents: Collection[Content]) -> list[Content]:
        """Returns those adapters that have lost any of their blobs to the collector."""
        blobs = [blob for content in contents for blob in _blob_ids(content.tenant, content.parts)]
        if not blobs:
            return []
        async with self._database.pipeline() as pipe:
            pipe.hmget(REFERENCES, blobs).zmscore(GARBAGE, blobs)
            *listed, has_collected = await pipe.exists(COLLECTED).execute()
        if not has_collected:  # a Redis that has lost its data knows of no blob either
            return []
        found = zip(blobs, *listed, strict=True)
        gone = {blob for blob, count, due in found if count is None and due is None}
        return [each for each in contents if gone.intersection(_blob_ids(each.tenant, each.parts))]


class GarbageCollector:
    """Deletes the blobs that have no reference and no lease. Every gateway runs one."""

    def __init__(self, database: Database, store: BlobStore) -> None:
        self._database = database
        self._store = store
        self.is_paused = False

    async def collect(self) -> int:
        """Deletes a batch of the blobs that are due, and returns how many it deleted."""
        marker = await ownership.confirm_ownership(self._database, self._store)
        deadline = time.monotonic() + LEASE_S / 2
        claimed = await _run_script(self._database, CLAIM_DUE, marker.id, marker.event)
        outcomes = await asyncio.gather(*(self._delete(blob, deadline) for blob in claimed))
        if deleted := [blob for blob, is_gone in zip(claimed, outcomes, strict=True) if is_gone]:
            async with self._database.pipeline() as pipe:
                pipe.zrem(COLLECTING, *deleted).incrby(COLLECTED, len(deleted))
                await pipe.execute()
        return len(deleted)

    async def find_leftovers(self) -> None:
        """Finds abandoned uploads by listing the store, since Redis may have lost track of them."""
        await self._store.clear_partial()
        ids = {path.partition("/")[0] for path in await self._store.sizes(UPLOADS)}
        await self.mark_as_garbage([f"/{UPLOADS}/{each}" for each in ids])

    async def mark_as_garbage(self, blobs: Sequence[str]) -> None:
        """Schedules blobs for deletion. Each still stays if it has a reference or a lease."""
        for start in range(0, len(blobs), BATCH):
            await _run_script(self._database, MARK_AS_GARBAGE, *blobs[start : start + BATCH])

    async def collect_forever(self) -> None:
        next_search, next_reminder, last_problem = 0.0, 0.0, ""
        while True:
            try:
                while await self.collect():
                    pass
                if time.monotonic() >= next_search:
                    next_search = time.monotonic() + SEARCH_PERIOD_S
                    await self.find_leftovers()
                last_problem, self.is_paused = "", False
            except (ownership.OwnershipError, redis.RedisError, LorafleetError) as error:
                self.is_paused = True
                if str(error) != last_problem or time.monotonic() >= next_reminder:
                    last_problem, next_reminder = str(error), time.monotonic() + REMINDER_S
                    logger.warning("No blob was collected. %s", error)
                await asyncio.sleep(GRACE_S / 2)
            await asyncio.sleep(PERIOD_S)

    async def _delete(self, blob: str, deadline: float) -> bool:
        """Deletes a blob, and returns whether it succeeded.

        It gives up at the deadline, since past its lease it could delete a blob stored anew.
        """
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


async def unreferenced_blobs(
    database: Database, tenant: str, digests: Collection[str]
) -> list[str]:
    """Returns those digests that nothing of the tenant's refers to."""
    counts = await database.hmget(REFERENCES, _blob_ids(tenant, digests)) if digests else []
    return [digest for digest, count in zip(digests, counts, strict=True) if count is None]


async def lease_for_commit(database: Database, tenant: str, digests: Iterable[str]) -> None:
    """Checks that a new record's blobs still exist, and keeps them until it is committed."""
    if not await _run_script(database, LEASE_FOR_COMMIT, LEASE_S, *_blob_ids(tenant, digests)):
        raise UnavailableError("The fleet stalled, and dropped the files. Send them again.")


def add_references(pipe: Database, tenant: str, sizes: Mapping[str, int], step: int) -> None:
    """Queues a change of +1 or -1 to blobs' reference counts, and updates `stored_bytes`."""
    pairs = zip(_blob_ids(tenant, sizes), sizes.values(), strict=True)
    keys = (*KEYS, tenant_key(tenant, "stored_bytes"))
    pipe.eval(ADD_REFERENCES, len(keys), *keys, GRACE_S, step, *(w for pair in pairs for w in pair))


def _blob_ids(tenant: str, digests: Iterable[str]) -> list[str]:
    return [f"{tenant}/{digest}" for digest in digests]


async def _run_script(database: Database, script: str, *arguments: object) -> Database:
    return await database.eval(script, len(KEYS), *KEYS, *arguments)
