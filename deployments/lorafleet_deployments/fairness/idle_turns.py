"""Lets background work onto an event loop only while that stays idle for half of the time.

A loop serves its callbacks and sockets in order of arrival. With a small model it is the scarcest
resource, so a job's rows would queue there, in front of every request. They queue here instead.
"""

import asyncio
import math
import time
from collections.abc import Callable

MAX_BUSY_SHARE = 0.5  # also below the share at which gateways scale up
HOLD_S = 0.01  # after a request arrives: about what it takes to pass through a gateway and back
MAX_WAIT_S = 0.02  # for each turn, so that a job still ends on a loop that is never idle
MIN_SLEEP_S = 0.001  # uvloop takes less for none, and would spin


class IdleTurns:
    """Lets waiters go one at a time and in order, each once the loop has rested from the last."""

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self._clock, self._cpu_clock = clock, cpu_clock
        self._next = asyncio.Lock()
        self._held_until = self._last_turn = -math.inf
        self._cpu_at_last_turn = 0.0

    def hold(self) -> None:
        """Give no turn for a moment, since an interactive request has arrived."""
        self._held_until = self._clock() + HOLD_S

    async def wait(self) -> None:
        async with self._next:
            deadline = self._clock() + MAX_WAIT_S
            await asyncio.sleep(0)  # the last turn's work comes first, and is counted
            while (left := min(self._next_turn(), deadline) - self._clock()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(max(left, MIN_SLEEP_S))
            self._last_turn, self._cpu_at_last_turn = self._clock(), self._cpu_clock()

    def _next_turn(self) -> float:
        busy_s = self._cpu_clock() - self._cpu_at_last_turn
        return max(self._last_turn + busy_s / MAX_BUSY_SHARE, self._held_until)
