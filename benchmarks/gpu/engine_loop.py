"""The engine's loop without its asyncio front, and a clock for the device."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

import torch

from lorafleet_deployments.engines.builtin.core import EngineCore
from lorafleet_deployments.engines.builtin.kernels.cuda import device
from lorafleet_deployments.engines.builtin.lora_batch import PreparedAdapter
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.protocol import EngineOutput, EngineRequest, SamplingParams, Token


class Request(NamedTuple):
    prompt: list[int]
    adapter: PreparedAdapter | Future[PreparedAdapter] | None  # it starts once that is loaded


@dataclass
class Run:
    answers: list[list[Token]] = field(default_factory=list)
    seconds: float = 0
    decoding_steps_s: list[float] = field(default_factory=list)  # those that served every request


def answer(
    model: ModelRunner,
    requests: Iterable[Request],
    length: int,
    sampling: SamplingParams,
    clock: Callable[[], float] = time.perf_counter,
) -> Run:
    """Answer requests with an empty prefix cache."""
    core, run, waiting = EngineCore(model), Run(), deque(requests)
    answers: dict[Sequence, list[Token]] = {}
    start = now = clock()
    while waiting or core.has_work:
        while waiting and not (_is_loading(waiting[0]) and core.has_work):
            prompt, adapter = waiting.popleft()
            adapter = adapter.result() if isinstance(adapter, Future) else adapter
            digest = str(id(adapter)) if adapter else None
            request = EngineRequest("", "tenant", digest, tuple(prompt), length, sampling)
            answers[sequence := Sequence(request, model.vocab_size, adapter)] = []
            core.scheduler.add(sequence)
        results = core.step()
        before, now = now, clock()  # with no gaps, since the device works between steps too
        if not waiting and len(results) == len(answers) and all(answers.values()):
            run.decoding_steps_s.append(now - before)
        for sequence, outcome in results:
            if not isinstance(outcome, EngineOutput):
                raise outcome
            answers[sequence] += outcome.tokens
    run.answers, run.seconds = list(answers.values()), clock() - start
    return run


def _is_loading(request: Request) -> bool:
    return isinstance(request.adapter, Future) and not request.adapter.done()


def time_device(work: Callable[[], object], repeats: int = 1) -> float:
    """Return the seconds that work takes, with what it leaves queued on the device."""
    synchronize: Callable[[], None] = torch.cuda.synchronize if device.IS_REAL else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - start) / repeats


def time_graph(launch: Callable[[], None]) -> float:
    """Return the seconds that launches take as a graph, so without Python's share."""
    replay = device.GraphPool().capture(launch)
    runs, repeats = (5, 20) if device.IS_REAL else (1, 1)
    return median(time_device(replay, repeats) for _ in range(runs))
