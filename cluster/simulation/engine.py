"""Continuous batching with chunked prefill, first come, first served."""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from cluster.simulation.call import Call
from cluster.simulation.clock import Clock
from cluster.simulation.hardware import Hardware

LONGEST_RUN = 32  # decode steps that are one event, and are taken to last alike
PART_TOKENS = 256  # after the first, tokens are told of in parts of this many


class Engine:
    def __init__(
        self, clock: Clock, hardware: Hardware, kv_tokens: int, emit: Callable[[Call, int], None]
    ) -> None:
        self._clock = clock
        self._step = hardware.step
        self._reserves_kv = hardware.reserves_kv
        self._kv_tokens = kv_tokens
        self._emit = emit
        self._stalls: deque[tuple[float, Callable[[], None]]] = deque()
        self._prompts: deque[Call] = deque()
        self._prefilled = 0  # tokens of the first of those
        self._decoding: list[tuple[int, int, int, Call]] = []  # by the step that ends a part
        self._order = itertools.count()
        self._adapters: Counter[str] = Counter()
        self._rank = self._context = self._reserved = self._num_steps = 0
        self._is_busy = False
        self._run = (0.0, 0.0, 0)  # the steps under way: their start, each one's time, and number

    def add(self, call: Call) -> None:
        self._prompts.append(call)
        self._interrupt()

    def stall(self, seconds: float, then: Callable[[], None]) -> None:
        self._stalls.append((seconds, then))
        self._interrupt()

    def _interrupt(self) -> None:
        start, seconds, count = self._run
        if not self._is_busy:
            self._is_busy = True
            self._clock.after(0, self._begin)  # so that those who come together start together
        elif count > 1 and (begun := math.floor((self._clock.now - start) / seconds) + 1) < count:
            self._schedule((start, seconds, begun), [])

    def _begin(self) -> None:
        if self._stalls:
            seconds, then = self._stalls.popleft()
            self._clock.after(seconds, then)
            self._clock.after(seconds, self._begin)
            return
        decode = len(self._decoding)
        prefill, completed = self._take_prompts(self._step.tokens - decode)
        if not prefill and not decode:
            self._is_busy = False
            return
        count = 1 if prefill else min(self._decoding[0][0] - self._num_steps, LONGEST_RUN)
        context = self._context + decode * (count - 1) / 2
        seconds = self._step.seconds(prefill, decode, context, len(self._adapters), self._rank)
        self._schedule((self._clock.now, seconds, count), completed)

    def _take_prompts(self, budget: int) -> tuple[int, list[Call]]:
        taken, completed = 0, []
        while self._prompts and taken < budget:
            call = self._prompts[0]
            if not self._prefilled and not self._admit(call):
                break
            chunk = min(call.prompt_tokens - self._prefilled, budget - taken)
            taken += chunk
            self._context += chunk
            self._prefilled += chunk
            if self._prefilled == call.prompt_tokens:
                completed.append(self._prompts.popleft())
                self._prefilled = 0
        return taken, completed

    def _admit(self, call: Call) -> bool:
        tokens = call.prompt_tokens + call.request.output_tokens
        needed = (
            self._reserved + tokens if self._reserves_kv else self._context + call.prompt_tokens
        )
        if needed <= self._kv_tokens:
            self._count(call, 1)
        return needed <= self._kv_tokens

    def _schedule(self, run: tuple[float, float, int], completed: list[Call]) -> None:
        start, seconds, count = self._run = run
        self._clock.at(start + seconds * count, partial(self._end, run, completed))

    def _end(self, run: tuple[float, float, int], completed: list[Call]) -> None:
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

    def _yield(self, call: Call, num_tokens: int) -> None:
        left = call.request.output_tokens - call.task.output_tokens - num_tokens
        if part := min(left, PART_TOKENS):
            heapq.heappush(self._decoding, (self._num_steps + part, next(self._order), part, call))
        else:
            self._context -= call.prompt_tokens + call.request.output_tokens
            self._count(call, -1)
        self._emit(call, num_tokens)

    def _count(self, call: Call, sign: int) -> None:
        self._reserved += sign * (call.prompt_tokens + call.request.output_tokens)
        if digest := call.digest:
            if digest not in self._adapters:
                self._rank += call.request.rank
            self._adapters[digest] += sign
            if not self._adapters[digest]:
                self._rank -= call.request.rank
                self._adapters.pop(digest)
