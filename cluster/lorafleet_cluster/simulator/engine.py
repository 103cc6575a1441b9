"""Continuous batching with chunked prefill, shared between tenants as the real engines share it."""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from lorafleet_cluster.simulator.clock import Clock
from lorafleet_cluster.simulator.hardware import HardwareModel
from lorafleet_cluster.simulator.workload import SimulatedRequest
from lorafleet_deployments.fairness.batch import FairBatch
from lorafleet_deployments.fairness.policy import Allocation, Share

LONGEST_RUN = 32  # decode steps that are one event, and are taken to last alike
PART_TOKENS = 256  # after the first, tokens are told of in parts of this many


class SimulatedEngine(FairBatch[SimulatedRequest]):
    def __init__(
        self,
        clock: Clock,
        hardware: HardwareModel,
        kv_tokens: int,
        emit: Callable[[SimulatedRequest, int], None],
    ) -> None:
        super().__init__(kv_tokens)
        self._clock = clock
        self._step = hardware.step
        self._reserves_kv = hardware.reserves_kv
        self._kv_tokens = kv_tokens
        self._emit = emit
        self._stalls: deque[tuple[float, Callable[[], None]]] = deque()
        self._pausing: dict[SimulatedRequest, Callable[[], None]] = {}
        self._unread: dict[SimulatedRequest, int] = {}
        self._decoding: list[
            tuple[int, int, int, SimulatedRequest]
        ] = []  # by the step that ends a part
        self._part_began: dict[SimulatedRequest, int] = {}  # the step, for each of those
        self._order = itertools.count()
        self._adapters: Counter[str] = Counter()
        self._rank = self._context = self._reserved = self._num_steps = 0
        self._is_busy = False
        self._run = (0.0, 0.0, 0)  # the steps under way: their start, each one's time, and number

    def add(self, sequence: SimulatedRequest) -> None:
        super().add(sequence)
        self._interrupt()

    def pause(self, call: SimulatedRequest, then: Callable[[], None]) -> None:
        """Takes it out after this step, unless that is its last."""
        self._pausing[call] = then
        self._interrupt()

    def stall(self, seconds: float, then: Callable[[], None]) -> None:
        self._stalls.append((seconds, then))
        self._interrupt()

    def share(self, sequence: SimulatedRequest) -> Share:
        return sequence.share

    def allocation(self, sequence: SimulatedRequest) -> Allocation[SimulatedRequest]:
        made = sequence.task.output_tokens + self._num_untold(sequence)
        answer = sequence.request.output_tokens if self._reserves_kv else made
        is_new = self.is_protected(sequence, made - sequence.admitted_with)
        return Allocation(sequence, sequence.share, sequence.prompt_tokens + answer, is_new)

    def num_to_prefill(self, sequence: SimulatedRequest) -> int:
        return self._unread[sequence]

    def allocate(self, sequence: SimulatedRequest) -> int:
        used = self._reserved if self._reserves_kv else self._context + sum(self._unread.values())
        if not (lacking := max(used + self.allocation(sequence).size - self._kv_tokens, 0)):
            sequence.admitted_with = sequence.task.output_tokens
            self._unread[sequence] = sequence.prompt_tokens + sequence.admitted_with
            self._count(sequence, 1)
        return lacking

    def evict(self, sequence: SimulatedRequest) -> None:
        if sequence in self._part_began:
            num_untold = self._num_untold(sequence)
            del self._part_began[sequence]
            self._decoding = sorted(each for each in self._decoding if each[-1] is not sequence)
            if num_untold:
                self._emit(sequence, num_untold)
        length = sequence.prompt_tokens + sequence.task.output_tokens
        self._context -= length - self._unread.pop(sequence, 0)
        self._count(sequence, -1)

    def _num_untold(self, call: SimulatedRequest) -> int:
        return self._num_steps - self._part_began.get(call, self._num_steps)

    def _interrupt(self) -> None:
        start, seconds, count = self._run
        if not self._is_busy:
            self._is_busy = True
            self._clock.after(0, self._begin)  # so that those who come together start together
        elif count > 1 and (begun := math.floor((self._clock.now - start) / seconds) + 1) < count:
            self._schedule((start, seconds, begun), [])

    def _begin(self) -> None:
        while self._pausing:
            call, then = self._pausing.popitem()
            if call in self.running:
                self.evict(call)
            self.remove(call)
            then()
        if self._stalls:
            seconds, then = self._stalls.popleft()
            self._clock.after(seconds, then)
            self._clock.after(seconds, self._begin)
            return
        prefill, completed = self._take_prompts()
        if not (decode := len(self._decoding)) and not prefill:
            self._is_busy = False
            return
        count = 1 if prefill else min(self._decoding[0][0] - self._num_steps, LONGEST_RUN)
        context = self._context + decode * (count - 1) / 2
        seconds = self._step.seconds(prefill, decode, context, len(self._adapters), self._rank)
        self._schedule((self._clock.now, seconds, count), completed)

    def _take_prompts(self) -> tuple[int, list[SimulatedRequest]]:
        while self._context > self._kv_tokens:
            self.preempt_most_over_share()
        if self.waiting:
            self.admit(self._step.tokens - len(self._decoding))
        taken, completed = 0, []
        for call, count in self.schedule_prefill(self._step.tokens - len(self._decoding)):
            taken += count
            self._unread[call] -= count
            if not self._unread[call]:
                del self._unread[call]
                completed.append(call)
        self._context += taken
        return taken, completed

    def _schedule(self, run: tuple[float, float, int], completed: list[SimulatedRequest]) -> None:
        start, seconds, count = self._run = run
        self._clock.at(start + seconds * count, partial(self._end, run, completed))

    def _end(self, run: tuple[float, float, int], completed: list[SimulatedRequest]) -> None:
        if run != self._run:  # it was cut short
            return
        self._run = (0.0, 0.0, 0)
        self._num_steps += run[2]
        self._context += run[2] * len(self._decoding) + len(completed)
        for call in completed:
            self._yield(call, 1)
        while self._decoding and self._decoding[0][0] == self._num_steps:
            _, _, num_tokens, call = heapq.heappop(self._decoding)
            self._yield(call, num_tokens)
        self._begin()

    def _yield(self, call: SimulatedRequest, num_tokens: int) -> None:
        left = call.request.output_tokens - call.task.output_tokens - num_tokens
        if part := min(left, PART_TOKENS):
            heapq.heappush(self._decoding, (self._num_steps + part, next(self._order), part, call))
            self._part_began[call] = self._num_steps
        else:
            self._context -= call.prompt_tokens + call.request.output_tokens
            self._count(call, -1)
            self._part_began.pop(call, None)
            self._pausing.pop(call, None)
            self.remove(call)
        self._emit(call, num_tokens)

    def _count(self, call: SimulatedRequest, sign: int) -> None:
        self._reserved += sign * (call.prompt_tokens + call.request.output_tokens)
        if digest := call.digest:
            if digest not in self._adapters:
                self._rank += call.request.rank
            self._adapters[digest] += sign
            if not self._adapters[digest]:
                self._rank -= call.request.rank
                self._adapters.pop(digest)
