"""Decides how many replicas a deployment needs, given that a new one is slow to start.

`serve/autoscaling.py` runs this in Serve, and adds the rule for cordoned replicas.
"""

import math
from collections import deque
from itertools import pairwise
from statistics import fmean

from lorafleet_deployments.replica.reporting import Demand

# Utilization thresholds. There are two, so that a steady load between them changes nothing.
SCALE_UP_ABOVE = 0.85
SCALE_DOWN_BELOW = 0.65
WINDOW_STARTUPS = 1 / 6  # how long a load must last before it counts, in start-up times
BACKLOG_STARTUPS = 2  # how soon a backlog should be gone, in start-up times


class Autoscaler:
    """Turns samples of demand into a replica count.

    It gives a total, not a step, so replicas that are still starting are never ordered twice.
    """

    def __init__(self, startup_s: float, scale_down_after_s: float) -> None:
        self._startup_s = startup_s
        self._scale_down_after_s = scale_down_after_s
        self._samples: deque[tuple[float, Demand]] = deque()
        self._size: tuple[int, int] | None = None  # the running and target replicas, as last seen
        self._underused_since = 0.0
        self._peak = 0  # the most that has been needed since then

    def decide(self, now: float, demand: Demand, running: int, target: int) -> int:
        """Return the number of replicas to have. Call this about once a second.

        `target` is the last decision, clamped to the deployment's bounds.
        """
        if not running and demand.busy:  # wake one replica: only it can tell how many are needed
            self._samples.clear()
            self._underused_since = now
            return max(target, 1)

        window_s = WINDOW_STARTUPS * self._startup_s
        self._samples.append((now, demand))
        while len(self._samples) > 3 and now - self._samples[1][0] >= window_s:
            self._samples.popleft()

        busy = fmean(each.busy for _, each in self._samples)
        for_backlog = demand.backlog_s / (BACKLOG_STARTUPS * self._startup_s)
        if len(self._samples) >= 3 and now - self._samples[0][0] >= window_s:
            needed = math.ceil((busy + self._backlog_growth()) / SCALE_UP_ABOVE + for_backlog)
            if needed > target:
                self._underused_since, self._peak = now, 0
                return needed

        enough = math.ceil(busy / SCALE_DOWN_BELOW + for_backlog)
        if enough >= target or (running, target) != self._size:
            self._underused_since, self._peak, self._size = now, 0, (running, target)
            return target
        self._peak = max(self._peak, enough)
        return self._peak if now - self._underused_since >= self._scale_down_after_s else target

    def _backlog_growth(self) -> float:
        """Return how fast the backlog grows, in replicas' worth of work. Negative while it drains.

        It is the lesser of the window's two halves, so that one burst is not taken for a trend.
        """
        points = [self._samples[index] for index in (0, len(self._samples) // 2, -1)]
        return min(
            (after.backlog_s - before.backlog_s) / max(end - start, 1e-9)
            for (start, before), (end, after) in pairwise(points)
        )
