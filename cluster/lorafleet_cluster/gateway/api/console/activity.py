"""Records the requests that end at this gateway, and charts the fleet's load and latency."""

import asyncio
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping

import redis

from lorafleet_cluster.gateway.request import Json
from lorafleet_cluster.gateway.telemetry.request_metrics import CANCELLED, OK, RequestSummary
from lorafleet_store.fleet.activity import Activity, ActivityBatch

# Load and latency as plain counts, which gateways can add together.


LEAST_S = 0.001
RATIO = 2**0.25  # between buckets of latency, so that a percentile is within 9%
LATENCIES = ("first_token", "total")


def bucket(latency: str, seconds: float) -> str:
    """The name of the counter that a request of this many seconds adds 1 to."""
    return f"{latency[0]}:{round(math.log(max(seconds, LEAST_S) / LEAST_S, RATIO))}"


def chart(now: float, steps: Mapping[int, Counter[str]], step_s: int) -> Json:
    """A point for each step, and one for all of them together."""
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
            return LEAST_S * RATIO**number
    return None


# Gathers the requests that end at this gateway, and shares them once a second.


logger = logging.getLogger(__name__)

PERIOD_S = 1


class ActivityRecorder:
    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._unsent: defaultdict[str, ActivityBatch] = defaultdict(ActivityBatch)

    def note(self, summary: RequestSummary) -> None:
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
        batches, self._unsent = self._unsent, defaultdict(ActivityBatch)
        try:
            if batches:
                await self._activity.add(batches)
        except redis.RedisError as error:
            logger.warning("The console will miss some requests, as Redis failed: %s", error)

    async def flush_forever(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            await self.flush()
