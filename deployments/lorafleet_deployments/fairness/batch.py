"""Which sequences get room in an engine's KV cache, and whose prompts its next step reads.

The built-in engine, vLLM's scheduler and the simulator each supply the cache, and decide by this.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from lorafleet_deployments.fairness.policy import (
    MIN_RUN_TOKENS,
    OUTSIZE_FACTOR,
    Allocation,
    ServiceCounter,
    Share,
    fair_order,
    most_over_share,
    preemption_victims,
)

S = TypeVar("S", bound=Hashable)

BACKFILL_FRACTION = (
    0.25  # of the room that a waiter does not need, what those who overtake it may hold
)
PREFILL_STEP_TOKENS = (
    MIN_RUN_TOKENS // 4
)  # tokens that a step of reading counts as, towards a sequence's run


@dataclass
class _Round(Generic[S]):
    """What one round of admissions has found so far."""

    first: S | None = None  # to lack room
    stuck: set[str] = field(default_factory=set)  # tenants that start no more
    # By weight, a size for which nobody gave way. Later waiters' tenants hold no less.
    refused: dict[float, int] = field(default_factory=dict)


class FairBatch(ABC, Generic[S]):
    """The cache must be able to hold any one sequence. Sizes are in any one unit."""

    def __init__(self, capacity: int) -> None:
        self.running: dict[S, int] = {}  # oldest first, with the time at which each overtook, or 0
        self.waiting: dict[S, int | None] = {}  # in order, with the time since its turn came
        self.num_preemptions = 0
        self._capacity = capacity
        self._time = 0  # in admissions
        self._prefilling: dict[S, None] = {}  # those that are running, and have a prompt to read
        self._service = ServiceCounter()
        self._least_unread: dict[S, int] = {}  # ever, since reading again is no progress
        self._steps_read: Counter[S] = Counter()  # that got further than that, in this run

    @abstractmethod
    def share(self, sequence: S) -> Share: ...

    @abstractmethod
    def allocation(self, sequence: S) -> Allocation[S]:
        """The room that it has, or would need."""

    @abstractmethod
    def num_to_prefill(self, sequence: S) -> int:
        """Of a running sequence, the tokens that must be read before it can make one."""

    @abstractmethod
    def allocate(self, sequence: S) -> int | None:
        """Gives it room for its whole prompt and returns 0, or returns the room that is lacking.

        None means that it is not ready, and so nor are its tenant's later ones.
        """

    @abstractmethod
    def evict(self, sequence: S) -> None:
        """Frees its room, so that it has to be read again."""

    def allocations(self) -> list[Allocation[S]]:
        """Of all that run. Where they share pages, each should count for the oldest alone."""
        return [self.allocation(sequence) for sequence in self.running]

    def is_protected(self, sequence: S, num_made: int) -> bool:
        """Whether it has yet to have its run, with this many tokens since it was given room."""
        return num_made + PREFILL_STEP_TOKENS * self._steps_read[sequence] < MIN_RUN_TOKENS

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        self._stop(sequence)
        for sequences in (self.waiting, self._least_unread):
            sequences.pop(sequence, None)

    def preempt_most_over_share(self) -> None:
        """For when those that run have outgrown the cache."""
        self._preempt(most_over_share(self.allocations()))

    def admit(self, budget: int) -> None:
        """Starts those whose turn it is, until each tenant has `budget` tokens to read."""
        unread: Counter[str] = Counter()
        for sequence in self._prefilling:
            unread[self.share(sequence).tenant] += self.num_to_prefill(sequence)
        round_ = _Round[S]()
        for sequence in self._in_turn():
            tenant = self.share(sequence).tenant
            if tenant in round_.stuck or unread[tenant] >= budget:
                continue
            if self._may_overtake(sequence, round_) and self._make_way(sequence, round_):
                del self.waiting[sequence]
                self._time += 1
                self.running[sequence] = 0 if round_.first is None else self._time
                self._prefilling[sequence] = None
                unread[tenant] += self.num_to_prefill(sequence)
            else:
                round_.stuck.add(tenant)

    def schedule_prefill(self, budget: int) -> list[tuple[S, int]]:
        """Gives each prompt's part of a step. The one that would leave its tenant lowest is next.

        So a short prompt goes before other tenants' long ones, and long ones take turns.
        """
        queues: dict[str, deque[S]] = {}
        for sequence in self._prefilling:
            queues.setdefault(self.share(sequence).tenant, deque()).append(sequence)

        def level_after(tenant: str, step: int = budget) -> float:
            first = queues[tenant][0]
            cost = min(self.num_to_prefill(first), step) / self.share(first).weight
            return self._service.level(tenant) + cost

        parts = []
        while budget > 0 and queues:
            sequence = queues[tenant := min(queues, key=level_after)].popleft()
            if not queues[tenant]:
                del queues[tenant]
            count = min(num_unread := self.num_to_prefill(sequence), budget)
            if count == num_unread:
                del self._prefilling[sequence]
            if num_unread - count < self._least_unread.get(sequence, math.inf):
                self._least_unread[sequence] = num_unread - count
                self._steps_read[sequence] += 1
            self._service.charge(self.share(sequence), count)
            budget -= count
            parts.append((sequence, count))
        # Not those that were served in full, or a trickle of prompts would hold the floor down.
        self._service.set_active({self.share(sequence).tenant for sequence in self._prefilling})
        return parts

    def decoding(self) -> list[S]:
        """Those that run, and whose prompts have been read."""
        return [sequence for sequence in self.running if sequence not in self._prefilling]

    def _in_turn(self) -> list[S]:
        if len({self.share(sequence).tenant for sequence in self.waiting}) < 2:
            return list(self.waiting)
        return fair_order(map(self.allocation, self.waiting), map(self.allocation, self.running))

    def _may_overtake(self, sequence: S, round_: _Round[S]) -> bool:
        """So a long prompt that does not fit holds up no short one, and still gets its turn."""
        if round_.first is None:
            return True
        size = self.allocation(sequence).size
        if OUTSIZE_FACTOR * size < self.allocation(round_.first).size:
            return True
        return not self._is_overrun(round_.first, size)

    def _is_overrun(self, waiter: S, more: int = 0) -> bool:
        taken = more + sum(self.allocation(each).size for each in self._overtakers(waiter))
        return taken > BACKFILL_FRACTION * (self._capacity - self.allocation(waiter).size)

    def _overtakers(self, waiter: S) -> list[S]:
        if (since := self.waiting[waiter]) is None:
            return []
        later = (sequence for sequence, time in self.running.items() if time > since)
        return [each for each in later if self.share(each).tenant != self.share(waiter).tenant]

    def _make_way(self, sequence: S, round_: _Round[S]) -> bool:
        """Gives it room, if need be by preempting others."""
        while (lacking := self.allocate(sequence)) and (
            others := self._in_the_way(sequence, lacking, round_)
        ):
            for each in others:
                self._preempt(each)
                round_.stuck.add(self.share(each).tenant)
        if lacking and round_.first is None:
            round_.first = sequence
            if self.waiting[sequence] is None:
                self.waiting[sequence] = self._time
        return lacking == 0

    def _in_the_way(self, sequence: S, lacking: int, round_: _Round[S]) -> list[S]:
        _, share, size, _ = self.allocation(sequence)
        if size >= round_.refused.get(share.weight, math.inf) or all(
            self.share(each).tenant == share.tenant for each in self.running
        ):
            return []
        held = self.allocations()
        if round_.first is not None:  # or in a crowd, each short prompt would pause a long answer
            held = [allocation._replace(is_protected=True) for allocation in held]
        if ahead := preemption_victims(held, share, size, lacking):
            return ahead
        round_.refused[share.weight] = size
        if not self._is_overrun(sequence):
            return []
        # More may keep coming, so it takes back their room once nothing older is in its way.
        overtakers, youngest = set(self._overtakers(sequence)), []
        for allocation in reversed(held):
            if lacking > 0 and allocation.item in overtakers:
                youngest.append(allocation.item)
                lacking -= allocation.size
        return youngest if lacking <= 0 else []

    def _preempt(self, sequence: S) -> None:
        self.evict(sequence)
        self._stop(sequence)
        self.waiting = {sequence: None} | self.waiting
        self.num_preemptions += 1

    def _stop(self, sequence: S) -> None:
        for sequences in (self.running, self._prefilling, self._steps_read):
            sequences.pop(sequence, None)
