"""How each pool's replicas are getting on with starting, and how their latest starts ended.

Each pool has one hash, `starts:CLUSTER:POOL`, with a field for each replica. Times are by Redis's
clock, which replicas and gateways share.
"""

from dataclasses import dataclass, replace
from typing import Literal

from pydantic import TypeAdapter

from lorafleet_store.database import Database, redis_key

SILENCE_S = 30  # without a report, which is due every second, a start's process has gone
NUM_ENDED_KEPT = 8
KEPT_S = 30 * 24 * 3600  # after a pool's last start. A key that expires is also left out of backups
VANISHED = (
    "Its process ended without raising an error. It was killed for lack of memory, it crashed, or "
    "a deploy or the loss of its pod stopped it."
)


@dataclass(frozen=True, slots=True)
class Start:
    """One replica's start."""

    replica: str
    stage: str  # what it is or was last doing, such as "starting the engine"
    state: Literal["starting", "ready", "failed"] = "starting"
    error: str = ""
    age_s: float = 0  # since it began
    idle_s: float = 0  # since it last made progress, or ended


STORED = TypeAdapter(tuple[float, Start])  # when it was reported, and the report


class Starts:
    """The starts of one cluster's replicas."""

    def __init__(self, database: Database, cluster: str) -> None:
        self._database = database
        self._cluster = cluster

    async def report(self, pool: str, start: Start) -> None:
        stored = STORED.dump_json((await self._now(), start))
        async with self._database.pipeline() as pipe:
            pipe.hset(self._key(pool), start.replica, stored).expire(self._key(pool), KEPT_S)
            await pipe.execute()

    async def read(self, pool: str) -> list[Start]:
        """Returns a pool's starts as they stand now, the one with the latest progress first."""
        fields, now = await self._database.hgetall(self._key(pool)), await self._now()
        starts = []
        for reported_at, start in map(STORED.validate_json, fields.values()):
            silent_s = max(now - reported_at, 0)
            start = replace(start, age_s=start.age_s + silent_s, idle_s=start.idle_s + silent_s)
            if start.state == "starting" and silent_s > SILENCE_S:
                start = replace(start, state="failed", error=VANISHED, idle_s=silent_s)
            starts.append(start)
        return sorted(starts, key=lambda start: start.idle_s)

    async def current(self, pool: str) -> list[Start]:
        """Returns the starts that are under way, and then the last to end, if that one failed."""
        starts = await self.read(pool)
        ended = [start for start in starts if start.state != "starting"]
        under_way = [start for start in starts if start.state == "starting"]
        return under_way + [start for start in ended[:1] if start.state == "failed"]

    async def forget_old(self, pool: str) -> None:
        ended = [start.replica for start in await self.read(pool) if start.state != "starting"]
        if old := ended[NUM_ENDED_KEPT:]:
            await self._database.hdel(self._key(pool), *old)

    async def _now(self) -> float:
        seconds, microseconds = await self._database.time()
        return float(seconds + microseconds / 1e6)

    def _key(self, pool: str) -> str:
        return redis_key("starts", self._cluster, pool)
