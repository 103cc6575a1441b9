"""Fair admission, preemption and chunked prefill for an engine's batch.

The built-in engine, vLLM's scheduler and the simulator each subclass `FairBatch`. The subclass
supplies the KV cache, and the decisions are made here.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from lorafleet_deployments.fairness.policy import (
    MIN_RUN_TOKENS,
    OUTSIZE_FACTOR,
    Allocation,
    ServiceCounter,
    Share,
    background_victims,
    fair_order,
    most_over_share,
    preemption_victims,
)

S = TypeVar("S", bound=Hashable)

# Sequences that overtake a blocked waiter may hold this much of the cache that it does not need.
BACKFILL_FRACTION = 0.25
# What one step of prefill counts as, towards a sequence's minimum run.
PREFILL_STEP_TOKENS = MIN_RUN_TOKENS // 4
# A step of background work alone has at most this many tokens, since an arrival may wait for it.
# That is about the fewest with which a GPU's arithmetic is busy.
BACKGROUND_STEP_TOKENS = 512
# Beside interactive answers, it may fill this part of a step, which mostly waits for memory anyway.
LIGHT_STEP_FRACTION = 1 / 32
# Or it may add this part of their rows, so that it still ends on a replica that is never idle.
BACKGROUND_ROW_FRACTION = 1 / 8


@dataclass
class _AdmissionRound(Generic[S]):
    """What one call of `FairBatch.admit` has found so far."""

    head: S | None = None  # the first waiter that did not fit
    blocked: set[str] = field(default_factory=set)  # tenants that start no more in this round
    # By weight, a size for which nobody could be preempted. Later waiters' tenants hold no less.
    refused: dict[float, int] = field(default_factory=dict)


class FairBatch(ABC, Generic[S]):
    """An engine's running and waiting sequences, with the KV cache shared by weight.

    The cache must be able to hold any one sequence. Sizes are in any one unit, such as tokens or
    blocks.

    An engine plans a step's interactive work with `admit`, `decoding` and `schedule_prefill`. If
    that has no prompts, `schedule_background` adds to it.
    """

    def __init__(self, capacity: int) -> None:
        # Oldest first, each with the time at which it overtook a blocked waiter, or 0.
        self.running: dict[S, int] = {}
        # In order, each with the time at which it was first blocked at the head, or None.
        self.waiting: dict[S, int | None] = {}
        self.background: dict[S, None] = {}  # running or waiting
        self.num_preemptions = 0
        self._capacity = capacity
        self._time = 0  # counts admissions
        self._prefilling: dict[S, None] = {}  # running sequences with tokens left to prefill
        self._services = ServiceCounter(), ServiceCounter()  # by `is_background`
        # The fewest tokens that each has ever had left. Recomputing is no progress.
        self._fewest_to_prefill: dict[S, int] = {}
        self._prefill_steps: Counter[S] = Counter()  # that made progress, since its admission

    @abstractmethod
    def share(self, sequence: S) -> Share:
        """Return the sequence's tenant and weight."""

    @abstractmethod
    def allocation(self, sequence: S) -> Allocation[S]:
        """Return the space that the sequence holds, or would need."""

    @abstractmethod
    def num_to_prefill(self, sequence: S) -> int:
        """Return how many tokens a running sequence must prefill before it can decode."""

    @abstractmethod
    def allocate(self, sequence: S) -> int | None:
        """Allocate space for the whole prompt and return 0, or return how much is lacking.

        None means that the sequence is not ready, which also blocks its tenant's later ones.
        """

    @abstractmethod
    def evict(self, sequence: S) -> None:
        """Free the sequence's space, so that it has to be recomputed."""

    def allocations(self) -> list[Allocation[S]]:
        """Return the running sequences' allocations, oldest first.

        Where sequences share pages, override this to count each page for the oldest alone.
        """
        return [self.allocation(sequence) for sequence in self.running]

    def is_protected(self, sequence: S, num_generated: int) -> bool:
        """Whether it is short of its minimum run, with this many tokens since its admission."""
        return num_generated + PREFILL_STEP_TOKENS * self._prefill_steps[sequence] < MIN_RUN_TOKENS

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None
        if self.share(sequence).is_background:
            self.background[sequence] = None

    def remove(self, sequence: S) -> None:
        self._stop(sequence)
        for sequences in (self.waiting, self.background, self._fewest_to_prefill):
            sequences.pop(sequence, None)

    @property
    def has_interactive(self) -> bool:
        return len(self.running) + len(self.waiting) > len(self.background)

    def preempt_most_over_share(self) -> None:
        """Preempt one sequence. Call it when the running ones have outgrown the cache."""
        self._preempt(most_over_share(self.allocations()))

    def admit(self, budget: int, is_background: bool = False) -> None:
        """Start waiters in fair order, until each tenant has `budget` tokens to prefill."""
        to_prefill: Counter[str] = Counter()
        for sequence in self._of_class(self._prefilling, is_background):
            to_prefill[self.share(sequence).tenant] += self.num_to_prefill(sequence)
        round_ = _AdmissionRound[S]()
        for sequence in self._waiters_in_order(is_background):
            tenant = self.share(sequence).tenant
            if tenant in round_.blocked or to_prefill[tenant] >= budget:
                continue
            if self._may_overtake(sequence, round_) and self._allocate_or_preempt(sequence, round_):
                del self.waiting[sequence]
                self._time += 1
                self.running[sequence] = 0 if round_.head is None else self._time
                self._prefilling[sequence] = None
                to_prefill[tenant] += self.num_to_prefill(sequence)
            else:
                round_.blocked.add(tenant)

    def schedule_prefill(self, budget: int, is_background: bool = False) -> list[tuple[S, int]]:
        """Divide a step's token budget between prompts, and return each one's chunk size.

        Next is the prompt that would leave its tenant least served. So a short prompt goes before
        other tenants' long ones, and long ones alternate.
        """
        queues: dict[str, deque[S]] = {}
        service = self._services[is_background]
        for sequence in self._of_class(self._prefilling, is_background):
            queues.setdefault(self.share(sequence).tenant, deque()).append(sequence)

        def level_after(tenant: str, step: int = budget) -> float:
            first = queues[tenant][0]
            cost = min(self.num_to_prefill(first), step) / self.share(first).weight
            return service.level(tenant) + cost

        chunks = []
        while budget > 0 and queues:
            sequence = queues[tenant := min(queues, key=level_after)].popleft()
            if not queues[tenant]:
                del queues[tenant]
            count = min(num_left := self.num_to_prefill(sequence), budget)
            if count == num_left:
                del self._prefilling[sequence]
            if num_left - count < self._fewest_to_prefill.get(sequence, math.inf):
                self._fewest_to_prefill[sequence] = num_left - count
                self._prefill_steps[sequence] += 1
            service.charge(self.share(sequence), count)
            budget -= count
            chunks.append((sequence, count))
        # Not those that were served in full, or a trickle of prompts would hold the floor down.
        unserved = self._of_class(self._prefilling, is_background)
        service.set_active({self.share(sequence).tenant for sequence in unserved})
        return chunks

    def decoding(self, is_background: bool = False) -> list[S]:
        """Return the running sequences that have finished prefill."""
        running = self._of_class(self.running, is_background)
        return [sequence for sequence in running if sequence not in self._prefilling]

    def schedule_background(self, step_tokens: int) -> tuple[list[S], list[tuple[S, int]]]:
        """Return the background sequences that decode in a step, and the chunks of prompts.

        Call it only for a step with no interactive prompt, whose first token it would delay.
        """
        if not self.background or self._of_class(self.waiting, is_background=False):
            return [], []
        budget = min(step_tokens, BACKGROUND_STEP_TOKENS)
        if rows := len(self.decoding()):
            beside = max(LIGHT_STEP_FRACTION * step_tokens - rows, BACKGROUND_ROW_FRACTION * rows)
            budget = max(min(int(beside), budget - rows), 0)
        decoding = self.decoding(is_background=True)[:budget]
        self.admit(budget - len(decoding), is_background=True)
        return decoding, self.schedule_prefill(budget - len(decoding), is_background=True)

    def resume_prefill(self, sequence: S) -> None:
        """Take note that a running sequence has more to prefill after all."""
        if sequence not in self._prefilling:  # put it back, in order of admission
            self._prefilling = {
                each: None for each in self.running if each is sequence or each in self._prefilling
            }

    def _of_class(self, sequences: Iterable[S], is_background: bool) -> list[S]:
        return [each for each in sequences if (each in self.background) == is_background]

    def _waiters_in_order(self, is_background: bool) -> list[S]:
        waiting = self._of_class(self.waiting, is_background)
        if len({self.share(sequence).tenant for sequence in waiting}) < 2:
            return waiting
        running = self._of_class(self.running, is_background)
        return fair_order(map(self.allocation, waiting), map(self.allocation, running))

    def _may_overtake(self, sequence: S, round_: _AdmissionRound[S]) -> bool:
        """Whether it may backfill past the blocked head of the queue.

        A long prompt that does not fit thus holds up no short one, and still does not starve.
        """
        if round_.head is None:
            return True
        size = self.allocation(sequence).size
        if OUTSIZE_FACTOR * size < self.allocation(round_.head).size:
            return True
        return not self._exceeds_backfill(round_.head, size)

    def _exceeds_backfill(self, waiter: S, more: int = 0) -> bool:
        """Whether those that overtook the waiter, plus `more`, exceed the backfill limit."""
        taken = more + sum(self.allocation(each).size for each in self._overtakers(waiter))
        return taken > BACKFILL_FRACTION * (self._capacity - self.allocation(waiter).size)

    def _overtakers(self, waiter: S) -> list[S]:
        if (since := self.waiting[waiter]) is None:
            return []
        later = (sequence for sequence, time in self.running.items() if time > since)
        return [each for each in later if self.share(each).tenant != self.share(waiter).tenant]

    def _allocate_or_preempt(self, sequence: S, round_: _AdmissionRound[S]) -> bool:
        """Allocate its space, preempting others if need be. Return whether it fits."""
        while (lacking := self.allocate(sequence)) and (
            victims := self._victims_for(sequence, lacking, round_)
        ):
            for each in victims:
                self._preempt(each)
                if each not in self.background:
                    round_.blocked.add(self.share(each).tenant)
        if lacking and round_.head is None:
            round_.head = sequence
            if self.waiting[sequence] is None:
                self.waiting[sequence] = self._time
        return lacking == 0

    def _victims_for(self, sequence: S, lacking: int, round_: _AdmissionRound[S]) -> list[S]:
        if sequence in self.background:
            return []
        if self.background and (victims := background_victims(self.allocations(), lacking)):
            return victims
        _, share, size, _ = self.allocation(sequence)
        if size >= round_.refused.get(share.weight, math.inf) or all(
            self.share(each).tenant == share.tenant for each in self.running
        ):
            return []
        held = self.allocations()
        if round_.head is not None:
            # Otherwise, in a crowd, each short prompt would preempt a long answer.
            held = [allocation._replace(is_protected=True) for allocation in held]
        if victims := preemption_victims(held, share, size, lacking):
            return victims
        round_.refused[share.weight] = size
        if not self._exceeds_backfill(sequence):
            return []
        # Overtakers may keep coming, so it takes back their space once nothing older is in its way.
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
        for sequences in (self.running, self._prefilling, self._prefill_steps):
            sequences.pop(sequence, None)
