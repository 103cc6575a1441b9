"""One step of the built-in engine: schedule tokens, run the model, and sample.

On a GPU the host works a step ahead. It launches a step before it has seen the last one's tokens,
which that step reads on the device. So a sequence that stops has one more token computed, in vain.

On a CPU a step may also compute drafts. Tokens are still drawn one at a time, and a draft that is
the drawn token only has the next logits ready. So speculation changes no token.

On a CPU a full step takes many times as long as a short prompt. So one of background work alone is
suspended when an interactive request arrives, and goes on when there is none left.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from math import isnan
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lorafleet.errors import LorafleetError
from lorafleet_deployments.engines.builtin.drafter import Drafter, Verification
from lorafleet_deployments.engines.builtin.kv_cache import KVCacheManager
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner
from lorafleet_deployments.engines.builtin.replay import StepSuspendedError, Suspendable
from lorafleet_deployments.engines.builtin.sampler import Samples
from lorafleet_deployments.engines.builtin.scheduler import ScheduledChunk, Scheduler
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.engines.builtin.step_costs import StepCosts
from lorafleet_deployments.fairness.policy import Account
from lorafleet_deployments.protocol import EngineOutput, Token

MIN_MASK_BUDGET_S = 0.05  # a step may compute schemas' masks for this long, or as its model ran
# After this many other steps a suspended one is abandoned, so that its sequences can join theirs.
MAX_SUSPENDED_STEPS = 64


class StepResult(NamedTuple):
    """A sequence's new token, or the error that ended it."""

    sequence: Sequence
    outcome: EngineOutput | LorafleetError


class _LaunchedStep(NamedTuple):
    """A step whose tokens the host has not read. It keeps the step's adapters on the device."""

    chunks: list[ScheduledChunk]  # by row
    drawn_for: list[Sequence | None]
    samples: Samples


@dataclass
class _SuspendedStep:
    chunks: list[ScheduledChunk]
    progress: Suspendable
    since: int  # the count of steps

    def without_stale_chunks(self) -> tuple[list[ScheduledChunk], Suspendable]:
        """Drop the rows of sequences that have since gone, whose pages may be another's now."""
        rows = [chunk for chunk in self.chunks for _ in range(chunk.num_rows)]
        self.progress.keep_rows([row for row, chunk in enumerate(rows) if not chunk.is_stale])
        return [chunk for chunk in self.chunks if not chunk.is_stale], self.progress


class EngineCore:
    """Runs the scheduler, the model and the sampler, from one thread and without asyncio."""

    def __init__(self, model_runner: ModelRunner, speculative_tokens: int = 0) -> None:
        spec = model_runner.cache_spec
        drafter = Drafter(speculative_tokens, StepCosts(spec.step_tokens))
        kv_cache = KVCacheManager(model_runner.num_blocks, spec, model_runner.copy_block)
        self.scheduler = Scheduler(kv_cache, drafter if speculative_tokens else None)
        self._model_runner = model_runner
        self._launched: _LaunchedStep | None = None
        self._suspended: _SuspendedStep | None = None
        self._deferred: dict[ScheduledChunk, Tensor] = {}  # logits awaiting a mask, oldest first
        self._num_steps = 0
        self._num_output_tokens = 0
        self._max_adapters_in_batch = 0

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.has_work or self._launched or self._suspended or self._deferred)

    @torch.inference_mode()
    def step(
        self,
        has_commands: Callable[[], bool] = lambda: False,
        has_arrival: Callable[[], bool] = lambda: False,
    ) -> list[StepResult]:
        """Launch a step, and return its results or, on a GPU, those of the one before.

        `has_commands` says whether an arrival or an abort waits for it to end, and `has_arrival`
        whether an interactive request does.
        """
        start = time.monotonic()
        chunks, progress = self._next_step(has_arrival)
        is_resumed = bool(progress and progress.num_done)
        launch = time.perf_counter()
        try:
            logits, draft_logits = self._forward(chunks, progress) if chunks else (None, {})
        except StepSuspendedError:
            assert progress
            self._suspended = _SuspendedStep(chunks, progress, self._num_steps)
            return []
        model_s = time.perf_counter() - launch
        self._num_steps += 1
        results = self._collect()
        budget_s = max(time.monotonic() - start, MIN_MASK_BUDGET_S)
        results += self._sample(chunks, logits, budget_s, has_commands, has_arrival)
        if not self._model_runner.sampler.is_asynchronous:
            results += self._collect()
        if (drafter := self.scheduler.drafter) and self.scheduler.could_draft and not is_resumed:
            step = dict.fromkeys((chunk.sequence for chunk in chunks), Verification())
            for chunk, rows in draft_logits.items():
                began = time.thread_time()
                further = self._verify(chunk, rows, began + budget_s / len(draft_logits))
                seconds = time.thread_time() - began
                step[chunk.sequence] = Verification(len(rows), len(further), seconds)
                results += further
            drafter.settle(step, model_s)
        return results

    def counters(self) -> dict[str, int]:
        return {
            "steps": self._num_steps,
            "output_tokens": self._num_output_tokens,
            "cached_prompt_tokens": self.scheduler.num_cached_tokens,
            "computed_tokens": self.scheduler.num_computed_tokens,
            "draft_tokens": self.scheduler.num_drafts,
            "accepted_draft_tokens": self.scheduler.num_accepted_drafts,
            "max_adapters_in_batch": self._max_adapters_in_batch,
            "preemptions": self.scheduler.num_preemptions,
            "running_requests": len(self.scheduler.running),
            "waiting_requests": len(self.scheduler.waiting),
            "kv_pages_used": self.scheduler.kv_cache.pool.num_used,
            "kv_pages_idle": self.scheduler.kv_cache.pool.num_idle,
            "kv_pages": self._model_runner.num_blocks,
        }

    def _next_step(
        self, has_arrival: Callable[[], bool]
    ) -> tuple[list[ScheduledChunk], Suspendable | None]:
        """Return a step's chunks, and its progress if it may be suspended."""
        scheduler = self.scheduler
        if suspended := self._suspended:
            if not scheduler.has_interactive:
                self._suspended, suspended.progress.should_suspend = None, has_arrival
                return suspended.without_stale_chunks()
            if self._num_steps - suspended.since >= MAX_SUSPENDED_STEPS:
                self._suspended = None
                for chunk in suspended.chunks:
                    scheduler.abandon(chunk)
        chunks = scheduler.schedule(with_background=not self._suspended)
        # Rows that share an adapter go side by side, so that its weights are read once.
        chunks.sort(key=lambda chunk: chunk.sequence.request.digest or "")
        if scheduler.has_interactive or self._model_runner.sampler.is_asynchronous:
            return chunks, None
        return chunks, Suspendable(has_arrival)

    def _forward(
        self, chunks: list[ScheduledChunk], progress: Suspendable | None
    ) -> tuple[Tensor, dict[ScheduledChunk, Tensor]]:
        """Return a row of logits for each chunk, and the further rows of those with drafts."""
        digests = {chunk.sequence.request.digest for chunk in chunks} - {None}
        self._max_adapters_in_batch = max(self._max_adapters_in_batch, len(digests))
        drawn_ids = self._launched.samples.ids if self._launched else None
        logits = self._model_runner.forward(chunks, drawn_ids, progress)
        if len(logits) == len(chunks):
            return logits, {}
        parts = logits.split_with_sizes([1 + len(chunk.drafts) for chunk in chunks])
        drafted = {c: part[1:] for c, part in zip(chunks, parts, strict=True) if c.drafts}
        return torch.stack([part[0] for part in parts]), drafted

    def _sample(
        self,
        chunks: list[ScheduledChunk],
        logits: Tensor | None,
        budget_s: float,
        has_commands: Callable[[], bool],
        has_arrival: Callable[[], bool],
    ) -> list[StepResult]:
        """Start to draw a token for each sequence that is due one. Return schemas' failures."""
        earlier = {chunk: row for chunk, row in self._deferred.items() if not chunk.is_stale}
        constrained = [c for c in chunks if c.sequence.matcher and c.is_last and not c.is_stale]
        has_prompt = any(c.is_prefill and not c.sequence.share.is_background for c in chunks)
        deferred, failures = self._compute_masks(
            [*earlier, *constrained],
            budget_s,
            has_commands,
            defers_background=lambda: has_prompt or has_arrival(),
        )
        self._deferred = {chunk: earlier.pop(chunk) for chunk in deferred if chunk in earlier}
        rows: Tensor | list[Tensor] = [] if logits is None else logits
        if deferred:  # copies, since a view would keep the whole step's logits in memory
            self._deferred |= {c: rows[i].clone() for i, c in enumerate(chunks) if c in deferred}
        if earlier:
            chunks = [*chunks, *earlier]
            logits = pad_sequence([*rows, *earlier.values()], True, padding_value=-torch.inf)
        if logits is None:
            return failures

        drawn_for = [
            c.sequence if c.is_last and not (c.sequence.is_removed or c in deferred) else None
            for c in chunks
        ]
        samples = self._model_runner.sampler.sample(logits, drawn_for)
        for row, sequence in enumerate(drawn_for):
            if sequence:
                sequence.append_placeholder(row)
        self._launched = _LaunchedStep(chunks, drawn_for, samples)
        return failures

    def _compute_masks(
        self,
        chunks: list[ScheduledChunk],
        budget_s: float,
        has_commands: Callable[[], bool],
        defers_background: Callable[[], bool],
    ) -> tuple[dict[ScheduledChunk, None], list[StepResult]]:
        """Have schemas' matchers cache their masks. Return those that must wait, and failures.

        Masks can cost more than the model. So once the budget is spent, a tenant that has had its
        share of it is deferred to a later step, unless nobody else is waiting. Background work goes
        last, and is nobody to an interactive tenant.
        """
        deferred: dict[ScheduledChunk, None] = {}
        failures: list[StepResult] = []
        everyone = {s.share.account: s.share.weight for s in self.scheduler.running if chunks}
        interactive = {account: weight for account, weight in everyone.items() if not account[1]}
        spent_s: defaultdict[Account, float] = defaultdict(float)
        start = now = time.thread_time()
        for chunk in sorted(chunks, key=lambda chunk: chunk.sequence.share.is_background):
            sequence, share = chunk.sequence, chunk.sequence.share
            weights = everyone if share.is_background else interactive
            if (share.is_background and defers_background()) or (
                now - start > budget_s
                and spent_s[share.account] > budget_s * share.weight / sum(weights.values())
                and (len(weights) > 1 or has_commands())
            ):
                deferred[chunk] = None
                continue
            try:
                sequence.allowed_tokens()
            except LorafleetError as error:
                failures.append(self._fail(sequence, error))
            before, now = now, time.thread_time()
            spent_s[share.account] += now - before
        return deferred, failures

    def _verify(self, chunk: ScheduledChunk, logits: Tensor, deadline: float) -> list[StepResult]:
        """Draw from each draft's logits, while the drafts are right and the thread has time."""
        sequence, results = chunk.sequence, list[StepResult]()
        for row in logits[:, None]:
            if time.thread_time() > deadline or not (
                accepted := self.scheduler.accept_draft(chunk)
            ):
                break
            try:
                samples = self._model_runner.sampler.sample(row, [sequence])
            except LorafleetError as error:  # its schema's
                return [*results, self._fail(sequence, error)]
            chunk, self._launched = accepted, _LaunchedStep([accepted], [sequence], samples)
            results += self._collect()
        return results

    def _collect(self) -> list[StepResult]:
        """Wait for the launched step, and give its sequences their tokens."""
        if not self._launched:
            return []
        (chunks, drawn_for, samples), self._launched = self._launched, None
        results = []
        for chunk, sequence, token in zip(chunks, drawn_for, samples.wait(), strict=True):
            if token is None and chunk.drafts:  # a draft's NaN can spread to the rows before it
                self.scheduler.retry_without_drafts(chunk)
                self._deferred.pop(chunk, None)
                continue
            self.scheduler.finish_chunk(chunk, is_finite=token is not None)
            if sequence and not sequence.is_removed:
                results.append(self._advance(sequence, token, chunk.end))
        return results

    def _advance(self, sequence: Sequence, token: Token | None, position: int) -> StepResult:
        """Give a sequence its next token, and remove it if it has finished or failed."""
        prompt = tuple(sequence.prompt_logprobs)  # which only the first output carries
        if prompt:
            sequence.prompt_logprobs = []
            for at, each in enumerate(prompt):
                if isnan(each.logprob or 0):
                    return self._fail(sequence, _not_finite(sequence, at))
        if not token:
            return self._fail(sequence, _not_finite(sequence, position))
        self._num_output_tokens += 1
        if finish_reason := sequence.append_token(token.id):
            self.scheduler.remove(sequence)
        num_cached, sequence.num_cached_tokens = sequence.num_cached_tokens, 0
        return StepResult(sequence, EngineOutput((token,), finish_reason, prompt, num_cached))

    def _fail(self, sequence: Sequence, error: LorafleetError) -> StepResult:
        self.scheduler.remove(sequence)
        # A traceback would keep the step's logits in memory.
        return StepResult(sequence, error.with_traceback(None))


def _not_finite(sequence: Sequence, position: int) -> LorafleetError:
    return LorafleetError(
        f"The logits for position {position} are not finite. The weights of the "
        f"{'adapter' if sequence.adapter else 'base model'} overflow or hold NaN."
    )
