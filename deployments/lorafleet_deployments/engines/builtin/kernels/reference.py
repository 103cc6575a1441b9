"""Each kernel in plain torch: slow, obvious, and the oracle for every device's kernels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.host import HostKernels
from lorafleet_deployments.engines.builtin.kernels.interface import (
    PAGE_SIZE,
    AttentionOp,
    AttentionParams,
    ElementwiseOp,
    LinearGroup,
    LoraWeights,
    NormOp,
    Operation,
    TokenSpan,
)

ReferenceAdapter = Sequence[LoraWeights]
Segments = Sequence[ReferenceAdapter | None]
Spans = Sequence[TokenSpan]

FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "multiply": torch.mul,
    "silu": lambda a, _: torch.nn.functional.silu(a),
    "gelu": lambda a, _: torch.nn.functional.gelu(a, approximate="tanh"),
}


class ReferenceKernels(HostKernels[Tensor, ReferenceAdapter, Segments, Spans, Tensor]):
    """Implements `Kernels`, which documents its methods."""

    step_tokens = 512

    def pack_weight(self, weight: Tensor) -> Tensor:
        return weight.to(torch.float32, copy=True)

    def pack_adapter(
        self, weights: ReferenceAdapter, has_expert_lora: bool = False
    ) -> ReferenceAdapter:
        return deepcopy(weights)

    def new_kv_cache(self, num_pages: int, num_heads: int, head_size: int) -> Tensor:
        return torch.empty(2, num_pages * PAGE_SIZE, num_heads, head_size)

    def step(self, spans: Spans) -> AbstractContextManager[Spans]:
        return nullcontext(spans)

    def segment(self, adapters: Segments) -> Segments:
        return adapters

    def embed(self, ids: Tensor, weight: Tensor) -> Tensor:
        return weight[ids]

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.T

    def lora_linear(self, x: Tensor, weight: Tensor, module: int, segments: Segments) -> Tensor:
        y = x @ weight.T
        for row, adapter in enumerate(segments):
            a, b, gain, bias = adapter[module] if adapter else LoraWeights()
            if gain is not None:
                y[..., row, :] *= gain
            if a is not None and b is not None:
                y[..., row, :] += x[..., row, :] @ a.T @ b.T
            if bias is not None:
                y[..., row, :] += bias
        return y

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        cache: Tensor,
        metadata: Spans,
    ) -> Tensor:
        group = query.shape[1] // key.shape[1]
        output = torch.empty_like(query)
        for span, rows in _rows_by_span(metadata):
            positions = torch.arange(span.start + span.length)
            pages = torch.tensor(span.pages)[positions // PAGE_SIZE]
            slots = pages * PAGE_SIZE + positions % PAGE_SIZE
            cache[:, slots[span.start :]] = torch.stack([key[rows], value[rows]])
            keys, values = cache[:, slots].repeat_interleave(group, dim=2)
            scores = torch.einsum("qhd,khd->hqk", query[rows], keys) * params.scale
            if params.cap:
                scores = params.cap * torch.tanh(scores / params.cap)
            ages = positions[span.start :, None] - positions
            scores.masked_fill_((ages < 0) | (ages >= (params.window or torch.inf)), -torch.inf)
            output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        return output

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)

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
        for op in map(self.operations.__getitem__, operations):
            match op:
                case LinearGroup(x, linears):
                    for linear in linears:
                        y = self.kernels.lora_linear(
                            x[:rows], linear.weight, linear.module, segments
                        )
                        linear.y[:rows] = y if linear.bias is None else y + linear.bias
                case NormOp(x, y, weight, bias, epsilon, is_centred):
                    x = x[:rows] - x[:rows].mean(-1, keepdim=True) * is_centred
                    y[:rows] = self.kernels.rms_norm(x, weight, epsilon)
                    y[:rows] += 0 if bias is None else bias
                case AttentionOp(query, key, value, y, params, cache):
                    inputs = query[:rows], key[:rows], value[:rows]
                    y[:rows] = self.kernels.attend(*inputs, params, cache, metadata)
                case ElementwiseOp(function, a, b, y):
                    y[:rows] = FUNCTIONS[function](a[:rows], b[:rows])


def _rows_by_span(metadata: Spans) -> list[tuple[TokenSpan, slice]]:
    found, first = [], 0
    for span in metadata:
        found.append((span, slice(first, first + span.length)))
        first += span.length
    return found
