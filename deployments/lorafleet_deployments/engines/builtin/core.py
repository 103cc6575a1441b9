"""One step of the engine: choose tokens, run the model, sample."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import isnan

import numpy as np

from lorafleet.errors import LorafleetError
from lorafleet_deployments.engines.builtin.kernels.interface import PAGE_SIZE
from lorafleet_deployments.engines.builtin.kv_cache import KVCacheManager
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner
from lorafleet_deployments.engines.builtin.sampler import Logits, sample
from lorafleet_deployments.engines.builtin.scheduler import Chunk, Scheduler
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.protocol import EngineOutput, Token

LEAST_SAMPLING_S = 0.05  # a step may sample for this long, or for as long as its model ran


@dataclass(frozen=True)
class StepResult:
    sequence: Sequence
    outcome: EngineOutput | LorafleetError


class EngineCore:
    def __init__(self, model: ModelRunner) -> None:
        pages = KVCacheManager(model.num_pages, PAGE_SIZE)
        self.scheduler = Scheduler(pages, model.context.kernels.step_tokens)
        self._model = model
        self._num_steps = 0
        self._num_output_tokens = 0
        self._max_adapters_in_batch = 0

    def step(self, has_news: Callable[[], bool] = lambda: False) -> list[StepResult]:
        """`has_news` says whether anything waits for this step to end."""
        start = time.monotonic()
        put_off = [each for each in self.scheduler.running if each.logits is not None]
        put_off.sort(key=lambda each: each.put_off_at)
        if chunks := self.scheduler.schedule():
            self._forward(chunks)
        self._num_steps += 1
        due = [*put_off, *(chunk.sequence for chunk in chunks)]
        return list(self._sample(due, max(time.monotonic() - start, LEAST_SAMPLING_S), has_news))

    def counters(self) -> dict[str, int]:
        return {
            "steps": self._num_steps,
            "output_tokens": self._num_output_tokens,
            "cached_prompt_tokens": self.scheduler.num_found_tokens,
            "computed_tokens": self.scheduler.num_computed_tokens,
            "max_adapters_in_batch": self._max_adapters_in_batch,
            "preemptions": self.scheduler.num_preemptions,
            "running_requests": len(self.scheduler.running),
            "waiting_requests": len(self.scheduler.waiting),
            "kv_pages_used": self.scheduler.pages.num_used,
            "kv_pages_idle": self.scheduler.pages.num_idle,
            "kv_pages": self._model.num_pages,
        }

    def _forward(self, chunks: list[Chunk]) -> None:
        # Rows that share an adapter go side by side, so that its weights are read once.
        chunks = sorted(chunks, key=lambda chunk: chunk.sequence.request.digest or "")
        for chunk, row in zip(chunks, self._model.forward(chunks), strict=True):
            if chunk.is_last:
                chunk.sequence.logits = row.numpy()
            elif np.isfinite(row.numpy()).all():  # so that a pause in mid-prompt loses little
                self.scheduler.publish(chunk.sequence)
        digests = {chunk.sequence.request.digest for chunk in chunks} - {None}
        self._max_adapters_in_batch = max(self._max_adapters_in_batch, len(digests))

    def _sample(
        self, due: list[Sequence], budget_s: float, has_news: Callable[[], bool]
    ) -> Iterator[StepResult]:
        """A schema's masks can cost more than the model. Past the budget, they wait for later."""
        weights = dict(sequence.share for sequence in self.scheduler.running)
        spent: defaultdict[str, float] = defaultdict(float)
        start = now = time.thread_time()
        for sequence in due:
            (tenant, weight), logits = sequence.share, sequence.logits
            if logits is None:
                continue
            if (
                now - start > budget_s
                and spent[tenant] > budget_s * weight / sum(weights.values())
                and (len(weights) > 1 or has_news())
            ):
                if logits.base is not None:  # or it would keep the whole step's in memory
                    sequence.logits, sequence.put_off_at = logits.copy(), self._num_steps
                continue
            sequence.logits = None
            yield StepResult(sequence, self._advance(sequence, logits))
            before, now = now, time.thread_time()
            spent[tenant] += now - before

    def _advance(self, sequence: Sequence, logits: Logits) -> EngineOutput | LorafleetError:
        try:
            output = _next_output(sequence, logits)
        except LorafleetError as error:
            self.scheduler.remove(sequence)
            return error.with_traceback(None)  # which would keep the step's logits in memory
        self._num_output_tokens += 1
        self.scheduler.publish(sequence)
        if output.finish_reason:
            self.scheduler.remove(sequence)
        return output


def _next_output(sequence: Sequence, logits: Logits) -> EngineOutput:
    prompt = _take_prompt(sequence) if sequence.rated else ()
    position = len(sequence.tokens)
    if not np.isfinite(logits).all():
        raise _not_finite(sequence, position)
    steered = sequence.logits_processor.apply(logits) if sequence.logits_processor else None
    token = sample(logits, sequence.request.sampling, position, steered)
    return EngineOutput((token,), sequence.append(token.id), prompt)


def _take_prompt(sequence: Sequence) -> tuple[Token, ...]:
    prompt, sequence.rated = tuple(sequence.rated), []  # only the first output has it
    for position, token in enumerate(prompt):
        if isnan(token.logprob or 0):
            raise _not_finite(sequence, position)
    return prompt


def _not_finite(sequence: Sequence, position: int) -> LorafleetError:
    return LorafleetError(
        f"The logits for position {position} are not finite. The weights of the "
        f"{'adapter' if sequence.adapter else 'base model'} overflow or hold NaN."
    )
