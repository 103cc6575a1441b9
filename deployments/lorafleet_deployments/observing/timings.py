"""Where a request's time on a replica went."""

import time
from collections.abc import Iterator
from typing import Literal

Stage = Literal["queued", "slot_wait", "fetch", "load", "prefill", "decode"]


class Laps:
    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = {}
        self._since = time.monotonic()
        self._runs: list[tuple[Stage, float, float]] = []  # a stage, its start and its end

    def end(self, stage: Stage) -> None:
        """Counts all the time since the last call towards this stage."""
        since, self._since = self._since, time.monotonic()
        self.seconds[stage] = self.seconds.get(stage, 0) + self._since - since
        if self._runs and self._runs[-1][0] == stage:
            _, since, _ = self._runs.pop()
        self._runs.append((stage, since, self._since))

    def periods(self) -> Iterator[tuple[Stage, int, int]]:
        """Each unbroken stay in a stage, from and to, in nanoseconds of Unix time."""
        offset = time.time_ns() - time.monotonic_ns()
        for stage, start, end in self._runs:
            yield stage, offset + int(start * 1e9), offset + int(end * 1e9)
