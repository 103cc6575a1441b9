"""Where a request's time on a replica went."""

import time
from typing import Literal

Stage = Literal["queued", "slot_wait", "fetch", "load", "prefill", "decode"]


class Laps:
    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = {}
        self._since = time.monotonic()

    def end(self, stage: Stage) -> None:
        """Counts all the time since the last call towards this stage."""
        since, self._since = self._since, time.monotonic()
        self.seconds[stage] = self.seconds.get(stage, 0) + self._since - since
