"""Each GPU kernel against its oracle. The tests run these too, on many more shapes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.gpu import computations
from benchmarks.gpu.block_formats import REAL_FORMATS, random_quantized, unrotated
from benchmarks.gpu.computations import Computation, Given, random_lora
from lorafleet_deployments.engines.builtin import cuda_sampler, sampler
from lorafleet_deployments.engines.builtin.cuda_sampler import exponential_noise
from lorafleet_deployments.engines.builtin.kernels.cuda import device, panels
from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels
from lorafleet_deployments.engines.builtin.kernels.cuda.rotation import Rotated
from lorafleet_deployments.engines.builtin.kernels.interface import (
    AnyKernels,
    AttentionParams,
)
from lorafleet_deployments.engines.builtin.kernels.reference import ReferenceKernels
from lorafleet_deployments.engines.builtin.sequence import Sequence as EngineSequence
from lorafleet_deployments.protocol import EngineRequest, SamplingParams, Token

PENALTIES: dict[str, Any] = {"presence_penalty": 1, "frequency_penalty": 2, "repetition_penalty": 2}
SAMPLING = [
    SamplingParams(),
    SamplingParams(1.0, seed=-(2**63)),
    SamplingParams(2.0, top_k=5, seed=1),
    SamplingParams(0.7, top_p=0.6, seed=2),
    SamplingParams(3.0, top_k=40, top_p=0.5, min_p=0.2, seed=3),
    SamplingParams(logit_bias=((3, 100), (4, 99)), **PENALTIES),
    SamplingParams(1.5, top_p=0.9, seed=4, json_schema="{}", **PENALTIES),
]
SAMPLING[3] = replace(SAMPLING[3], logprobs=8)
SAMPLING += [replace(each, logprobs=8, logprobs_mode="processed_logprobs") for each in SAMPLING[4:]]


def all_checks(config: Any, dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield a check of each kernel at a model's sizes, which raises AssertionError if it fails."""
    hidden, size, agree = config.hidden_size, config.head_dim, partial(assert_agrees, dtype)
    heads = config.num_attention_heads, config.num_key_value_heads, size
    widths, owners = [hidden, hidden // 4, hidden // 4], [0, None, 1, *[2] * 17, 3]
    adapters = [[random_lora(rank, width, hidden) for width in widths] for rank in (1, 8, 17, 64)]
    yield "LoRA", partial(agree, computations.linear_group(hidden, widths, adapters, owners))
    steps = [(min(hidden, 1500), 70, 1), (1, 1, 1), (1, 40, 1)]
    yield (
        "Attention",
        partial(agree, computations.attention(heads, AttentionParams(size**-0.5), steps)),
    )
    windowed = AttentionParams(size**-0.5, 50, 40)
    yield (
        "Attention, windowed and capped",
        partial(agree, computations.attention(heads, windowed, steps)),
    )
    for rows in (3, 40):
        product = computations.experts(
            (4, hidden // 4, hidden), 2, [owners[row % 4] for row in range(rows)]
        )
        yield f"Experts, {rows} rows", partial(agree, product)
    yield from _quantized_checks(hidden, dtype)
    sunk = computations.attention(
        (*heads, 2 * size), AttentionParams(size**-0.5), steps, has_sinks=True
    )
    yield "Attention with sinks and wide values", partial(agree, sunk)
    steps = [(20, 3, 1), (1, 1, 1)]
    yield "Convolution", partial(agree, computations.convolution(4, hidden, steps))
    for name, is_delta_rule in [("Mamba 2", False), ("The delta rule", True)]:
        yield (
            name,
            partial(agree, computations.recurrence((4, 2, size, size), is_delta_rule, steps)),
        )
    yield "Norms", partial(agree, computations.norms(hidden, is_centred=False))
    yield "Fused operations", partial(agree, computations.fused(*heads[::2], "silu"))
    yield "Sampling", partial(assert_samples_agree, SAMPLING, config.vocab_size, 2)


def _quantized_checks(hidden: int, dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], None]]]:
    depth, width, agree = hidden + -hidden % 256, hidden // 4, partial(assert_agrees, dtype)
    adapters = [[random_lora(17, width, depth)]]
    for name, form in REAL_FORMATS.items():
        product = computations.linear_group(depth, [width], adapters, [0, None], form)
        yield f"{name} weights", partial(agree, product)
    for rows in (1, 40, 200, 300):  # each route
        head = computations.tied_head(REAL_FORMATS["NF4"], width, depth, rows)
        yield f"A quantized embedding and head, {rows} rows", partial(agree, head)
    yield "Inputs' rotation", partial(_assert_rotation_agrees, dtype, depth)
    for rows in (3, 40):
        product = computations.experts((4, width, depth), 2, [0] * rows, REAL_FORMATS["MXFP4"])
        yield f"MXFP4 experts, {rows} rows", partial(agree, product)


def _assert_rotation_agrees(dtype: torch.dtype, depth: int) -> None:
    """Check a weight as `quantization` leaves it. The quantizer itself would need Numba."""
    weight = random_quantized(REAL_FORMATS["NF4"], 70, depth)
    x, factors = torch.randn(40, depth), torch.rand(depth) + 0.5
    plain = unrotated(weight) * factors

    def compute(kernels: AnyKernels, given: Given) -> list[Tensor]:
        packed: Any = plain
        if isinstance(kernels, CudaKernels):
            packed = kernels.to_device(Rotated(panels.pack(weight, 1), factors, weight.shape))
        rows = kernels.embed(kernels.upload([69, 0]), packed)
        return [rows * depth**0.5, kernels.linear(given(x), packed)]

    assert_agrees(dtype, compute)


def assert_agrees(dtype: torch.dtype, compute: Computation) -> None:
    kernels = CudaKernels(dtype)
    found = compute(kernels, lambda x: x.to(kernels.device, dtype))
    expected = compute(ReferenceKernels(), lambda x: x.to(dtype).float())
    tolerance = max(6 * torch.finfo(dtype).eps, 2e-5)
    found = [each.float().cpu() for each in found]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance / 3)


class FixedMask(NamedTuple):
    """Stands in for a schema's matcher, which needs llguidance."""

    mask: NDArray[np.bool_]

    def allowed_tokens(self, vocab_size: int) -> NDArray[np.bool_]:
        return self.mask

    def advance(self, token_id: int) -> None:
        """The mask stays as it is."""


def assert_samples_agree(options: Sequence[SamplingParams], vocab_size: int, steps: int) -> None:
    """Hold the device's draws to the host's rules, given the device's noise."""
    sequences, on_device = [], cuda_sampler.CudaSampler(vocab_size)
    for sampling in options:
        request = EngineRequest("", "", None, (3, 5, 3), steps + 2, sampling, generated=(4, 4))
        sequences.append(EngineSequence(request, vocab_size))
        if sampling.json_schema:
            sequences[-1].matcher = FixedMask((torch.rand(vocab_size) < 0.3).numpy())  # type: ignore[assignment]
    # The same at each step, so that penalties matter. In 16 bits, so that there are ties.
    logits = (3 * torch.randn(len(options), vocab_size)).bfloat16().float()
    for _ in range(steps):
        tokens = on_device.sample(logits.to(device.DEVICE), [*sequences]).wait()
        for row, sequence, token in zip(logits.numpy(), sequences, tokens, strict=True):
            sampling = sequence.request.sampling
            scores = sampler.truncate(sampler.process_logits(row, sequence), sampling)
            odds = np.exp(scores) / _noise_for(sequence) if sampling.temperature else scores
            assert token
            assert token.id == odds.argmax(), sampling
            if sampling.logprobs is not None:
                _assert_reports(token, scores if sampling.reports_processed else row)
            sequence.append_token(token.id)


def _assert_reports(token: Token, logits: NDArray[np.float32]) -> None:
    expected = torch.from_numpy(logits).log_softmax(0)
    found = torch.tensor([token.logprob, *(logprob for _, logprob in token.top)])
    best = expected.topk(len(token.top)).values
    torch.testing.assert_close(found, torch.cat([expected[[token.id]], best]), atol=1e-4, rtol=1e-5)


def _noise_for(sequence: EngineSequence) -> NDArray[np.float32]:
    noise = torch.empty(triton.cdiv(sequence.vocab_size, 1024), 1024, device=device.DEVICE)
    key = device.upload(np.array([sequence.request.sampling.seed, len(sequence.tokens)]))
    _write_noise[len(noise),](noise, key)
    return noise.cpu().numpy().ravel()[: sequence.vocab_size]


@triton.jit
def _write_noise(noise: tl.tensor, key: tl.tensor) -> None:
    ids = 1024 * tl.program_id(0) + tl.arange(0, 1024)
    tl.store(noise + ids, exponential_noise(tl.load(key), tl.load(key + 1), ids))
