"""A run's throughput and latency, and summaries of several runs."""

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
    first_token_ms: float  # the median over the answers
    between_tokens_ms: float  # the median of each answer's mean
    pause_p99_ms: float  # of the waits between an answer's chunks
    tiers: dict[str, int]  # how many requests found their adapter in each

    @classmethod
    def of(cls, answers: Sequence[TimedCompletion]) -> Self:
        seconds = max(a.times[-1] for a in answers) - min(a.sent for a in answers)
        per_token = [(a.times[-1] - a.times[0]) / max(a.num_tokens - 1, 1) for a in answers]
        pauses = [later - earlier for a in answers for earlier, later in pairwise(a.times)]
        return cls(
            tokens_per_s=sum(a.num_tokens for a in answers) / seconds,
            first_token_ms=1000 * median(a.first_token_s for a in answers),
            between_tokens_ms=1000 * median(per_token),
            pause_p99_ms=1000 * percentile(pauses or [0.0], 99),
            tiers=dict(Counter(a.tier for a in answers if a.tier)),
        )


def format_spread(values: Sequence[float]) -> str:
    """Format the median, with the range if there is more than one value."""
    middle = median(values)
    style = ",.1f" if abs(middle) < 100 else ",.0f"
    extent = f" ({min(values):{style}} to {max(values):{style}})" if len(values) > 1 else ""
    return f"{middle:{style}}{extent}"


def table_cells(runs: Sequence[RunMetrics]) -> list[str]:
    """Summarize several runs, with one cell for each of `HEADINGS`."""
    hits = sum((Counter(run.tiers) for run in runs), Counter[str]())
    return [
        format_spread([run.tokens_per_s for run in runs]),
        format_spread([run.first_token_ms for run in runs]),
        format_spread([run.between_tokens_ms for run in runs]),
        format_spread([run.pause_p99_ms for run in runs]),
        ", ".join(f"{hits[tier]} {tier}" for tier in get_args(Tier) if hits[tier]),
    ]


def percentile(values: Iterable[float], percent: float) -> float:
    """Return a percentile by nearest rank, so that it is a value that was seen."""
    ordered = sorted(values)
    return ordered[max(math.ceil(len(ordered) * percent / 100) - 1, 0)]
