"""A replica's requests, and those that gateways have queued for its pool."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cachetools import TTLCache

from lorafleet_deployments.reporting.demand import Demand, demand
from lorafleet_store.pace import Pace
from lorafleet_store.work import Limits, Task, Work

QUEUE_NOTE_S = 1.0  # how often a gateway tells of its queue
IN_USE_S = 3.0  # longer than the gap between two samples, which a short request can fall into


class Workload:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.by_gateway: dict[str, Work] = {}
        self._queued: TTLCache[str, Work] = TTLCache(math.inf, ttl=2.5 * QUEUE_NOTE_S)
        self._last_use = -math.inf
        self._on_change = on_change

    @contextmanager
    def counting(self, gateway: str, task: Task) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with each number of new tokens."""

        def advance(num_tokens: int) -> None:
            if not task.output_tokens:  # later tokens can wait for the next report
                self._on_change()
            work.advance(task, num_tokens)

        work = self.by_gateway.setdefault(gateway, Work())
        work.add(task)
        self._on_change()
        try:
            yield advance
        finally:
            work.remove(task)
            if not work.requests:
                del self.by_gateway[gateway]
            self._last_use = time.monotonic()
            self._on_change()

    def note_queue(self, gateway: str, work: Work) -> None:
        self._queued[gateway] = work

    def demand(self, limits: Limits, pace: Pace) -> Demand:
        work = Work.total([*self.by_gateway.values(), *self._queued.values()])
        if time.monotonic() - self._last_use < IN_USE_S:
            work.requests = max(work.requests, 1)
        return demand(work, limits, pace)
