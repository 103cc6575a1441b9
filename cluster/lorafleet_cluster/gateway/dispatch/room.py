"""How much a gateway takes on for one base, and the refusal of the rest."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from lorafleet.errors import OverloadedError
from lorafleet_cluster.gateway.lookup.directory import Model
from lorafleet_cluster.gateway.tally import Tally
from lorafleet_cluster.scheduling.scheduler import Scheduler
from lorafleet_deployments.settings import BaseSource

QUEUED_BATCHES, LEAST_QUEUE = 8, 256  # for a queue's size, unless it is configured
LONGEST_RETRY_S = 10


class Room:
    def __init__(self, source: BaseSource, scheduler: Scheduler, max_queued: int | None) -> None:
        self._open = Tally()
        self._scheduler = scheduler
        self._max_queued = max_queued
        self.fit(source)

    def fit(self, source: BaseSource) -> None:
        batch = sum(pool.max_requests * pool.max_replicas for pool in source.pools)
        self._queue_size = self._max_queued or max(QUEUED_BATCHES * batch, LEAST_QUEUE)
        self._most_open = self._queue_size + batch

    def check(self, tenant: str, model: Model, num_answers: int) -> None:
        if self._scheduler.has_room(tenant, self._queue_size, num_answers):
            return
        # The queue may be full of requests for the base's other pools.
        if not any(r.takes_any for p in model.pools for r in self._scheduler.pools[p.name].serving):
            raise self._refusal(f"The queue for {model.base.id} is too full for this tenant", model)

    @contextmanager
    def holding(self, tenant: str, model: Model) -> Iterator[None]:
        """A request takes memory outside the queue too: in planning, and until it is read."""
        with self._open.one_more(tenant) as num_open:
            if num_open > self._most_open:
                raise self._refusal(f"This tenant has {self._most_open} requests open", model)
            yield

    def _refusal(self, cause: str, model: Model) -> OverloadedError:
        hold_s = min(self._scheduler.pools[pool.name].pace.hold for pool in model.pools)
        wait_s = min(math.ceil(hold_s), LONGEST_RETRY_S)  # a whole batch has ended by then
        return OverloadedError(f"{cause}. Try again in {wait_s} s.", retry_after=wait_s)
