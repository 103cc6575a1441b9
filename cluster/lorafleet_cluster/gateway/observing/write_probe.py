"""Finds out whether Redis takes writes, even while the fleet has nothing to write.

probe    never exists: it is set only if it does, so Redis has nothing to log or to sync
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import redis

from lorafleet_store.database import REFUSALS, Database, key, refusal_kind

PERIOD_S = 2
# A metric's label for each of `REFUSALS` that has one of its own.
CAUSES: dict[type[Exception] | str, str] = {
    redis.OutOfMemoryError: "out_of_memory",
    "MISCONF": "disk",
    redis.ReadOnlyError: "read_only",
    "NOREPLICAS": "too_few_replicas",
}
OTHER = "other"


@dataclass(frozen=True)
class Refusal:
    cause: str
    explanation: str


class WriteProbe:
    def __init__(self, database: Database) -> None:
        self.refusal: Refusal | None = None  # by Redis's latest answer
        self._database = database

    async def probe(self) -> Refusal | None:
        """Raises if Redis does not answer."""
        try:
            await self._database.set(key("probe"), "", xx=True, ex=PERIOD_S)
            self.refusal = None
        except redis.ResponseError as error:
            kind = refusal_kind(error)
            explanation = REFUSALS.get(kind) or str(error)[:200].rstrip(".")
            self.refusal = Refusal(CAUSES.get(kind, OTHER), explanation)
        return self.refusal

    async def keep_probing(self) -> None:
        while True:
            with suppress(redis.RedisError):  # an outage has a metric of its own
                await self.probe()
            await asyncio.sleep(PERIOD_S)
