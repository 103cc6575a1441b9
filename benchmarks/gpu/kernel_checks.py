"""Each GPU kernel against its oracle. The tests run these too, on many more shapes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_deployments.engines.builtin import cuda_sampler, sampler
from lorafleet_deployments.engines.builtin.cuda_sampler import exponential_noise
from lorafleet_deployments.engines.builtin.kernels.cuda import device
from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels
from lorafleet_deployments.engines.builtin.kernels.interface import (
    PAGE_SIZE,
    AnyKernels,
    AttentionParams,
    ElementwiseFunction,
    ElementwiseOp,
    LinearGroup,
    LinearOp,
    LoraWeights,
    NormOp,
    Operation,
    TokenSpan,
)
from lorafleet_deployments.engines.builtin.kernels.reference import ReferenceKernels
from lorafleet_deployments.engines.builtin.sequence import Sequence as EngineSequence
from lorafleet_deployments.protocol import EngineRequest, SamplingParams

# Takes kernels, and a function that rounds a tensor and makes it theirs.
Computation = Callable[[AnyKernels, Callable[[Tensor], Tensor]], list[Tensor]]
Adapter = Sequence[LoraWeights]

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


def all_checks(config: Any, dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield a check of each kernel at a model's sizes, which raises AssertionError if it fails."""
    hidden, size, agree = config.hidden_size, config.head_dim, partial(assert_agrees, dtype)
    heads = config.num_attention_heads, config.num_key_value_heads, size
    widths, owners = [hidden, hidden // 4, hidden // 4], [0, None, 1, *[2] * 17, 3]
    adapters = [[random_lora(rank, width, hidden) for width in widths] for rank in (1, 8, 17, 64)]
    yield "LoRA", partial(agree, linear_group(hidden, widths, adapters, owners))
    steps = [(min(hidden, 1500), 70, 1), (1, 1, 1), (1, 40, 1)]
    yield "Attention", partial(agree, attention(heads, AttentionParams(size**-0.5), steps))
    windowed = AttentionParams(size**-0.5, 50, 40)
    yield "Attention, windowed and capped", partial(agree, attention(heads, windowed, steps))
    for rows in (3, 40):
        product = experts((4, hidden // 4, hidden), 2, [owners[row % 4] for row in range(rows)])
        yield f"Experts, {rows} rows", partial(agree, product)
    yield "Norms", partial(agree, norms(hidden, is_centred=False))
    yield "Fused operations", partial(agree, fused(*heads[::2], "silu"))
    yield "Sampling", partial(assert_samples_agree, SAMPLING, config.vocab_size, 2)


def assert_agrees(dtype: torch.dtype, compute: Computation) -> None:
    kernels = CudaKernels(dtype)
    found = compute(kernels, lambda x: x.to(kernels.device, dtype))
    expected = compute(ReferenceKernels(), lambda x: x.to(dtype).float())
    tolerance = max(6 * torch.finfo(dtype).eps, 2e-5)
    found = [each.float().cpu() for each in found]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance / 3)


def random_matrix(*shape: int) -> Tensor:
    return torch.randn(shape).div_(shape[-1] ** 0.5)


def random_lora(rank: int, outputs: int, inputs: int) -> LoraWeights:
    """Return factors, with a gain and a bias if the rank is odd."""
    gain, bias = torch.randn(2, outputs) if rank % 2 else (None, None)
    return LoraWeights(random_matrix(rank, inputs), random_matrix(outputs, rank), gain, bias)


def _load(
    kernels: AnyKernels, adapters: Sequence[Adapter], owners: Sequence[int | None], **flags: bool
) -> list[Any]:
    """Return each row's adapter on the device."""
    used = {owner for owner in owners if owner is not None}
    loaded = {i: kernels.to_device(kernels.pack_adapter(adapters[i], **flags)) for i in used}
    return [None if owner is None else loaded[owner] for owner in owners]


def linear_group(
    depth: int, widths: Sequence[int], adapters: Sequence[Adapter], owners: Sequence[int | None]
) -> Computation:
    """Run layers that share an input. Each row's owner is an index into `adapters`."""
    x, weights = torch.randn(len(owners), depth), [random_matrix(each, depth) for each in widths]

    def compute(kernels: AnyKernels, given: Callable[[Tensor], Tensor]) -> list[Tensor]:
        linears = [
            LinearOp(given(torch.empty(len(x), len(weight))), given(weight), module)
            for module, weight in enumerate(weights)
        ]
        by_row = _load(kernels, adapters, owners)
        program = kernels.compile([LinearGroup(given(x), linears)])
        program.run(range(1), len(x), kernels.segment(by_row), None)
        return [linear.y for linear in linears]

    return compute


def experts(
    shape: tuple[int, int, int], num_choices: int, owners: Sequence[int | None]
) -> Computation:
    """Run [experts, out, in] with LoRA of a rank one above each row's owner."""
    (num_experts, width, depth), rows = shape, len(owners)
    x, weights = torch.randn(rows, num_choices, depth), random_matrix(*shape)
    ids = torch.rand(rows, num_experts).argsort()[:, :num_choices]
    ranks = range(1, max(owner or 0 for owner in owners) + 2)
    adapters = [[random_lora(r, width, depth) for _ in range(1 + num_experts)] for r in ranks]

    def compute(kernels: AnyKernels, given: Callable[[Tensor], Tensor]) -> list[Tensor]:
        by_row = _load(kernels, adapters, owners, has_expert_lora=True)
        routing = kernels.route(ids.to(kernels.device), num_experts, kernels.segment(by_row))
        return [kernels.expert_linear(given(x), kernels.pack_experts(given(weights)), 1, routing)]

    return compute


def attention(
    heads: tuple[int, int, int], params: AttentionParams, steps: Sequence[Sequence[int]]
) -> Computation:
    """Run steps, each with so many rows of each sequence. `heads` is queries', keys', and size."""
    (num_heads, num_kv_heads, size), by_sequence = heads, list(zip(*steps, strict=True))
    counts = [-(-sum(lengths) // PAGE_SIZE) for lengths in by_sequence]
    pages = [each.tolist() for each in torch.randperm(sum(counts)).split(counts)]
    starts = zip(*(accumulate(lengths, initial=0) for lengths in by_sequence), strict=True)
    spans = [list(map(TokenSpan, *pair, pages)) for pair in zip(starts, steps, strict=False)]
    inputs = [
        [torch.randn(sum(lengths), n, size) for n in (num_heads, num_kv_heads, num_kv_heads)]
        for lengths in steps
    ]

    def compute(kernels: AnyKernels, given: Callable[[Tensor], Tensor]) -> list[Tensor]:
        # An earlier owner of the pages may have left anything in them.
        cache, outputs = kernels.new_kv_cache(sum(counts), num_kv_heads, size).fill_(torch.nan), []
        for step, (query, key, value) in zip(spans, inputs, strict=True):
            with kernels.step(step) as metadata:
                tensors = given(query), given(key), given(value)
                outputs.append(kernels.attend(*tensors, params, cache, metadata))
        return outputs

    return compute


def norms(width: int, is_centred: bool) -> Computation:
    x = 300 * (torch.randn(4, 3, width + 13) + 1)  # squares overflow float16
    vectors = torch.randn(2, width)

    def compute(kernels: AnyKernels, given: Callable[[Tensor], Tensor]) -> list[Tensor]:
        (weight, bias), y = vectors.to(kernels.device), given(torch.zeros(4, 3, width + 3))
        operation = NormOp(given(x)[..., :width], y[..., :width], weight, bias, 0.1, is_centred)
        kernels.compile([operation]).run(range(1), 3, None, None)
        return [y, kernels.rms_norm(given(x)[..., :width], weight, 0.1)]

    return compute


def fused(num_heads: int, size: int, activation: ElementwiseFunction) -> Computation:
    """Run a rotation, a gate and a residual's norm, as the operations that a trace has for them."""
    inputs, ones = torch.randn(4, 3, num_heads, size).clamp(-2, 2), torch.ones(size // 2)

    def compute(kernels: AnyKernels, given: Callable[[Tensor], Tensor]) -> list[Tensor]:
        x, cos, sin, up = given(inputs.clone())
        straight, swapped, crossed, rotated, *rest = given(torch.zeros(8, *x.shape))
        (lower, upper), (first, second) = x.chunk(2, 2), swapped.chunk(2, 2)
        one, minus_one, negated = (
            given(each).expand_as(lower) for each in (ones, -ones, 0 * lower)
        )
        wide, up, active, gated, total, y = (t.view(3, 1, -1) for t in (rotated, up, *rest))
        operations: list[Operation] = [
            ElementwiseOp("multiply", x, cos, straight),
            ElementwiseOp("multiply", upper, minus_one, negated),
            ElementwiseOp("multiply", negated, one, first),
            ElementwiseOp("multiply", lower, one, second),
            ElementwiseOp("multiply", swapped, sin, crossed),
            ElementwiseOp("add", straight, crossed, rotated),
            ElementwiseOp(activation, up, up, active),
            ElementwiseOp("multiply", active, wide, gated),
            ElementwiseOp("add", gated, up, total),
            NormOp(total, y, torch.ones(y.shape[2], device=kernels.device), None, 0.1),
        ]
        kernels.compile(operations).run(range(len(operations)), 3, None, None)
        return [rotated, gated, total, y]

    return compute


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
            scores, sampling = sampler.process_logits(row, sequence), sequence.request.sampling
            if sampling.temperature:
                scores = sampler.kept_weights(scores, sampling) / _noise_for(sequence)
            assert token
            assert token.id == scores.argmax(), sampling
            sequence.append_token(token.id)


def _noise_for(sequence: EngineSequence) -> NDArray[np.float32]:
    noise = torch.empty(triton.cdiv(sequence.vocab_size, 1024), 1024, device=device.DEVICE)
    key = device.upload(np.array([sequence.request.sampling.seed, len(sequence.tokens)]))
    _write_noise[len(noise),](noise, key)
    return noise.cpu().numpy().ravel()[: sequence.vocab_size]


@triton.jit
def _write_noise(noise: tl.tensor, key: tl.tensor) -> None:
    ids = 1024 * tl.program_id(0) + tl.arange(0, 1024)
    tl.store(noise + ids, exponential_noise(tl.load(key), tl.load(key + 1), ids))
