"""How long a call waits while its pools have no replica to take it."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import redis

from lorafleet_deployments.config import Pool
from lorafleet_store.fleet.starts import Starts

MAX_WAIT_STARTUPS = 4  # times `startup_s`, with no replica and no progress towards one
MAX_STARTS = 3  # that may end during a wait. Each try of a pool that cannot start makes progress


async def wait_for_replica(
    outcome: asyncio.Future[Any],
    pools: Sequence[Pool],
    starts: Starts,
    is_served: Callable[[], bool] = lambda: False,
) -> bool:
    """Waits for `outcome`, and returns whether it came.

    There is no limit while `is_served`, or while a replica of these pools is getting on with its
    start. Redis is asked about that only when the time is up.
    """
    patience_s = MAX_WAIT_STARTUPS * max(pool.startup_s for pool in pools)
    served_at = progress_at = time.monotonic()
    while not outcome.done():
        now = time.monotonic()
        if is_served():
            served_at = progress_at = now
        elif now - progress_at > patience_s:
            idle_s = min([await _idle_s(starts, pool, now - served_at) for pool in pools])
            if idle_s > patience_s:
                break
            progress_at = now - idle_s
        await asyncio.wait([outcome], timeout=patience_s / 16)
    return outcome.done()


async def _idle_s(starts: Starts, pool: Pool, waited_s: float) -> float:
    """Returns the time since one of a pool's starts made progress that is worth waiting for."""
    try:
        recent = [start for start in await starts.read(pool.name) if start.idle_s < waited_s]
    except redis.RedisError:
        return math.inf
    durations = [start.age_s - start.idle_s for start in recent if start.state != "starting"]
    if len(durations) >= MAX_STARTS:  # only a start that has outlasted them all may end better
        recent = [s for s in recent if s.state == "starting" and s.age_s > max(durations)]
    return min((start.idle_s for start in recent), default=math.inf)
