"""Gathers the requests that end at this gateway, and shares them once a second."""

import asyncio
import logging
from collections import defaultdict

import redis

from lorafleet_cluster.gateway.console.load import bucket
from lorafleet_cluster.gateway.observing.summary import CANCELLED, OK, Summary
from lorafleet_store.activity import Activity, Batch

logger = logging.getLogger(__name__)

PERIOD_S = 1


class Recorder:
    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._unsent: defaultdict[str, Batch] = defaultdict(Batch)

    def note(self, summary: Summary) -> None:
        if not summary.tenant:  # or anybody with no key could crowd the operator's list
            return
        batch, ended = self._unsent[summary.tenant], summary.started + summary.total_s
        batch.requests.append(vars(summary) | {"ended": ended})
        counts = batch.counts
        counts["requests"] += 1
        if summary.first_token_s is not None:
            counts[bucket("first_token", summary.first_token_s)] += 1
        if summary.outcome == OK:
            counts[bucket("total", summary.total_s)] += 1
        elif summary.outcome != CANCELLED:
            counts["failures"] += 1

    def note_tokens(self, tenant: str, kind: str, num_tokens: int) -> None:
        """As they come, or a fleet that is busy with long answers would look idle."""
        self._unsent[tenant].counts[f"{kind}_tokens"] += num_tokens

    async def flush(self) -> None:
        """A batch that fails is dropped: sent late, it would be drawn at the wrong time."""
        batches, self._unsent = self._unsent, defaultdict(Batch)
        try:
            if batches:
                await self._activity.add(batches)
        except redis.RedisError as error:
            logger.warning("The console will miss some requests, as Redis failed: %s", error)

    async def keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            await self.flush()
