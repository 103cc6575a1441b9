"""Load and latency as plain counts, which gateways can add together."""

import math
from collections import Counter
from collections.abc import Mapping

from lorafleet_cluster.gateway.request import Json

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
