"""Sampling on a GPU: one launch applies every option to every row, by the rules of `sampler`.

It sorts nothing. Top-k and top-p are each a cutoff, which is found by bisection.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cuda import device
from lorafleet_deployments.engines.builtin.kernels.cuda.device import integer_at
from lorafleet_deployments.engines.builtin.logprobs import Logprobs, compute_logprobs
from lorafleet_deployments.engines.builtin.sampler import (
    FLOAT32,
    Sampler,
    Samples,
    count_tokens,
    has_penalties,
    in_float32,
)
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.protocol import SamplingParams, Token

BLOCK = tl.constexpr(8192)  # tokens in a turn
INFINITY, TINY = tl.constexpr(float("inf")), tl.constexpr(float(FLOAT32.tiny))

# The words of a row's record. The first two change at each step. An address is 0 for none.
POSITION, MASK, VOCAB_SIZE, TOP_K, SEED, BIASES, COUNTS, IS_REPORTED = map(tl.constexpr, range(8))
TEMPERATURE, TOP_P, MIN_P, REPETITION, FREQUENCY, PRESENCE = map(tl.constexpr, range(8, 14))
RECORD_WORDS = tl.constexpr(14)
FIXED_WORDS = struct.Struct("6q6d")


@dataclass(frozen=True, slots=True)
class _State:
    """What stays the same in a sequence's record, and the tensors that it points to."""

    words: bytes
    biases: Tensor | None
    counts: Tensor | None  # by id: 0 if unseen, or else 1 more than its count in the answer


class CudaSampler(Sampler):
    """Implements `Sampler`, which documents its methods."""

    is_asynchronous = True

    def __init__(self, vocab_size: int) -> None:
        self._undrawn = _new_state(SamplingParams(), vocab_size, None, None)

    def sample(self, logits: Tensor, sequences: list[Sequence | None]) -> Samples:
        states = [
            each.sampler_state or _start(each) if each else self._undrawn for each in sequences
        ]
        records = np.zeros((len(sequences), RECORD_WORDS.value), np.int64)
        fixed = np.frombuffer(b"".join([state.words for state in states]), np.int64)
        records[:, VOCAB_SIZE.value :] = fixed.reshape(len(sequences), -1)
        records[:, POSITION.value] = [len(each.tokens) if each else 0 for each in sequences]
        if constrained := {
            row: each for row, each in enumerate(sequences) if each and each.is_masked
        }:
            masks = _upload_masks(list(constrained.values()), logits.shape[1])
            offsets = masks.stride(0) * np.arange(len(masks))
            records[list(constrained), MASK.value] = masks.data_ptr() + offsets

        drawn = logits.new_empty(
            (len(sequences), 2), dtype=torch.int64
        )  # an id, and if it is valid
        scores, on_device = torch.empty_like(logits), device.upload(records)
        if reports_scores := records[:, IS_REPORTED.value].any():
            scores.fill_(-torch.inf)  # for the tokens that other rows' adapters have added
        _sample[len(sequences),](logits, scores, logits.stride(0), on_device, drawn, num_warps=16)

        num_alternatives = {
            row: min(each.request.sampling.logprobs, each.vocab_size)
            for row, each in enumerate(sequences)
            if each and each.request.sampling.logprobs is not None
        }
        results = [drawn]
        if num_alternatives:
            wanted = device.upload(np.array(list(num_alternatives)))
            most = max(num_alternatives.values())
            if reports_scores:
                logits = torch.where(on_device[:, IS_REPORTED.value, None] != 0, scores, logits)
            results += compute_logprobs(logits[wanted], drawn[wanted, 0], most)
        return Samples(
            drawn[:, 0], partial(_read_tokens, device.download(results), num_alternatives)
        )


def _start(sequence: Sequence) -> _State:
    """Give a sequence its state. From then on the kernel counts the tokens that it draws."""
    sampling, size, biases, counts = sequence.request.sampling, sequence.vocab_size, None, None
    if by_id := dict(sampling.logit_bias):
        biases = _scatter(size, np.array(list(by_id)), np.array(list(by_id.values())))
    if has_penalties(sampling):
        seen, times = count_tokens(sequence)
        counts = _scatter(size, seen, times + 1)
    sequence.sampler_state = state = _new_state(sampling, size, biases, counts)
    return state


def _new_state(
    sampling: SamplingParams, vocab_size: int, biases: Tensor | None, counts: Tensor | None
) -> _State:
    words = FIXED_WORDS.pack(
        *(vocab_size, min(sampling.top_k or vocab_size, vocab_size), sampling.seed),
        *(0 if tensor is None else tensor.data_ptr() for tensor in (biases, counts)),
        sampling.reports_processed,
        *(
            sampling.temperature and in_float32(sampling.temperature),
            sampling.top_p,
            sampling.min_p,
        ),
        *(sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty),
    )
    return _State(words, biases, counts)


def _scatter(size: int, ids: NDArray[np.int64], values: NDArray[Any]) -> Tensor:
    """Return a float32 vector on the device, of zeros but for those values."""
    zeros = torch.zeros(size, dtype=torch.float32, device=device.DEVICE)
    return zeros.index_copy_(0, device.upload(ids), device.upload(values.astype(np.float32)))


def _upload_masks(sequences: list[Sequence], width: int) -> Tensor:
    """Return the tokens that each sequence's mask allows, as bits."""
    masks = np.zeros((len(sequences), triton.cdiv(width, 8)), np.uint8)
    for mask, sequence in zip(masks, sequences, strict=True):
        bits = np.packbits(sequence.allowed_tokens(), bitorder="little")
        mask[: len(bits)] = bits
    return device.upload(masks)


def _read_tokens(
    wait: Callable[[], list[Tensor]], num_alternatives: dict[int, int]
) -> list[Token | None]:
    drawn, *logprobs = wait()
    tokens = [Token(token_id) if is_valid else None for token_id, is_valid in drawn.tolist()]
    if logprobs:
        detailed = Logprobs(*logprobs).tokens(num_alternatives.values())
        for row, token in zip(num_alternatives, detailed, strict=True):
            tokens[row] = tokens[row] and token
    return tokens


@triton.jit(do_not_specialize=["stride"])  # added tokens change it
def _sample(
    logits: tl.tensor, scores: tl.tensor, stride: tl.tensor, records: tl.tensor, drawn: tl.tensor
) -> None:
    row = tl.program_id(0).to(tl.int64)
    record, scores = records + row * RECORD_WORDS, scores + row * stride
    token, top, bottom, is_finite = _process_logits(logits + row * stride, scores, record)
    tl.debug_barrier()  # other threads may read the scores, or write the counts
    # Penalties can overflow logits that were finite. The greedy choice then stands.
    is_random = is_finite & (_float_at(record + TEMPERATURE) > 0) & (tl.abs(top) < INFINITY)
    cutoff = bottom
    if is_random:
        cutoff = _top_k_top_p_cutoff(scores, top, bottom, record)
        token = _draw(scores, top, cutoff, record)
    if tl.load(record + IS_REPORTED) != 0:
        tl.debug_barrier()
        _truncate(scores, top, cutoff, is_random, record)

    tl.store(drawn + 2 * row, token)
    tl.store(drawn + 2 * row + 1, is_finite)
    if tl.load(record + COUNTS) != 0:
        count = tl.load(record + COUNTS).to(tl.pointer_type(tl.float32)) + token
        tl.store(count, tl.maximum(tl.load(count), 1) + 1)


@triton.jit
def _float_at(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _process_logits(
    logits: tl.tensor, scores: tl.tensor, record: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Write a row's scores: its logits after biases, penalties and its schema's mask.

    Returns the best token, its score, the lowest allowed score, and whether the logits are finite.
    """
    size, mask = integer_at(record + VOCAB_SIZE), tl.load(record + MASK)
    biases, counts = tl.load(record + BIASES), tl.load(record + COUNTS)
    token, num_faults = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    top, bottom = tl.full((), -INFINITY, tl.float32), tl.full((), INFINITY, tl.float32)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        is_token = ids < size
        values = tl.load(logits + ids, is_token, 0.0)
        is_finite = tl.abs(values) < INFINITY
        num_faults += tl.sum(tl.where(is_finite, 0, 1))
        values = tl.where(is_finite, values, 0.0)
        if biases != 0:
            values += tl.load(biases.to(tl.pointer_type(tl.float32)) + ids, is_token, 0.0)
        if counts != 0:
            times = tl.load(counts.to(tl.pointer_type(tl.float32)) + ids, is_token, 0.0) - 1
            penalty = _float_at(record + REPETITION)
            penalised = tl.where(values > 0, values / penalty, values * penalty)
            penalised -= _float_at(record + FREQUENCY) * times
            penalised -= tl.where(times > 0, _float_at(record + PRESENCE), 0.0)
            values = tl.where(times >= 0, penalised, values)
        is_allowed = is_token
        if mask != 0:
            bits = tl.load(mask.to(tl.pointer_type(tl.uint8)) + ids // 8, is_token, 0)
            is_allowed = (bits.to(tl.int32) >> ids % 8) % 2 == 1
        values = tl.where(is_allowed, values, -INFINITY)
        tl.store(scores + ids, values, is_token)

        best, index = tl.max(values, 0, return_indices=True)
        token, top = tl.where(best > top, start + index, token), tl.maximum(top, best)
        bottom = tl.minimum(bottom, tl.min(tl.where(values > -INFINITY, values, INFINITY)))
    return token, top, bottom, num_faults == 0


@triton.jit
def _weigh(values: tl.tensor, top: tl.tensor, record: tl.tensor) -> tl.tensor:
    """Return the probabilities at the temperature, scaled so that the largest is 1, after min-p."""
    weights = tl.exp((values - top) / _float_at(record + TEMPERATURE))
    return tl.where(weights >= _float_at(record + MIN_P), weights, 0.0)


@triton.jit
def _top_k_top_p_cutoff(
    scores: tl.tensor, top: tl.tensor, cutoff: tl.tensor, record: tl.tensor
) -> tl.tensor:
    """Raise the cutoff to the lowest score that top-k and top-p keep."""
    top_k, top_p = integer_at(record + TOP_K), _float_at(record + TOP_P)
    if top_k < integer_at(record + VOCAB_SIZE):
        cutoff = _bisect(scores, top, cutoff, top_k.to(tl.float32), record, False)
    if top_p < 1:
        total, _, _ = _split_at(scores, top, cutoff, record, True)
        cutoff = _bisect(scores, top, cutoff, top_p * total, record, True)
    return cutoff


@triton.jit
def _bisect(
    scores: tl.tensor,
    top: tl.tensor,
    low: tl.tensor,
    target: tl.tensor,
    record: tl.tensor,
    is_weighted: tl.constexpr,
) -> tl.tensor:
    """Return the highest score at which the tokens from there up reach a target, or else `low`.

    Each bound moves to a score that a token has, so this is exact, and gaps take no time.
    """
    high = top
    while low < high:
        middle = low / 2 + high / 2
        pivot = tl.where((middle > low) & (middle < high), middle, high)
        total, above, below = _split_at(scores, top, pivot, record, is_weighted)
        low, high = tl.where(total >= target, above, low), tl.where(total >= target, high, below)
    return low


@triton.jit
def _split_at(
    scores: tl.tensor,
    top: tl.tensor,
    pivot: tl.tensor,
    record: tl.tensor,
    is_weighted: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the number or weight of the tokens from a pivot up, and the scores on either side."""
    size, totals = integer_at(record + VOCAB_SIZE), tl.zeros((BLOCK,), tl.float32)
    above, below = totals + INFINITY, totals - INFINITY
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(scores + ids, ids < size, -INFINITY)
        is_kept = values >= pivot
        totals += tl.where(is_kept, _weigh(values, top, record) if is_weighted else 1.0, 0.0)
        above = tl.minimum(above, tl.where(is_kept, values, INFINITY))
        below = tl.maximum(below, tl.where(is_kept, -INFINITY, values))
    return tl.sum(totals), tl.min(above), tl.max(below)


@triton.jit
def _draw(scores: tl.tensor, top: tl.tensor, cutoff: tl.tensor, record: tl.tensor) -> tl.tensor:
    """Draw a token by the Gumbel-max trick, with noise from the seed and the position alone."""
    size, seed = integer_at(record + VOCAB_SIZE), tl.load(record + SEED)
    token, winning = tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(scores + ids, ids < size, -INFINITY)
        weights = tl.where(values >= cutoff, _weigh(values, top, record), 0.0)
        noise = exponential_noise(seed, tl.load(record + POSITION), ids)
        best, index = tl.max(weights / noise, 0, return_indices=True)
        token, winning = tl.where(best > winning, start + index, token), tl.maximum(winning, best)
    return token


@triton.jit
def _truncate(
    scores: tl.tensor, top: tl.tensor, cutoff: tl.tensor, is_random: tl.tensor, record: tl.tensor
) -> None:
    """Turn a row's scores into the logits of the distribution that its token was drawn from."""
    size = integer_at(record + VOCAB_SIZE)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(scores + ids, ids < size, -INFINITY)
        scaled = tl.where(values == top, 0.0, values - top)
        if is_random:
            scaled /= _float_at(record + TEMPERATURE)
            is_kept = (values >= cutoff) & (tl.exp(scaled) >= _float_at(record + MIN_P))
            scaled = tl.where(is_kept, scaled, -INFINITY)
        tl.store(scores + ids, scaled, ids < size)


@triton.jit
def exponential_noise(seed: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Return each token's noise. The seed and the position are 64-bit integers."""
    return -tl.log(tl.maximum(tl.rand(seed, (position << 32) + ids), TINY))
