"""Percentiles by nearest rank, so that each is a value that was seen."""

import math
from collections.abc import Iterable


def percentile(values: Iterable[float], percent: float) -> float:
    ordered = sorted(values)
    return ordered[max(math.ceil(len(ordered) * percent / 100) - 1, 0)]
