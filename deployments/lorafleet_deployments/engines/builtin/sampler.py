"""Sampling in the built-in engine. A new sampling option is implemented here.

`LogitsProcessor` applies the options that change logits: biases, penalties and a JSON schema.
`sample` then applies temperature, min-p, top-k and top-p, and draws a token.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lorafleet_deployments.protocol import EngineRequest, SamplingParams, Token

if TYPE_CHECKING:  # it needs llguidance, which `benchmarks.gpu` runs without
    from lorafleet_deployments.engines.grammar import GrammarCompiler

Logits = NDArray[np.float32]  # one row, by token id
FLOAT32 = np.finfo(np.float32)


def needs_logits_processor(sampling: SamplingParams) -> bool:
    """Return whether any option changes the logits. Other requests skip that work."""
    return bool(
        sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty != 1
        or sampling.logit_bias
        or sampling.json_schema is not None
    )


class LogitsProcessor:
    """Applies one request's logit biases, penalties and JSON schema."""

    def __init__(
        self, request: EngineRequest, vocab_size: int, compiler: "GrammarCompiler"
    ) -> None:
        """Start after the tokens that the request has generated. Blocks if it has a schema."""
        self._sampling = request.sampling
        biases = dict(request.sampling.logit_bias)
        self._biased_ids = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        self._is_seen = np.zeros(vocab_size, np.bool_)  # in the prompt or the answer
        self._is_seen[list(request.prompt)] = True
        self._counts = np.zeros(vocab_size, np.float32)  # in the answer
        self._matcher = compiler.compile_request(request)
        for token_id in request.generated:
            self.advance(token_id)
        if self._matcher:
            self._matcher.allowed_tokens(vocab_size)  # the first mask costs most, and is cached

    def apply(self, logits: Logits) -> Logits:
        """Return a processed copy. Raises InvalidRequestError if the schema cannot continue."""
        sampling, logits = self._sampling, logits.copy()
        logits[self._biased_ids] += self._biases

        seen = np.flatnonzero(self._is_seen)
        values, counts, penalty = logits[seen], self._counts[seen], sampling.repetition_penalty
        values = np.where(values > 0, values / penalty, values * penalty)
        values -= sampling.frequency_penalty * counts + sampling.presence_penalty * np.sign(counts)
        logits[seen] = values

        if self._matcher:
            logits[~self._matcher.allowed_tokens(len(logits))] = -np.inf
        return logits

    def advance(self, token_id: int) -> None:
        """Record a token of the answer."""
        self._is_seen[token_id] = True
        self._counts[token_id] += 1
        if self._matcher:
            self._matcher.advance(token_id)


def sample(
    logits: Logits, sampling: SamplingParams, position: int, processed: Logits | None = None
) -> Token:
    """Choose the token at `position` from finite logits.

    The choice follows `processed` if that is given, where -inf rules a token out. Log-probabilities
    always come from `logits`.
    """
    scores = logits if processed is None else processed
    token_id = _draw(scores, sampling, position) if sampling.temperature else int(scores.argmax())
    if sampling.logprobs is None:
        return Token(token_id)
    return with_logprobs(token_id, logits, sampling.logprobs)


def with_logprobs(token_id: int, logits: Logits, num_alternatives: int) -> Token:
    """Return a token with its log-probability, and those of the likeliest alternatives."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = tuple((i, float(logprobs[i])) for i in _top_token_ids(logits, num_alternatives))
    return Token(token_id, float(logprobs[token_id]), top)


def _draw(logits: Logits, sampling: SamplingParams, position: int) -> int:
    """Draw a token by the Gumbel-max trick, with noise from the seed and the position alone.

    Rounding changes the winner only in a near tie, so a recomputed request repeats itself.
    """
    weights = _weights(logits, sampling.temperature)
    if sampling.min_p:
        weights *= weights >= sampling.min_p
    if sampling.top_k is not None or sampling.top_p < 1:
        weights *= logits >= _top_k_top_p_cutoff(logits, sampling)
    noise = np.random.default_rng(position << 64 | sampling.seed % 2**64)
    uniform = np.maximum(noise.random(len(logits), np.float32), FLOAT32.tiny)
    return int((weights / -np.log(uniform)).argmax())


def _weights(logits: Logits, temperature: float) -> Logits:
    """Return the probabilities at a temperature, scaled so that the largest is 1."""
    divisor = np.float32(min(max(temperature, float(FLOAT32.tiny)), float(FLOAT32.max)))
    with np.errstate(over="ignore", under="ignore"):
        weights: Logits = np.exp((logits - logits.max()) / divisor)
    return weights


def _top_k_top_p_cutoff(logits: Logits, sampling: SamplingParams) -> float:
    """Return the lowest logit that top-k and top-p keep."""
    kept = np.sort(logits)[::-1][: sampling.top_k]
    if sampling.top_p < 1:
        weights = _weights(kept, sampling.temperature)
        cumulative = weights[weights >= sampling.min_p].cumsum(dtype=np.float64)
        return float(kept[np.searchsorted(cumulative, sampling.top_p * cumulative[-1])])
    return float(kept[-1])


def _top_token_ids(logits: Logits, count: int) -> list[int]:
    if count == 0:
        return []
    count = min(count, len(logits))
    ids = np.argpartition(logits, -count)[-count:]
    return sorted(map(int, ids), key=lambda i: (-logits[i], i))
