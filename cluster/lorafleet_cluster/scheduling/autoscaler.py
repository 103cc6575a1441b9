"""How many replicas a deployment should have, given that a new one is slow to come."""

import math
from collections import deque
from itertools import pairwise
from statistics import fmean

from lorafleet_deployments.replica.reporting import Demand

# Two marks, so that a steady load between them changes nothing.
GROW_ABOVE = 0.85
SHRINK_BELOW = 0.65
WINDOW = 1 / 6  # of a start-up: how long a load must last before it counts
DRAIN = 2  # start-ups in which a backlog should be gone


class Autoscaler:
    """It gives a total, not a step, so replicas that are still starting are never ordered twice."""

    def __init__(self, startup_s: float, scale_down_after_s: float) -> None:
        self._startup_s = startup_s
        self._scale_down_after_s = scale_down_after_s
        self._samples: deque[tuple[float, Demand]] = deque()
        self._size = (-1, -1)
        self._calm_since = 0.0
        self._peak = 0  # the most that has been needed since then

    def decide(self, now: float, demand: Demand, running: int, target: int) -> int:
        """`target` is the last decision, within its bounds. Call this about once a second."""
        if not running and demand.busy:  # one must come, and only it can tell how many more
            self._samples.clear()
            self._calm_since = now
            return max(target, 1)

        window_s = WINDOW * self._startup_s
        self._samples.append((now, demand))
        while len(self._samples) > 3 and now - self._samples[1][0] >= window_s:
            self._samples.popleft()

        busy = fmean(each.busy for _, each in self._samples)
        draining = demand.backlog_s / (DRAIN * self._startup_s)
        if len(self._samples) >= 3 and now - self._samples[0][0] >= window_s:
            needed = math.ceil((busy + self._backlog_growth()) / GROW_ABOVE + draining)
            if needed > target:
                self._calm_since, self._peak = now, 0
                return needed

        enough = math.ceil(busy / SHRINK_BELOW + draining)
        if enough >= target or (running, target) != self._size:
            self._calm_since, self._peak, self._size = now, 0, (running, target)
            return target
        self._peak = max(self._peak, enough)
        return self._peak if now - self._calm_since >= self._scale_down_after_s else target

    def _backlog_growth(self) -> float:
        """Replicas' worth that arrives and is not served. Negative while a backlog drains.

        The lesser of the window's halves, so that one burst is not taken for a trend.
        """
        marks = [self._samples[index] for index in (0, len(self._samples) // 2, -1)]
        return min(
            (after.backlog_s - before.backlog_s) / max(end - start, 1e-9)
            for (start, before), (end, after) in pairwise(marks)
        )
