"""A replica keeps no adapter that the blob store has deleted."""

import asyncio
import logging

import redis

from lorafleet_deployments.residency.tiers import Residency
from lorafleet_store.garbage import PERIOD_S, Garbage

logger = logging.getLogger(__name__)


async def keep_sweeping(residency: Residency, garbage: Garbage) -> None:
    swept_at = None  # a count of deletions, so that a quiet second costs one small read
    while True:
        await asyncio.sleep(PERIOD_S)
        try:
            if (count := await garbage.num_collected()) != swept_at:
                deleted = await garbage.collected(list(residency.contents.values()))
                if all([await residency.remove(content.digest) for content in deleted]):
                    swept_at = count
        except redis.RedisError:
            pass  # the reporter says so
        except Exception:
            logger.exception("Could not drop deleted adapters, and will try again")
