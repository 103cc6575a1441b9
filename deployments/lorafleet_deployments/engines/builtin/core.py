"""One step of the built-in engine: schedule tokens, run the model, and sample."""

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
from lorafleet_deployments.engines.builtin.scheduler import ScheduledChunk, Scheduler
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.protocol import EngineOutput, Token

MIN_SAMPLING_BUDGET_S = 0.05  # a step may sample for this long, or for as long as its model ran


@dataclass(frozen=True)
class StepResult:
    """A sequence's new token, or the error that ended it."""

    sequence: Sequence
    outcome: EngineOutput | LorafleetError


class EngineCore:
    """Runs the scheduler, the model and the sampler, from one thread and without asyncio."""

    def __init__(self, model_runner: ModelRunner) -> None:
        kv_cache = KVCacheManager(model_runner.num_pages, PAGE_SIZE)
        self.scheduler = Scheduler(kv_cache, model_runner.context.kernels.step_tokens)
        self._model_runner = model_runner
        self._num_steps = 0
        self._num_output_tokens = 0
        self._max_adapters_in_batch = 0

    def step(self, has_commands: Callable[[], bool] = lambda: False) -> list[StepResult]:
        """Run one step. `has_commands` says whether an arrival or an abort waits for it to end."""
        start = time.monotonic()
        deferred = [each for each in self.scheduler.running if each.logits is not None]
        deferred.sort(key=lambda each: each.deferred_at_step)
        if chunks := self.scheduler.schedule():
            self._forward(chunks)
        self._num_steps += 1
        sequences = [*deferred, *(chunk.sequence for chunk in chunks)]
        budget_s = max(time.monotonic() - start, MIN_SAMPLING_BUDGET_S)
        return list(self._sample(sequences, budget_s, has_commands))

    def counters(self) -> dict[str, int]:
        return {
            "steps": self._num_steps,
            "output_tokens": self._num_output_tokens,
            "cached_prompt_tokens": self.scheduler.num_cached_tokens,
            "computed_tokens": self.scheduler.num_computed_tokens,
            "max_adapters_in_batch": self._max_adapters_in_batch,
            "preemptions": self.scheduler.num_preemptions,
            "running_requests": len(self.scheduler.running),
            "waiting_requests": len(self.scheduler.waiting),
            "kv_pages_used": self.scheduler.kv_cache.num_used,
            "kv_pages_idle": self.scheduler.kv_cache.num_idle,
            "kv_pages": self._model_runner.num_pages,
        }

    def _forward(self, chunks: list[ScheduledChunk]) -> None:
        """Run the model, and leave logits with each sequence that is due a token."""
        # Rows that share an adapter go side by side, so that its weights are read once.
        chunks = sorted(chunks, key=lambda chunk: chunk.sequence.request.digest or "")
        for chunk, row in zip(chunks, self._model_runner.forward(chunks), strict=True):
            if chunk.is_last:
                chunk.sequence.logits = row.numpy()
            elif np.isfinite(row.numpy()).all():  # so that a preemption in mid-prompt loses little
                self.scheduler.cache_full_pages(chunk.sequence)
        digests = {chunk.sequence.request.digest for chunk in chunks} - {None}
        self._max_adapters_in_batch = max(self._max_adapters_in_batch, len(digests))

    def _sample(
        self, sequences: list[Sequence], budget_s: float, has_commands: Callable[[], bool]
    ) -> Iterator[StepResult]:
        """Sample a token for each sequence that has logits.

        A schema's masks can cost more than the model. So once the budget is spent, a tenant that
        has had its share of it is deferred to a later step, unless nobody else is waiting.
        """
        weights = dict(sequence.share for sequence in self.scheduler.running)
        spent_s: defaultdict[str, float] = defaultdict(float)
        start = now = time.thread_time()
        for sequence in sequences:
            (tenant, weight), logits = sequence.share, sequence.logits
            if logits is None:
                continue
            if (
                now - start > budget_s
                and spent_s[tenant] > budget_s * weight / sum(weights.values())
                and (len(weights) > 1 or has_commands())
            ):
                if logits.base is not None:  # a view would keep the whole step's logits in memory
                    sequence.logits, sequence.deferred_at_step = logits.copy(), self._num_steps
                continue
            sequence.logits = None
            yield StepResult(sequence, self._advance(sequence, logits))
            before, now = now, time.thread_time()
            spent_s[tenant] += now - before

    def _advance(self, sequence: Sequence, logits: Logits) -> EngineOutput | LorafleetError:
        """Give a sequence its next token, and remove it if it has finished or failed."""
        try:
            output = _next_output(sequence, logits)
        except LorafleetError as error:
            self.scheduler.remove(sequence)
            return error.with_traceback(None)  # a traceback would keep the step's logits in memory
        self._num_output_tokens += 1
        self.scheduler.cache_full_pages(sequence)
        if output.finish_reason:
            self.scheduler.remove(sequence)
        return output


def _next_output(sequence: Sequence, logits: Logits) -> EngineOutput:
    prompt_logprobs = _pop_prompt_logprobs(sequence) if sequence.prompt_logprobs else ()
    position = len(sequence.tokens)
    if not np.isfinite(logits).all():
        raise _not_finite(sequence, position)
    processed = sequence.logits_processor.apply(logits) if sequence.logits_processor else None
    token = sample(logits, sequence.request.sampling, position, processed)
    return EngineOutput((token,), sequence.append_token(token.id), prompt_logprobs)


def _pop_prompt_logprobs(sequence: Sequence) -> tuple[Token, ...]:
    """Take the prompt's log-probabilities, which only the first output carries."""
    tokens, sequence.prompt_logprobs = tuple(sequence.prompt_logprobs), []
    for position, token in enumerate(tokens):
        if isnan(token.logprob or 0):
            raise _not_finite(sequence, position)
    return tokens


def _not_finite(sequence: Sequence, position: int) -> LorafleetError:
    return LorafleetError(
        f"The logits for position {position} are not finite. The weights of the "
        f"{'adapter' if sequence.adapter else 'base model'} overflow or hold NaN."
    )
