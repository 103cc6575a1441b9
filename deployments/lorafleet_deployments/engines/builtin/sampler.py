"""From one row of finite logits to one token."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lorafleet_deployments.protocol import EngineRequest, SamplingParams, Token

if TYPE_CHECKING:  # it needs llguidance, which the GPU's check does without
    from lorafleet_deployments.engines.grammar import GrammarCompiler, GrammarMatcher


Logits = NDArray[np.float32]
FLOAT32 = np.finfo(np.float32)


def sample(
    logits: Logits, sampling: SamplingParams, position: int, steered: Logits | None = None
) -> Token:
    """Chooses by `steered`, if given, where -inf rules a token out. Reports by `logits`."""
    scores = logits if steered is None else steered
    token_id = _draw(scores, sampling, position) if sampling.temperature else int(scores.argmax())
    if sampling.logprobs is None:
        return Token(token_id)
    return rate(token_id, logits, sampling.logprobs)


def rate(token_id: int, logits: Logits, num_alternatives: int) -> Token:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = tuple((i, float(logprobs[i])) for i in _likeliest(logits, num_alternatives))
    return Token(token_id, float(logprobs[token_id]), top)


def _draw(logits: Logits, sampling: SamplingParams, position: int) -> int:
    """Race the tokens, each with noise of its own.

    Rounding changes the winner only in a dead heat, so a recomputed request repeats itself.
    """
    weights = _weights(logits, sampling.temperature)
    if sampling.min_p:
        weights *= weights >= sampling.min_p
    if sampling.top_k is not None or sampling.top_p < 1:
        weights *= logits >= _lowest_kept(logits, sampling)
    noise = np.random.default_rng(position << 64 | sampling.seed % 2**64)
    uniform = np.maximum(noise.random(len(logits), np.float32), FLOAT32.tiny)
    return int((weights / -np.log(uniform)).argmax())


def _weights(logits: Logits, temperature: float) -> Logits:
    """Probabilities, scaled so that the largest is 1."""
    divisor = np.float32(min(max(temperature, float(FLOAT32.tiny)), float(FLOAT32.max)))
    with np.errstate(over="ignore", under="ignore"):
        weights: Logits = np.exp((logits - logits.max()) / divisor)
    return weights


def _lowest_kept(logits: Logits, sampling: SamplingParams) -> float:
    kept = np.sort(logits)[::-1][: sampling.top_k]
    if sampling.top_p < 1:
        weights = _weights(kept, sampling.temperature)
        cumulative = weights[weights >= sampling.min_p].cumsum(dtype=np.float64)
        return float(kept[np.searchsorted(cumulative, sampling.top_p * cumulative[-1])])
    return float(kept[-1])


def _likeliest(logits: Logits, count: int) -> list[int]:
    if count == 0:
        return []
    count = min(count, len(logits))
    ids = np.argpartition(logits, -count)[-count:]
    return sorted(map(int, ids), key=lambda i: (-logits[i], i))


# What a request does to the model's logits before a token is drawn.


def needs_logits_processor(sampling: SamplingParams) -> bool:
    return bool(
        sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty != 1
        or sampling.logit_bias
        or sampling.json_schema is not None
    )


class LogitsProcessor:
    """One answer's schema, biases and penalties."""

    def __init__(
        self, request: EngineRequest, vocab_size: int, vocabulary: "GrammarCompiler"
    ) -> None:
        """Blocks if the request has a schema."""
        self._sampling = request.sampling
        biases = dict(request.sampling.logit_bias)
        self._biased = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        self._is_seen = np.zeros(vocab_size, np.bool_)  # in the prompt or the answer
        self._is_seen[list(request.prompt)] = True
        self._counts = np.zeros(vocab_size, np.float32)  # in the answer
        self._constraint: GrammarMatcher | None = None
        if (schema := request.sampling.json_schema) is not None:
            from lorafleet_deployments.text.json_schema import schema_to_grammar

            grammar, tags = (
                schema_to_grammar(schema, self._sampling.reasoning),
                self._sampling.tag_tokens,
            )
            self._constraint = vocabulary.constrain(grammar, request.stop_token_ids, tags)
        for token_id in request.generated:
            self.advance(token_id)
        if self._constraint:
            self._constraint.allowed(vocab_size)  # the first costs most, and is kept

    def apply(self, logits: Logits) -> Logits:
        """Returns a copy. Raises InvalidRequestError if the schema cannot go on."""
        sampling, logits = self._sampling, logits.copy()
        logits[self._biased] += self._biases

        seen = np.flatnonzero(self._is_seen)
        values, counts, penalty = logits[seen], self._counts[seen], sampling.repetition_penalty
        values = np.where(values > 0, values / penalty, values * penalty)
        values -= sampling.frequency_penalty * counts + sampling.presence_penalty * np.sign(counts)
        logits[seen] = values

        if self._constraint:
            logits[~self._constraint.allowed(len(logits))] = -np.inf
        return logits

    def advance(self, token_id: int) -> None:
        self._is_seen[token_id] = True
        self._counts[token_id] += 1
        if self._constraint:
            self._constraint.advance(token_id)
