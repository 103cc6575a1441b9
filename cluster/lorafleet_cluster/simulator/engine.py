"""A modelled engine: continuous batching with chunked prefill, under the real fairness policy."""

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

MAX_STEPS_PER_EVENT = 32  # decode steps that count as one event, all of equal length
CHUNK_TOKENS = 256  # after the first, tokens are emitted in chunks of this many


class SimulatedEngine(FairBatch[SimulatedRequest]):
    """Runs steps on the virtual clock. Consecutive decode steps are one event, for speed."""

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
        self._preempting: dict[SimulatedRequest, Callable[[], None]] = {}
        self._prompt_left: dict[SimulatedRequest, int] = {}  # in tokens
        # A heap of (the step that ends its chunk, a tie-breaker, the chunk's tokens, the request).
        self._decoding: list[tuple[int, int, int, SimulatedRequest]] = []
        self._chunk_began: dict[SimulatedRequest, int] = {}  # the step at which each chunk began
        self._order = itertools.count()
        self._adapters: Counter[str] = Counter()
        self._rank = self._context = self._reserved = self._num_steps = 0
        self._is_busy = False
        self._run = (0.0, 0.0, 0)  # the steps under way: (start, seconds each, count)

    def add(self, sequence: SimulatedRequest) -> None:
        super().add(sequence)
        self._interrupt()

    def preempt(self, request: SimulatedRequest, callback: Callable[[], None]) -> None:
        """Remove a request after the current step, unless that is its last."""
        self._preempting[request] = callback
        self._interrupt()

    def stall(self, seconds: float, callback: Callable[[], None]) -> None:
        """Stop stepping for `seconds` after the current step, as an adapter load does."""
        self._stalls.append((seconds, callback))
        self._interrupt()

    def share(self, sequence: SimulatedRequest) -> Share:
        return sequence.share

    def allocation(self, sequence: SimulatedRequest) -> Allocation[SimulatedRequest]:
        generated = sequence.progress.output_tokens + self._num_unemitted(sequence)
        answer = sequence.spec.output_tokens if self._reserves_kv else generated
        is_protected = self.is_protected(sequence, generated - sequence.tokens_at_admission)
        return Allocation(sequence, sequence.share, sequence.prompt_tokens + answer, is_protected)

    def num_to_prefill(self, sequence: SimulatedRequest) -> int:
        return self._prompt_left[sequence]

    def allocate(self, sequence: SimulatedRequest) -> int:
        used = (
            self._reserved if self._reserves_kv else self._context + sum(self._prompt_left.values())
        )
        if not (lacking := max(used + self.allocation(sequence).size - self._kv_tokens, 0)):
            sequence.tokens_at_admission = sequence.progress.output_tokens
            self._prompt_left[sequence] = sequence.prompt_tokens + sequence.tokens_at_admission
            self._count(sequence, 1)
        return lacking

    def evict(self, sequence: SimulatedRequest) -> None:
        if sequence in self._chunk_began:
            num_unemitted = self._num_unemitted(sequence)
            del self._chunk_began[sequence]
            self._decoding = sorted(each for each in self._decoding if each[-1] is not sequence)
            if num_unemitted:
                self._emit(sequence, num_unemitted)
        length = sequence.prompt_tokens + sequence.progress.output_tokens
        self._context -= length - self._prompt_left.pop(sequence, 0)
        self._count(sequence, -1)

    def _num_unemitted(self, request: SimulatedRequest) -> int:
        return self._num_steps - self._chunk_began.get(request, self._num_steps)

    def _interrupt(self) -> None:
        """Start an idle engine, or cut a run of decode steps short after the current one."""
        start, seconds, count = self._run
        if not self._is_busy:
            self._is_busy = True
            self._clock.after(
                0, self._begin_steps
            )  # so that requests that arrive together start together
        elif count > 1 and (begun := math.floor((self._clock.now - start) / seconds) + 1) < count:
            self._schedule((start, seconds, begun), [])

    def _begin_steps(self) -> None:
        while self._preempting:
            request, callback = self._preempting.popitem()
            if request in self.running:
                self.evict(request)
            self.remove(request)
            callback()
        if self._stalls:
            seconds, callback = self._stalls.popleft()
            self._clock.after(seconds, callback)
            self._clock.after(seconds, self._begin_steps)
            return
        prefill, completed = self._run_prefill()
        if not (decode := len(self._decoding)) and not prefill:
            self._is_busy = False
            return
        count = 1 if prefill else min(self._decoding[0][0] - self._num_steps, MAX_STEPS_PER_EVENT)
        context = self._context + decode * (count - 1) / 2
        seconds = self._step.seconds(prefill, decode, context, len(self._adapters), self._rank)
        self._schedule((self._clock.now, seconds, count), completed)

    def _run_prefill(self) -> tuple[int, list[SimulatedRequest]]:
        """Fill this step with prompt tokens. Return their count, and the prompts that they end."""
        while self._context > self._kv_tokens:
            self.preempt_most_over_share()
        if self.waiting:
            self.admit(self._step.tokens - len(self._decoding))
        taken, completed = 0, []
        for request, count in self.schedule_prefill(self._step.tokens - len(self._decoding)):
            taken += count
            self._prompt_left[request] -= count
            if not self._prompt_left[request]:
                del self._prompt_left[request]
                completed.append(request)
        self._context += taken
        return taken, completed

    def _schedule(self, run: tuple[float, float, int], completed: list[SimulatedRequest]) -> None:
        start, seconds, count = self._run = run
        self._clock.at(start + seconds * count, partial(self._end_steps, run, completed))

    def _end_steps(self, run: tuple[float, float, int], completed: list[SimulatedRequest]) -> None:
        if run != self._run:  # it was cut short
            return
        self._run = (0.0, 0.0, 0)
        self._num_steps += run[2]
        self._context += run[2] * len(self._decoding) + len(completed)
        for request in completed:
            self._emit_chunk(request, 1)
        while self._decoding and self._decoding[0][0] == self._num_steps:
            _, _, num_tokens, request = heapq.heappop(self._decoding)
            self._emit_chunk(request, num_tokens)
        self._begin_steps()

    def _emit_chunk(self, request: SimulatedRequest, num_tokens: int) -> None:
        left = request.spec.output_tokens - request.progress.output_tokens - num_tokens
        if chunk := min(left, CHUNK_TOKENS):
            heapq.heappush(
                self._decoding, (self._num_steps + chunk, next(self._order), chunk, request)
            )
            self._chunk_began[request] = self._num_steps
        else:
            self._context -= request.prompt_tokens + request.spec.output_tokens
            self._count(request, -1)
            self._chunk_began.pop(request, None)
            self._preempting.pop(request, None)
            self.remove(request)
        self._emit(request, num_tokens)

    def _count(self, request: SimulatedRequest, sign: int) -> None:
        """Add a request to the batch's totals, or with a `sign` of -1 take it out."""
        self._reserved += sign * (request.prompt_tokens + request.spec.output_tokens)
        if digest := request.digest:
            if digest not in self._adapters:
                self._rank += request.spec.rank
            self._adapters[digest] += sign
            if not self._adapters[digest]:
                self._rank -= request.spec.rank
                self._adapters.pop(digest)
