"""Which blobs may be deleted. A tenant's is known here as TENANT/DIGEST, an upload as /uploads/ID.

blobs         hash: blob -> how many versions name it
garbage       sorted set: blob -> when it may go, if no version names it by then
collecting    sorted set: blob -> when its deletion can no longer be under way
collected     how many have been deleted, which replicas watch
renewing      since when holds have been renewed without a gap, expiring

Only a blob that was put in `garbage` is ever deleted, and `collector.py` does that.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import redis

from lorafleet.errors import UnavailableError
from lorafleet_store.database import NOW, Database, key
from lorafleet_store.records import Content

logger = logging.getLogger(__name__)

PERIOD_S = 1
GRACE_S = 10  # well above a gateway's memory of a name, and the gap between two renewals
LEASE_S = 60  # for a commit or a deletion that is under way
GAP_S = GRACE_S // 2  # without a renewal, after which holds may have lapsed

KEYS = (key("blobs"), key("garbage"), key("collecting"), key("renewing"))
PRELUDE = f"{NOW} local names, garbage, collecting, renewing = unpack(KEYS)"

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
SECURE = f"""{PRELUDE}
for i = 2, #ARGV do
    if not (redis.call('HGET', names, ARGV[i]) or redis.call('ZSCORE', garbage, ARGV[i])) then
        return 0
    end
    redis.call('ZADD', garbage, 'GT', now + ARGV[1], ARGV[i])
end
return 1
"""
COUNT_NAMES = f"""{PRELUDE}
local stored_bytes, grace_s, step = KEYS[5], ARGV[1], tonumber(ARGV[2])
for i = 3, #ARGV, 2 do
    local blob, size = ARGV[i], ARGV[i + 1]
    local count = redis.call('HINCRBY', names, blob, step)
    if count <= 0 then
        redis.call('HDEL', names, blob)
        redis.call('ZADD', garbage, now + grace_s, blob)
        redis.call('DECRBY', stored_bytes, size)
    elseif count == step then
        redis.call('INCRBY', stored_bytes, size)
    end
end
"""


class Garbage:
    """One process's part: it holds the blobs that it needs."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._held: Counter[str] = Counter()

    def holding(self, tenant: str, digests: Iterable[str]) -> AbstractContextManager[None]:
        """Keeps blobs, even if their versions are deleted, while `keep_renewing` runs."""
        return self._holding(_blobs(tenant, digests))

    def holding_upload(self, area: str) -> AbstractContextManager[None]:
        """It needs no reserving, since the collector finds uploads in the store."""
        return self._holding([f"/{area}"])

    @contextmanager
    def _holding(self, blobs: list[str]) -> Iterator[None]:
        self._held.update(blobs)
        try:
            yield
        finally:
            for blob in blobs:
                self._held[blob] -= 1
                if not self._held[blob]:
                    del self._held[blob]

    async def reserve(self, tenant: str, digests: Iterable[str]) -> None:
        """Before storing blobs, so that they go again unless a version comes to name them."""
        blobs = _blobs(tenant, digests)
        for _ in range(2 * LEASE_S):
            if await run(self._database, RESERVE, GRACE_S, *blobs):
                return
            await asyncio.sleep(PERIOD_S)
        raise UnavailableError("An earlier copy of these files is being deleted. Try again later.")

    async def renew(self) -> None:
        await run(self._database, RENEW, GRACE_S, *self._held)

    async def keep_renewing(self) -> None:
        while True:
            try:
                await self.renew()
            except redis.RedisError as error:
                logger.warning("Could not renew the hold on blobs in use: %s", error)
            await asyncio.sleep(PERIOD_S)

    async def num_collected(self) -> int:
        return int(await self._database.get(key("collected")) or 0)

    async def collected(self, contents: Collection[Content]) -> list[Content]:
        """Those that the store no longer has, or has only a part of."""
        blobs = [blob for content in contents for blob in _blobs(content.tenant, content.parts)]
        if not blobs:
            return []
        async with self._database.pipeline() as pipe:
            pipe.hmget(key("blobs"), blobs).zmscore(key("garbage"), blobs)
            *listed, has_collected = await pipe.exists(key("collected")).execute()
        if not has_collected:  # a Redis that has lost its data knows of no blob either
            return []
        found = zip(blobs, *listed, strict=True)
        gone = {blob for blob, count, due in found if count is None and due is None}
        return [each for each in contents if gone.intersection(_blobs(each.tenant, each.parts))]


async def unnamed(database: Database, tenant: str, digests: Collection[str]) -> list[str]:
    counts = await database.hmget(key("blobs"), _blobs(tenant, digests)) if digests else []
    return [digest for digest, count in zip(digests, counts, strict=True) if count is None]


async def secure(database: Database, tenant: str, digests: Iterable[str]) -> None:
    """Just before a version names blobs: they are still there, and stay until it does."""
    if not await run(database, SECURE, LEASE_S, *_blobs(tenant, digests)):
        raise UnavailableError("The fleet stalled, and dropped this push's files. Push it again.")


def count_names(pipe: Database, tenant: str, sizes: Mapping[str, int], step: int) -> None:
    """In a transaction: one more version names these blobs, or one fewer."""
    pairs = zip(_blobs(tenant, sizes), sizes.values(), strict=True)
    keys = (*KEYS, key("tenant", tenant, "stored_bytes"))
    pipe.eval(COUNT_NAMES, len(keys), *keys, GRACE_S, step, *(w for pair in pairs for w in pair))


def _blobs(tenant: str, digests: Iterable[str]) -> list[str]:
    return [f"{tenant}/{digest}" for digest in digests]


async def run(database: Database, script: str, *arguments: object) -> Database:
    return await database.eval(script, len(KEYS), *KEYS, *arguments)
