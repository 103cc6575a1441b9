"""Each kernel in plain torch: slow, obvious, and the oracle for every device's kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from itertools import groupby, pairwise

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.host import HostKernels
from lorafleet_deployments.engines.builtin.kernels.interface import (
    PAGE_SIZE,
    AttentionOp,
    ConvolutionOp,
    ElementwiseFunction,
    ElementwiseOp,
    ExpertLinearOp,
    LinearGroup,
    LoraWeights,
    NormOp,
    Operation,
    RecurrenceOp,
    TokenSpan,
    Weight,
)

aten = torch.ops.aten

ReferenceAdapter = Sequence[LoraWeights]
Segments = Sequence[ReferenceAdapter | None]
Spans = Sequence[TokenSpan]

FUNCTIONS: dict[ElementwiseFunction, Callable[..., Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "sigmoid": lambda a, _, out: torch.sigmoid(a, out=out),
    "silu": lambda a, _, out: aten.silu.out(a, out=out),
    "gelu": lambda a, _, out: aten.gelu.out(a, approximate="tanh", out=out),
    "softplus": lambda a, _, out: aten.softplus.out(a, out=out),
}


class ReferenceKernels(HostKernels[Tensor, ReferenceAdapter, Segments, Spans]):
    """Implements `Kernels`, which documents its methods."""

    step_tokens = 512

    def pack_weight(self, weight: Weight) -> Tensor:
        if isinstance(weight, Tensor):
            return weight.to(torch.float32, copy=True)
        return torch.from_numpy(weight.dequantize())

    def pack_experts(self, weights: Weight) -> Tensor:
        return self.pack_weight(weights)

    def quantize(self, weight: Weight, bits: int, input_scales: Tensor | None = None) -> Tensor:
        """Return the weight unrounded, which is what a quantized one is held to."""
        return self.pack_weight(weight)

    def pack_adapter(
        self, weights: ReferenceAdapter, has_expert_lora: bool = False
    ) -> ReferenceAdapter:
        return deepcopy(weights)

    def allocate(self, num_bytes: int) -> Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8)

    def step(self, spans: Spans) -> AbstractContextManager[Spans]:
        return nullcontext(spans)

    def segment(self, adapters: Segments) -> Segments:
        return adapters

    def embed(self, ids: Tensor, weight: Tensor) -> Tensor:
        return weight[ids]

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.T

    def lora_linear(self, x: Tensor, weight: Tensor, module: int, segments: Segments) -> Tensor:
        y, end = x @ weight.T, 0
        for _, run in groupby(segments, key=id):
            first, end = end, end + len(list(run))
            rows, adapter = slice(first, end), segments[first]
            a, b, gain, bias = adapter[module] if adapter else LoraWeights()
            if gain is not None:
                y[..., rows, :] *= gain
            if a is not None and b is not None:
                y[..., rows, :] += x[..., rows, :] @ a.T @ b.T
            if bias is not None:
                y[..., rows, :] += bias
        return y

    def compile(self, operations: Sequence[Operation]) -> "ReferenceProgram":
        return ReferenceProgram(self, operations)

    def close(self) -> None:
        """There are no threads to end."""


@dataclass(frozen=True)
class ReferenceProgram:
    """Runs operations one at a time."""

    kernels: ReferenceKernels
    operations: Sequence[Operation]

    def run(self, operations: range, rows: int, segments: Segments, metadata: Spans) -> None:
        multiply = self.kernels.lora_linear
        for op in map(self.operations.__getitem__, operations):
            match op:
                case LinearGroup(x, linears):
                    for linear in linears:
                        y = multiply(x[:rows], linear.weight, linear.module, segments)
                        linear.y[:rows] = y if linear.bias is None else y + linear.bias
                case ExpertLinearOp(x, expert_ids, y, weights, module, bias):
                    for expert in expert_ids[:rows].unique().tolist():
                        chosen = torch.where(expert_ids[:rows] == expert)
                        adapters = [segments[row] for row in chosen[0].tolist()]
                        y[chosen] = multiply(x[chosen], weights[expert], module + expert, adapters)
                        y[chosen] += 0 if bias is None else bias[expert]
                case NormOp(x, y, weight, bias, epsilon, is_centred):
                    x = x[:rows] - x[:rows].mean(-1, keepdim=True) * is_centred
                    y[:rows] = weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
                    y[:rows] += 0 if bias is None else bias
                case AttentionOp():
                    for span, first_row in _first_rows(metadata):
                        _attend(op, span, slice(first_row, first_row + span.length))
                case ConvolutionOp() | RecurrenceOp():
                    for span, first_row in _first_rows(metadata):
                        _scan(op, span, first_row)
                case ElementwiseOp(function, a, b, y):
                    FUNCTIONS[function](a[:rows], b[:rows], out=y[:rows])


def _first_rows(spans: Spans) -> Iterator[tuple[TokenSpan, int]]:
    first = 0
    for span in spans:
        yield span, first
        first += span.length


def _attend(op: AttentionOp, span: TokenSpan, rows: slice) -> None:
    (scale, cap, window), (_, num_heads, size) = op.params, op.key.shape
    cache = op.cache.pages.unflatten(1, (PAGE_SIZE, num_heads, -1))
    positions = torch.arange(
        max(span.start + 1 - window, 0) if window else 0, span.start + span.length
    )
    pages = torch.tensor(span.pages[op.cache.table])[positions // PAGE_SIZE]
    if not op.is_stored:
        new = pages[-span.length :], positions[-span.length :] % PAGE_SIZE
        cache[new] = torch.cat([op.key[rows], op.value[rows]], -1).to(cache.dtype)
    stored = cache[pages, positions % PAGE_SIZE].to(op.query.dtype)
    stored = stored.repeat_interleave(op.y.shape[1] // num_heads, 1)

    scores = torch.einsum("qhd,khd->hqk", op.query[rows], stored[..., :size]) * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    ages = positions[-span.length :, None] - positions
    scores.masked_fill_((ages < 0) | (ages >= (window or torch.inf)), -torch.inf)
    if op.sinks is not None:
        scores = torch.cat([scores, op.sinks[:, None, None].expand(-1, span.length, 1)], -1)
    weights = scores.softmax(-1)[..., : len(positions)]
    op.y[rows] = torch.einsum("hqk,khd->qhd", weights, stored[..., size:])


def _scan(op: ConvolutionOp | RecurrenceOp, span: TokenSpan, first_row: int) -> None:
    """Take a sequence's state through its tokens, and store it wherever the span says."""
    size, (blocks, places) = op.piece_sizes[0], op.cache

    def pieces_in(state_blocks: Sequence[int]) -> tuple[Tensor, Tensor]:
        return torch.tensor(state_blocks)[places[:, :1]], places[:, 1:] + torch.arange(size)

    state = blocks[pieces_in(span.states[0][1])] if span.start else torch.zeros(len(places), size)
    for (done, _), (until, state_blocks) in pairwise(span.states):
        for row in range(first_row + done, first_row + until):
            state = (
                _convolve(op, state, row)
                if isinstance(op, ConvolutionOp)
                else _recur(op, state, row)
            )
        blocks[pieces_in(state_blocks)] = state


def _convolve(op: ConvolutionOp, state: Tensor, row: int) -> Tensor:
    taps, channels = op.weight.shape
    history = state.view(-1, taps - 1)  # by channel, with the last piece's spare ones
    inputs = torch.column_stack([history[:channels], op.x[row]])
    op.y[row] = (inputs * op.weight.T).sum(1) + (0 if op.bias is None else op.bias)
    history[:channels] = inputs[:, 1:]
    return state


def _recur(op: RecurrenceOp, state: Tensor, row: int) -> Tensor:
    value, group = op.value[row], op.value.shape[1] // op.key.shape[1]
    query, key = (each[row].repeat_interleave(group, 0)[..., None] for each in (op.query, op.key))
    matrix = state.view(len(value), -1, value.shape[1]) * op.log_decay[row, :, None, None].exp()
    if op.is_delta_rule:
        value = value - (key * matrix).sum(1)
    matrix += key * (op.beta[row, :, None] * value)[:, None]
    op.y[row] = (query * matrix).sum(1)
    return matrix.flatten(1)
