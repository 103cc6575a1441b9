"""Learns from the engine's own steps how a step's time grows with its rows."""

from math import log

import numpy as np

KNOTS = np.log([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 288])  # rows
# An exponent is 0 where a step is bound by memory, and 1 where it is bound by arithmetic.
PRIOR_EXPONENT, PRIOR_VARIANCE = 0.5, 0.25
DRIFT_VARIANCE = 3e-4  # of an exponent, for each comparison
NOISE = 0.15  # in the logarithm of two steps' ratio. Outliers are clipped


class StepCosts:
    """Between two knots, time is a power of the rows. A Kalman filter follows the exponents.

    It compares only consecutive steps of the same sequences. That cancels their contexts' lengths,
    their adapters and the machine's load, which all move a step's time more than drafts do.
    """

    def __init__(self, step_tokens: int) -> None:
        # For each number of rows, how far its logarithm reaches past each knot, up to the next.
        log_rows = np.log(np.arange(step_tokens + 1).clip(1))[:, None]
        self._reach = log_rows.clip(KNOTS[:-1], KNOTS[1:]) - KNOTS[:-1]
        self._exponents = np.full(len(KNOTS) - 1, PRIOR_EXPONENT)
        self._covariance = PRIOR_VARIANCE * np.eye(len(self._exponents))

    def slowdowns(self, rows: int, most_rows: int) -> list[float]:
        """Return the time of a step of `rows`, and of each up to `most_rows`, over the first's."""
        log_times = self._reach[rows : most_rows + 1] @ self._exponents
        slowdowns: list[float] = np.exp(log_times - log_times[0]).tolist()
        return slowdowns

    def compare(self, rows: int, other_rows: int, ratio: float) -> None:
        """Learn that a step of `rows` took `ratio` times as long as one of `other_rows`."""
        reach = self._reach[rows] - self._reach[other_rows]
        self._covariance += np.diag(DRIFT_VARIANCE * (self._covariance.diagonal() < PRIOR_VARIANCE))
        spread = self._covariance @ reach
        variance = reach @ spread + NOISE**2
        limit = 2 * variance**0.5
        error = min(max(log(ratio) - reach @ self._exponents, -limit), limit)
        self._exponents = (self._exponents + spread * error / variance).clip(0)
        self._covariance -= np.outer(spread, spread) / variance
