"""Each kernel in plain torch: slow, obvious, and the oracle for every device's kernels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.interface import PAGE_SIZE, Kernels, Span, Terms
from lorafleet_deployments.engines.builtin.kernels.operations import (
    Attend,
    Map,
    Normalise,
    Operation,
    Products,
    Scoring,
)

Adapter = Sequence[Terms]
Segments = Sequence[Adapter | None]
Plan = Sequence[Span]

FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "multiply": torch.mul,
    "silu": lambda a, _: torch.nn.functional.silu(a),
    "gelu": lambda a, _: torch.nn.functional.gelu(a, approximate="tanh"),
}


class ReferenceKernels(Kernels[Tensor, Adapter, Segments, Plan, Tensor]):
    device, dtype, step_tokens = torch.device("cpu"), torch.float32, 512

    def pack_weight(self, weight: Tensor) -> Tensor:
        return weight.to(torch.float32, copy=True)

    def pack_adapter(self, terms: Adapter) -> Adapter:
        return deepcopy(terms)

    def room_for_caches(self, adapter_bytes: int) -> None:
        return None

    def new_cache(self, num_pages: int, num_heads: int, head_size: int) -> Tensor:
        return torch.empty(2, num_pages * PAGE_SIZE, num_heads, head_size)

    def step(self, spans: Plan) -> AbstractContextManager[Plan]:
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
            a, b, gain, bias = adapter[module] if adapter else Terms()
            if gain is not None:
                y[..., row, :] *= gain
            if a is not None and b is not None:
                y[..., row, :] += x[..., row, :] @ a.T @ b.T
            if bias is not None:
                y[..., row, :] += bias
        return y

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, cache: Tensor, plan: Plan
    ) -> Tensor:
        group = query.shape[1] // key.shape[1]
        output = torch.empty_like(query)
        for span, rows in _rows_by_span(plan):
            positions = torch.arange(span.start + span.length)
            pages = torch.tensor(span.pages)[positions // PAGE_SIZE]
            slots = pages * PAGE_SIZE + positions % PAGE_SIZE
            cache[:, slots[span.start :]] = torch.stack([key[rows], value[rows]])
            keys, values = cache[:, slots].repeat_interleave(group, dim=2)
            scores = torch.einsum("qhd,khd->hqk", query[rows], keys) * scoring.scale
            if scoring.cap:
                scores = scoring.cap * torch.tanh(scores / scoring.cap)
            ages = positions[span.start :, None] - positions
            scores.masked_fill_((ages < 0) | (ages >= (scoring.window or torch.inf)), -torch.inf)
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
    kernels: ReferenceKernels
    operations: Sequence[Operation]

    def run(self, operations: range, rows: int, segments: Segments, plan: Plan) -> None:
        for each in map(self.operations.__getitem__, operations):
            match each:
                case Products(x, products):
                    for p in products:
                        y = self.kernels.lora_linear(x[:rows], p.weight, p.module, segments)
                        p.y[:rows] = y if p.bias is None else y + p.bias
                case Normalise(x, y, weight, bias, epsilon, is_centred):
                    x = x[:rows] - x[:rows].mean(-1, keepdim=True) * is_centred
                    y[:rows] = self.kernels.rms_norm(x, weight, epsilon)
                    y[:rows] += 0 if bias is None else bias
                case Attend(query, key, value, y, scoring, cache):
                    inputs = query[:rows], key[:rows], value[:rows]
                    y[:rows] = self.kernels.attend(*inputs, scoring, cache, plan)
                case Map(function, a, b, y):
                    y[:rows] = FUNCTIONS[function](a[:rows], b[:rows])


def _rows_by_span(plan: Plan) -> list[tuple[Span, slice]]:
    found, first = [], 0
    for span in plan:
        found.append((span, slice(first, first + span.length)))
        first += span.length
    return found
