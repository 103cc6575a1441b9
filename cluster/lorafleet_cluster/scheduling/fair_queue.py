"""The gateway's queue for when every replica is full. The least served tenant goes next.

This is the Virtual Token Counter of Sheng et al., "Fairness in Serving Large Language Models".
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import TypeAlias

from lorafleet_cluster.scheduling.view import ScheduledRequest

OUTPUT_COST = 2  # an output token counts as this many prompt tokens

# A priority, an adapter and its pools. All the requests of one lane fit the same replicas.
Lane: TypeAlias = tuple[int, str | None, tuple[str, ...]]


@dataclass(slots=True)
class _TenantCounter:
    service: float = 0.0  # tokens, divided by the tenant's weight
    weight: float = 1.0
    num_queued: int = 0
    has_priorities: bool = False
    # Served round-robin within a priority, and each lane oldest first.
    lanes: dict[Lane, dict[ScheduledRequest, None]] = field(default_factory=dict)
    # Those that started under contention. They keep the counter alive.
    running: set[ScheduledRequest] = field(default_factory=set)

    def lanes_in_order(self) -> Iterable[Lane]:
        return sorted(self.lanes, key=itemgetter(0)) if self.has_priorities else self.lanes


def _lane_of(request: ScheduledRequest) -> Lane:
    return request.priority, request.digest, request.pools


class FairQueue:
    """Orders queued requests by how many tokens each tenant has been served.

    A tenant has a counter only under contention, so capacity that nobody else wanted is free.
    """

    def __init__(self, adapters_take_turns: bool = True) -> None:
        """Without `adapters_take_turns`, each of a tenant's adapters is served to its end."""
        self.max_lead = math.inf  # tokens
        self._adapters_take_turns = adapters_take_turns
        self._counters: dict[str, _TenantCounter] = {}
        self._waiting: dict[str, _TenantCounter] = {}
        self._last_served = 0.0
        self._num_queued = 0

    def __len__(self) -> int:
        return self._num_queued

    def __iter__(self) -> Iterator[ScheduledRequest]:
        for counter in self._waiting.values():
            for requests in counter.lanes.values():
                yield from requests

    def push(self, request: ScheduledRequest) -> None:
        counter = self._counters.setdefault(request.tenant, _TenantCounter())
        counter.weight = request.weight
        if not counter.lanes:  # time away earns no credit
            least = min((a.service for a in self._waiting.values()), default=self._last_served)
            counter.service = max(counter.service, least)
            self._waiting[request.tenant] = counter
        counter.lanes.setdefault(_lane_of(request), {})[request] = None
        counter.has_priorities |= request.priority != 0
        counter.num_queued += 1
        self._num_queued += 1

    def has_room(self, tenant: str, size: int, num_requests: int = 1) -> bool:
        """Return whether a queue of `size` can take more of this tenant's requests.

        A tenant may hold only as much as is still free, so a flood always leaves room for others.
        One with nothing queued may bring more at once, but that takes no more room from them.
        """
        free = size
        for count in sorted((each.num_queued for each in self._waiting.values()), reverse=True):
            free -= min(count, math.ceil(free / 2))
        counter = self._waiting.get(tenant)
        return (counter.num_queued + num_requests if counter else 1) <= free

    def has_queued(self, tenant: str) -> bool:
        return tenant in self._waiting

    def pools(self) -> set[str]:
        """Return the pools that could serve some queued request."""
        lanes = (lane for counter in self._waiting.values() for lane in counter.lanes)
        return {pool for _, _, pools in lanes for pool in pools}

    def first(self, fits: Callable[[ScheduledRequest, bool], bool]) -> ScheduledRequest | None:
        """Return the next request that `fits`, skipping those that do not so that nothing idles.

        `fits` is also told whether the request's tenant has been served more than all the others.
        """
        counters = sorted(self._waiting.values(), key=attrgetter("service"))
        for counter in counters:
            # A tenant that is skipped for lack of a slot must not build up unlimited credit.
            lead = self.max_lead / counter.weight
            counter.service = min(counter.service, counters[0].service + lead)
            is_furthest_ahead = counter is counters[-1] and counter.service > counters[0].service
            for lane in counter.lanes_in_order():
                if fits(request := next(iter(counter.lanes[lane])), is_furthest_ahead):
                    return request
        return None

    def start(self, request: ScheduledRequest) -> None:
        """Charge for the prompt. Call this for every dispatched request, queued or not."""
        if counter := self._counters.get(request.tenant):
            was_queued = self._dequeue(counter, request)
            if was_queued:
                self._last_served = counter.service
            if was_queued or counter.lanes:
                counter.running.add(request)
                shared = request.group.prompt_tokens / request.group.size if request.group else 0
                counter.service += (request.unshared_tokens + shared) / counter.weight

    def advance(self, request: ScheduledRequest, num_tokens: int) -> None:
        """Charge for new output tokens."""
        if counter := self._counters.get(request.tenant):
            counter.service += OUTPUT_COST * num_tokens / counter.weight

    def remove(self, request: ScheduledRequest) -> None:
        """Forget a request that has ended, queued or not."""
        if counter := self._counters.get(request.tenant):
            self._dequeue(counter, request)
            counter.running.discard(request)
            if not counter.lanes and not counter.running:
                del self._counters[request.tenant]

    def _dequeue(self, counter: _TenantCounter, request: ScheduledRequest) -> bool:
        lane = _lane_of(request)
        if request not in counter.lanes.get(lane, ()):
            return False
        requests = counter.lanes[lane]
        del requests[request]
        counter.num_queued -= 1
        self._num_queued -= 1
        if not requests:
            del counter.lanes[lane]
        elif self._adapters_take_turns:
            counter.lanes[lane] = counter.lanes.pop(lane)
        if not counter.lanes:
            del self._waiting[request.tenant]
        return True
