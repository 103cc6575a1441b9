"""What a run's answers come to, and the middle and spread of several runs."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Self, get_args

from lorafleet.types import Tier
from lorafleet_cluster.bench.client import TimedCompletion

HEADINGS = ("Tokens/s", "First token, ms", "Between tokens, ms", "p99 pause, ms", "Hits by tier")


@dataclass(frozen=True)
class RunMetrics:
    tokens_per_s: float  # of output, from the first request to the last token
    first_token_ms: float  # the median answer's
    between_tokens_ms: float  # the median answer's mean
    pause_p99_ms: float  # of the waits between an answer's chunks
    tiers: dict[str, int]

    @classmethod
    def of(cls, answers: Sequence[TimedCompletion]) -> Self:
        seconds = max(a.times[-1] for a in answers) - min(a.sent for a in answers)
        paces = [(a.times[-1] - a.times[0]) / max(a.num_tokens - 1, 1) for a in answers]
        pauses = [later - earlier for a in answers for earlier, later in pairwise(a.times)]
        return cls(
            tokens_per_s=sum(a.num_tokens for a in answers) / seconds,
            first_token_ms=1000 * median(a.first_token_s for a in answers),
            between_tokens_ms=1000 * median(paces),
            pause_p99_ms=1000 * percentile(pauses or [0.0], 99),
            tiers=dict(Counter(a.tier for a in answers if a.tier)),
        )


def spread(values: Sequence[float]) -> str:
    """The median, and the range if there is more than one value."""
    middle = median(values)
    style = ",.1f" if abs(middle) < 100 else ",.0f"
    extent = f" ({min(values):{style}} to {max(values):{style}})" if len(values) > 1 else ""
    return f"{middle:{style}}{extent}"


def cells(runs: Sequence[RunMetrics]) -> list[str]:
    """One for each of `HEADINGS`."""
    hits = sum((Counter(run.tiers) for run in runs), Counter[str]())
    return [
        spread([run.tokens_per_s for run in runs]),
        spread([run.first_token_ms for run in runs]),
        spread([run.between_tokens_ms for run in runs]),
        spread([run.pause_p99_ms for run in runs]),
        ", ".join(f"{hits[tier]} {tier}" for tier in get_args(Tier) if hits[tier]),
    ]


# Percentiles by nearest rank, so that each is a value that was seen.


def percentile(values: Iterable[float], percent: float) -> float:
    ordered = sorted(values)
    return ordered[max(math.ceil(len(ordered) * percent / 100) - 1, 0)]
