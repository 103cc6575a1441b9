"""From one row of finite logits to one token."""

import numpy as np
from numpy.typing import NDArray

from lorafleet_deployments.engines.contract import Sampling, Token

Logits = NDArray[np.float32]
FLOAT32 = np.finfo(np.float32)


def sample(
    logits: Logits, sampling: Sampling, position: int, steered: Logits | None = None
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


def _draw(logits: Logits, sampling: Sampling, position: int) -> int:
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


def _lowest_kept(logits: Logits, sampling: Sampling) -> float:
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
