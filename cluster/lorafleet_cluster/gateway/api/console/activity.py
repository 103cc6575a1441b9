"""Records the requests that end at this gateway, and charts the fleet's load and latency.

Both are kept as plain counts, which gateways can add together.
"""

import asyncio
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping

import redis

from lorafleet_cluster.gateway.request import Json
from lorafleet_cluster.gateway.telemetry.request_metrics import CANCELLED, OK, RequestSummary
from lorafleet_store.fleet.activity import Activity, ActivityBatch

logger = logging.getLogger(__name__)

FLUSH_PERIOD_S = 1
MIN_LATENCY_S = 0.001
BUCKET_RATIO = 2**0.25  # between buckets of latency, so that a percentile is within 9%
LATENCIES = ("first_token", "total")


class ActivityRecorder:
    """Gathers the requests that end at this gateway, and adds them to Redis once a second."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._unsent: defaultdict[str, ActivityBatch] = defaultdict(ActivityBatch)

    def note(self, summary: RequestSummary) -> None:
        """Counts a request that has ended, and lists it among the recent ones."""
        if not summary.tenant:  # or anybody with no key could crowd the operator's list
            return
        if summary.is_background:  # as would a batch job, whose waits are nobody's latency
            return
        batch, ended = self._unsent[summary.tenant], summary.started + summary.total_s
        batch.requests.append(vars(summary) | {"ended": ended})
        counts = batch.counts
        counts["requests"] += 1
        if summary.first_token_s is not None:
            counts[_bucket("first_token", summary.first_token_s)] += 1
        if summary.outcome == OK:
            counts[_bucket("total", summary.total_s)] += 1
        elif summary.outcome != CANCELLED:
            counts["failures"] += 1

    def note_tokens(self, tenant: str, kind: str, num_tokens: int) -> None:
        """Counts tokens as they come, or a fleet that is busy with long answers would look idle."""
        self._unsent[tenant].counts[f"{kind}_tokens"] += num_tokens

    async def flush(self) -> None:
        """Sends the batches. One that fails is dropped, as it would be drawn at the wrong time."""
        batches, self._unsent = self._unsent, defaultdict(ActivityBatch)
        try:
            if batches:
                await self._activity.add(batches)
        except redis.RedisError as error:
            logger.warning("The console will miss some requests, as Redis failed: %s", error)

    async def flush_forever(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_PERIOD_S)
            await self.flush()


def load_chart(now: float, steps: Mapping[int, Counter[str]], step_s: int) -> Json:
    """Returns rates and latency percentiles for each step, and for all steps together."""
    # The last step is not over. It counts for no less than half, or one request would be a spike.
    lengths = {start: min(step_s, max(now - start, step_s / 2)) for start in steps}
    return {
        "points": [{"time": start} | _point(steps[start], s) for start, s in lengths.items()],
        "overall": _point(sum(steps.values(), Counter()), sum(lengths.values())),
    }


def _point(counts: Counter[str], seconds: float) -> Json:
    rates = ("requests", "failures", "prompt_tokens", "output_tokens")
    return {name: counts[name] / seconds for name in rates} | {
        f"{latency}_p{percent}": _percentile(counts, latency, percent)
        for latency in LATENCIES
        for percent in (50, 95)
    }


def _percentile(counts: Counter[str], latency: str, percent: int) -> float | None:
    buckets = {int(name[2:]): n for name, n in counts.items() if name[:2] == f"{latency[0]}:"}
    left = sum(buckets.values()) * percent / 100
    for number in sorted(buckets):
        if (left := left - buckets[number]) <= 0:
            return MIN_LATENCY_S * BUCKET_RATIO**number
    return None


def _bucket(latency: str, seconds: float) -> str:
    """Returns the name of the histogram's counter for a latency of this many seconds."""
    number = round(math.log(max(seconds, MIN_LATENCY_S) / MIN_LATENCY_S, BUCKET_RATIO))
    return f"{latency[0]}:{number}"
