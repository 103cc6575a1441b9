"""Random work for each of the kernels' operations, which any device's kernels can be given."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.block_formats import random_quantized
from lorafleet_deployments.engines.builtin.kernels.interface import (
    PAGE_SIZE,
    AnyKernels,
    AttentionOp,
    AttentionParams,
    ConvolutionOp,
    ElementwiseFunction,
    ElementwiseOp,
    ExpertLinearOp,
    LinearGroup,
    LinearOp,
    LoraWeights,
    NormOp,
    Operation,
    PagedCache,
    RecurrenceOp,
    StateCache,
    TokenSpan,
    Weight,
)
from lorafleet_deployments.models.quantized import BlockFormat

Given = Callable[[Tensor], Tensor]  # rounds a tensor, and makes it the kernels'
Computation = Callable[[AnyKernels, Given], list[Tensor]]
Adapter = Sequence[LoraWeights]
Steps = Sequence[Sequence[int]]  # each has so many rows of each sequence


def random_matrix(*shape: int) -> Tensor:
    return torch.randn(shape).div_(shape[-1] ** 0.5)


def _random_weight(form: BlockFormat | None, *shape: int) -> Weight:
    return random_quantized(form, *shape) if form else random_matrix(*shape)


def _packed(kernels: AnyKernels, given: Given, weight: Weight) -> Any:
    """Return a weight or experts on the device. An oracle's are rounded as the device's will be."""
    packed = (kernels.pack_weight if len(weight.shape) == 2 else kernels.pack_experts)(weight)
    return given(packed) if isinstance(packed, Tensor) else kernels.to_device(packed)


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


def _run(
    kernels: AnyKernels, op: Operation, rows: int, segments: Any = None, metadata: Any = None
) -> None:
    kernels.compile([op]).run(range(1), rows, segments, metadata)


def _dirty_blocks(kernels: AnyKernels, dtype: torch.dtype, count: int, size: int) -> Tensor:
    """Return [count, size] of NaN, since an earlier owner may have left anything in a block."""
    return (
        kernels.allocate(count * size * dtype.itemsize)
        .view(dtype)
        .view(count, size)
        .fill_(torch.nan)
    )


def linear_group(
    depth: int,
    widths: Sequence[int],
    adapters: Sequence[Adapter],
    owners: Sequence[int | None],
    form: BlockFormat | None = None,
) -> Computation:
    """Run layers that share an input. Each row's owner is an index into `adapters`."""
    x, weights = (
        torch.randn(len(owners), depth),
        [_random_weight(form, each, depth) for each in widths],
    )

    def compute(kernels: AnyKernels, given: Given) -> list[Tensor]:
        linears = [
            LinearOp(
                given(torch.empty(len(x), weight.shape[0])), _packed(kernels, given, weight), module
            )
            for module, weight in enumerate(weights)
        ]
        by_row = _load(kernels, adapters, owners)
        _run(kernels, LinearGroup(given(x), linears), len(x), kernels.segment(by_row))
        return [linear.y for linear in linears]

    return compute


def experts(
    shape: tuple[int, int, int],
    num_choices: int,
    owners: Sequence[int | None],
    form: BlockFormat | None = None,
) -> Computation:
    """Run [experts, out, in] with LoRA of a rank one above each row's owner."""
    (num_experts, width, depth), rows = shape, len(owners)
    x, weights = torch.randn(rows, num_choices, depth), _random_weight(form, *shape)
    ids = torch.rand(rows, num_experts).argsort()[:, :num_choices]
    bias = torch.randn(num_experts, width)
    ranks = range(1, max(owner or 0 for owner in owners) + 2)
    adapters = [[random_lora(r, width, depth) for _ in range(1 + num_experts)] for r in ranks]

    def compute(kernels: AnyKernels, given: Given) -> list[Tensor]:
        by_row = _load(kernels, adapters, owners, has_expert_lora=True)
        y, packed = given(torch.zeros(rows, num_choices, width)), _packed(kernels, given, weights)
        op = ExpertLinearOp(given(x), kernels.upload(ids), y, packed, 1, bias.to(kernels.device))
        _run(kernels, op, rows, kernels.segment(by_row))
        return [y]

    return compute


def tied_head(form: BlockFormat, vocab_size: int, depth: int, rows: int) -> Computation:
    """Look up rows of a quantized table, and multiply by it as a head with LoRA."""
    weight, x = random_quantized(form, vocab_size, depth), torch.randn(rows, depth)
    ids, adapters = torch.randint(vocab_size, (rows,)), [[random_lora(3, vocab_size, depth)]]

    def compute(kernels: AnyKernels, given: Given) -> list[Tensor]:
        packed, by_row = _packed(kernels, given, weight), _load(kernels, adapters, [0] * rows)
        logits = kernels.lora_linear(given(x), packed, 0, kernels.segment(by_row))
        return [kernels.embed(kernels.upload(ids), packed) * depth**0.5, logits]

    return compute


def _starts(steps: Steps) -> list[tuple[int, ...]]:
    """Return each sequence's length before each step, and after the last."""
    return list(
        zip(*(accumulate(each, initial=0) for each in zip(*steps, strict=True)), strict=True)
    )


def attention(
    heads: tuple[int, ...],
    params: AttentionParams,
    steps: Steps,
    has_sinks: bool = False,
    cache_dtype: torch.dtype | None = None,
) -> Computation:
    """Run a layer, and another that shares its cache. `heads` is queries', keys', and their size.

    A fourth number gives the values another size.
    """
    (num_heads, num_kv_heads, size, *_), value_size, starts = heads, heads[-1], _starts(steps)
    counts = [-(-length // PAGE_SIZE) for length in starts[-1]]
    pages = [
        [[-1] * len(each), each.tolist()] for each in torch.randperm(sum(counts)).split(counts)
    ]
    shapes = (num_heads, size), (num_heads, size), (num_kv_heads, size), (num_kv_heads, value_size)
    inputs = [[torch.randn(sum(lengths), *shape) for shape in shapes] for lengths in steps]
    sinks = 2 * torch.randn(num_heads)

    def compute(kernels: AnyKernels, given: Given) -> list[Tensor]:
        page_size, outputs = PAGE_SIZE * num_kv_heads * (size + value_size), []
        blocks = _dirty_blocks(kernels, cache_dtype or kernels.dtype, sum(counts), page_size + 64)
        cache = PagedCache(blocks[:, 64:], table=1)
        own_sinks = sinks.to(kernels.device) if has_sinks else None
        for before, lengths, tensors in zip(starts, steps, inputs, strict=False):
            *queries, key, value = map(given, tensors)
            with kernels.step(list(map(TokenSpan, before, lengths, pages))) as metadata:
                for query, is_stored in zip(queries, (False, True), strict=True):
                    outputs.append(y := given(torch.zeros(len(query), num_heads, value_size)))
                    op = AttentionOp(query, key, value, y, params, own_sinks, is_stored, cache)
                    _run(kernels, op, len(y), metadata=metadata)
                    key, value = (
                        key * torch.nan,
                        value * torch.nan,
                    )  # the second must not store them
        return outputs

    return compute


def convolution(taps: int, channels: int, steps: Steps) -> Computation:
    x, weight, bias = (
        torch.randn(sum(map(sum, steps)), channels),
        random_matrix(channels, taps),
        torch.randn(channels),
    )

    def make(given: Given, device: torch.device, rows: slice) -> ConvolutionOp:
        y = given(torch.zeros_like(x[rows]))
        return ConvolutionOp(given(x[rows]), y, weight.T.contiguous().to(device), bias.to(device))

    return _with_state(make, steps)


def recurrence(heads: tuple[int, int, int, int], is_delta_rule: bool, steps: Steps) -> Computation:
    """`heads` is the values', the keys', the keys' size and the values' size."""
    (num_heads, num_groups, key_size, size), total = heads, sum(map(sum, steps))
    query, key = torch.nn.functional.normalize(torch.randn(2, total, num_groups, key_size), dim=-1)
    value, (decay, beta) = torch.randn(total, num_heads, size), torch.rand(2, total, num_heads)

    def make(given: Given, _: torch.device, rows: slice) -> RecurrenceOp:
        q, k, v, g, b, y = (
            given(x[rows]) for x in (query, key, value, -decay / 4, beta, 0 * value)
        )
        return RecurrenceOp(q, k, v, g, b, y, is_delta_rule)

    return _with_state(make, steps)


def _with_state(
    make: Callable[[Given, torch.device, slice], ConvolutionOp | RecurrenceOp], steps: Steps
) -> Computation:
    """Run steps that each start from a snapshot, which the one before took at its end."""

    def compute(kernels: AnyKernels, given: Given) -> list[Tensor]:
        ends = list(accumulate(map(sum, steps), initial=0))
        operations = [make(given, kernels.device, slice(*pair)) for pair in pairwise(ends)]
        size, count = operations[0].piece_sizes[0], len(operations[0].piece_sizes)
        places = kernels.upload([(piece % 2, piece // 2 * size) for piece in range(count)])
        cache = StateCache(
            _dirty_blocks(kernels, torch.float32, 8 * len(steps[0]), count * size), places
        )
        for number, (op, before, lengths) in enumerate(
            zip(operations, _starts(steps), steps, strict=False)
        ):
            spans = []
            for sequence, (start, length) in enumerate(zip(before, lengths, strict=True)):
                *snapshots, half, own = torch.arange(8).view(4, 2).add(8 * sequence).tolist()
                source, target = snapshots[number % 2], snapshots[1 - number % 2]
                states = (0, source), (length // 2, half), (length, target), (length, own)
                spans.append(TokenSpan(start, length, [], states))
            with kernels.step(spans) as metadata:
                _run(kernels, replace(op, cache=cache), len(op.y), metadata=metadata)
        return [op.y for op in operations]

    return compute


def norms(width: int, is_centred: bool) -> Computation:
    x = 300 * (torch.randn(4, 3, width + 13) + 1)  # squares overflow float16
    vectors = torch.randn(2, 3, width)

    def compute(kernels: AnyKernels, given: Given) -> list[Tensor]:
        (weight, bias), outputs = vectors.to(kernels.device), given(torch.zeros(2, 4, 3, width + 3))
        rows, (shared, grouped) = given(x)[..., :width], outputs[..., :width]
        _run(kernels, NormOp(rows, shared, weight[0], None, 0.1, is_centred), 3)
        _run(kernels, NormOp(rows, grouped, weight, bias, 0.1, is_centred), 3)
        return [outputs]

    return compute


def fused(num_heads: int, size: int, activation: ElementwiseFunction) -> Computation:
    """Run a rotation, a gate and a residual's norm, as the operations that a trace has for them."""
    inputs, ones = torch.randn(4, 3, num_heads, size).clamp(-2, 2), torch.ones(size // 2)

    def compute(kernels: AnyKernels, given: Given) -> list[Tensor]:
        x, cos, sin, up = given(inputs.clone())
        straight, swapped, crossed, rotated, *rest = given(torch.zeros(8, *x.shape))
        (lower, upper), (first, second) = x.chunk(2, 2), swapped.chunk(2, 2)
        one, minus_one, negated = (
            given(each).expand_as(lower) for each in (ones, -ones, 0 * lower)
        )
        wide, up, active, gated, total, y = (t.view(3, 1, -1) for t in (rotated, up, *rest))
        operations: list[Operation] = [
            ElementwiseOp("multiply", x, cos, straight, lifetime=5),
            ElementwiseOp("multiply", upper, minus_one, negated, lifetime=1),
            ElementwiseOp("multiply", negated, one, first, lifetime=2),
            ElementwiseOp("multiply", lower, one, second, lifetime=1),
            ElementwiseOp("multiply", swapped, sin, crossed, lifetime=1),
            ElementwiseOp("add", straight, crossed, rotated),
            ElementwiseOp(activation, up, up, active, lifetime=1),
            ElementwiseOp("multiply", active, wide, gated),
            ElementwiseOp("add", gated, up, total),
            NormOp(total, y, torch.ones(y.shape[2], device=kernels.device), None, 0.1),
        ]
        kernels.compile(operations).run(range(len(operations)), 3, None, None)
        return [rotated, gated, total, y]

    return compute
