"""Lets background work onto an event loop only when that has nothing else to do.

A loop serves its callbacks and sockets in order of arrival. With a small model it is the scarcest
resource, so a job's rows would queue there, in front of every request. They queue here instead.
"""

import asyncio
import math
import time
from collections.abc import Callable

IDLE_ROUND_S = 1e-4  # of CPU. A round of the loop that takes less had next to nothing in it
HOLD_S = 0.01  # after a request arrives: about what it takes to pass through a gateway and back
MAX_WAIT_S = 0.02  # for each turn, so that a job still ends on a loop that is never idle


class IdleTurns:
    """Lets waiters go one at a time and in order, each once the loop has fallen idle."""

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self._clock, self._cpu_clock = clock, cpu_clock
        self._next = asyncio.Lock()
        self._held_until = -math.inf

    def hold(self) -> None:
        """Give no turn for a moment, since an interactive request has arrived."""
        self._held_until = self._clock() + HOLD_S

    async def wait(self) -> None:
        async with self._next:
            deadline = self._clock() + MAX_WAIT_S
            while (now := self._clock()) < deadline:
                began = self._cpu_clock()
                await asyncio.sleep(max(min(self._held_until, deadline) - now, 0))
                if self._cpu_clock() - began < IDLE_ROUND_S and self._clock() >= self._held_until:
                    return
