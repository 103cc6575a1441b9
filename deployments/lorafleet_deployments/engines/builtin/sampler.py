"""Sampling in the built-in engine, and its implementation on the host.

`process_logits` applies the options that change logits: biases, penalties and masks. `truncate`
then applies temperature, min-p, top-k and top-p, and `draw` draws a token. A new sampling option is
implemented here, and in `cuda_sampler`, which tests hold to this.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_deployments.engines.builtin.logprobs import compute_logprobs
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.protocol import SamplingParams, Token

Logits = NDArray[np.float32]  # one row, by token id
FLOAT32 = np.finfo(np.float32)
UNDRAWN = Token(0)


class Samples(NamedTuple):
    """A step's next tokens, by row."""

    ids: Tensor  # on the device, where the next step can read them before the host does
    wait: Callable[[], list[Token | None]]  # gives None where the logits were not finite


class Sampler(Protocol):
    is_asynchronous: bool  # `sample` returns before the step has run

    def sample(self, logits: Tensor, sequences: list[Sequence | None]) -> Samples:
        """Draw each sequence's next token. A row without one is only checked to be finite.

        Every token that it draws for a sequence must be appended before it draws the next.
        """


class HostSampler(Sampler):
    """Samples one row at a time, so that no bit of a result depends on the batch."""

    is_asynchronous = False

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def sample(self, logits: Tensor, sequences: list[Sequence | None]) -> Samples:
        tokens = list(map(self._sample_row, logits.numpy(), sequences))
        return Samples(torch.tensor([(token or UNDRAWN).id for token in tokens]), lambda: tokens)

    def _sample_row(self, logits: Logits, sequence: Sequence | None) -> Token | None:
        logits = logits[: sequence.vocab_size if sequence else self._vocab_size]
        if not np.isfinite(logits).all():
            return None
        if sequence is None:
            return UNDRAWN
        sampling = sequence.request.sampling
        scores = truncate(process_logits(logits, sequence), sampling)
        token_id = draw(scores, sampling, len(sequence.tokens))
        if sampling.logprobs is None:
            return Token(token_id)
        reported = scores if sampling.reports_processed else logits
        row, chosen = torch.from_numpy(reported[None]), torch.tensor([token_id])
        return next(compute_logprobs(row, chosen, sampling.logprobs).tokens([sampling.logprobs]))


def has_penalties(sampling: SamplingParams) -> bool:
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


def count_tokens(sequence: Sequence) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the ids in a sequence's prompt or answer, and how often each is in the answer."""
    seen, indices = np.unique(sequence.tokens, return_inverse=True)
    return seen, np.bincount(indices[len(sequence.request.prompt) :], minlength=len(seen))


def process_logits(logits: Logits, sequence: Sequence) -> Logits:
    """Apply a sequence's biases, penalties and mask to a copy. -inf rules a token out."""
    sampling = sequence.request.sampling
    if biases := dict(sampling.logit_bias):
        logits = logits.copy()
        logits[list(biases)] += np.array(list(biases.values()), np.float32)
    if has_penalties(sampling):
        logits, (seen, counts) = logits.copy(), count_tokens(sequence)
        values, times, penalty = (
            logits[seen],
            counts.astype(np.float32),
            sampling.repetition_penalty,
        )
        values = np.where(values > 0, values / penalty, values * penalty)
        values -= sampling.frequency_penalty * times + sampling.presence_penalty * np.sign(times)
        logits[seen] = values
    if sequence.is_masked:
        logits = np.where(sequence.allowed_tokens(), logits, -np.inf)
    return logits


def truncate(logits: Logits, sampling: SamplingParams) -> Logits:
    """Apply temperature, min-p, top-k and top-p to a copy, whose largest logit is 0.

    At temperature 0 none of them applies.
    """
    scores = _scaled(logits, sampling.temperature or 1)
    if not sampling.temperature:
        return scores
    if sampling.min_p:
        scores[_weights(scores) < sampling.min_p] = -np.inf
    if sampling.top_k is not None or sampling.top_p < 1:
        scores[logits < _top_k_top_p_cutoff(logits, sampling)] = -np.inf
    return scores


def draw(scores: Logits, sampling: SamplingParams, position: int) -> int:
    """Draw from truncated logits by the Gumbel-max trick, with noise from the seed and position.

    Rounding changes the winner only in a near tie, so a recomputed request repeats itself.
    """
    if not sampling.temperature:
        return int(scores.argmax())
    noise = np.random.default_rng(position << 64 | sampling.seed % 2**64)
    uniform = np.maximum(noise.random(len(scores), np.float32), FLOAT32.tiny)
    return int((_weights(scores) / -np.log(uniform)).argmax())


def in_float32(temperature: float) -> float:
    """Return the nearest temperature that float32 can divide by."""
    return min(max(temperature, float(FLOAT32.tiny)), float(FLOAT32.max))


def _scaled(logits: Logits, temperature: float) -> Logits:
    """Return the logits at a temperature, less the largest, which penalties may have overflowed."""
    top, divisor = logits.max(), np.float32(in_float32(temperature))
    if np.isinf(top):
        return np.where(logits == top, np.float32(0), np.float32(-np.inf))
    with np.errstate(over="ignore", under="ignore"):
        scores: Logits = (logits - top) / divisor
    return scores


def _weights(scores: Logits) -> Logits:
    with np.errstate(under="ignore"):
        return np.exp(scores)


def _top_k_top_p_cutoff(logits: Logits, sampling: SamplingParams) -> float:
    """Return the lowest logit that top-k and top-p keep. They keep all that tie with it."""
    ranked = np.sort(logits)[::-1]
    kept = ranked[ranked >= ranked[: sampling.top_k][-1]]
    if sampling.top_p < 1:
        weights = _weights(_scaled(kept, sampling.temperature))
        cumulative = weights[weights >= sampling.min_p].cumsum(dtype=np.float64)
        return float(kept[np.searchsorted(cumulative, sampling.top_p * cumulative[-1])])
    return float(kept[-1])
