"""Which adapters replicas should prefetch: those kept warm, and each pool's most popular.

kept        hash: TENANT/NAME[@VERSION] -> how many warm copies an operator wants
hot:POOL    sorted set: Content -> its recent requests. Only a hint
"""

from collections.abc import Mapping
from dataclasses import dataclass

from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.database import Database, redis_key
from lorafleet_store.records import Content

HALF_LIFE = 10_000  # requests to a pool. Not seconds, so that a pool at zero forgets nothing
NUM_HOTTEST = 256


@dataclass(frozen=True)
class KeepWarmRule:
    """An operator's request to keep copies of an adapter warm."""

    tenant: str
    model: str  # a bare name follows its pushes
    copies: int


class WarmAdapters:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def keep(self, rule: KeepWarmRule) -> bool:
        """Stores a rule, or removes it if it has no copies. False: there was none to remove."""
        field = f"{rule.tenant}/{rule.model}"
        if not rule.copies:
            return bool(await self._database.hdel(redis_key("kept"), field))
        await self._database.hset(redis_key("kept"), field, rule.copies)
        return True

    async def kept(self) -> list[KeepWarmRule]:
        """Returns all the rules, sorted by tenant and model."""
        rules = []
        for field, copies in sorted((await self._database.hgetall(redis_key("kept"))).items()):
            tenant, _, model = field.partition("/")
            rules.append(KeepWarmRule(tenant, model, int(copies)))
        return rules

    async def forget(self, tenant: str, name: str | None = None) -> None:
        """Removes the rule of an alias, all the rules of an adapter, or all of a tenant's."""
        for rule in await self.kept():
            if rule.tenant == tenant and name in (None, rule.model, rule.model.partition("@")[0]):
                await self.keep(KeepWarmRule(tenant, rule.model, copies=0))

    async def record_uses(self, pool: str, uses: Mapping[Content, int]) -> None:
        """Adds request counts to a pool's popularity scores, and decays the older ones."""
        hot = redis_key("hot", pool)
        async with self._database.pipeline() as pipe:
            pipe.zunionstore(hot, {hot: 0.5 ** (sum(uses.values()) / HALF_LIFE)})
            for content, count in uses.items():
                pipe.zincrby(hot, count, content.model_dump_json())
            pipe.zremrangebyrank(hot, 0, -4 * NUM_HOTTEST)  # the rest is room for newcomers
            await pipe.execute()

    async def hottest(self, pool: str) -> list[Content]:
        """Returns a pool's most popular adapters first, and drops those that were deleted."""
        stored = await self._database.zrevrange(redis_key("hot", pool), 0, NUM_HOTTEST - 1)
        contents = {Content.model_validate_json(each): each for each in stored}
        if deleted := await BlobLeases(self._database).collected(contents):
            await self._database.zrem(redis_key("hot", pool), *map(contents.pop, deleted))
        return list(contents)
