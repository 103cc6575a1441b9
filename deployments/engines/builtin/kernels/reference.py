"""Each kernel in plain torch: slow, obvious, and the oracle for every device's kernels."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from deployments.engines.builtin.kernels.interface import PAGE_SIZE, Factors, Kernels, Span

Adapter = Sequence[Factors | None]
Plan = Sequence[Span[Adapter]]


class ReferenceKernels(Kernels[Tensor, Adapter, Plan, Tensor]):
    def pack_weight(self, weight: Tensor) -> Tensor:
        return weight.to(torch.float32, copy=True)

    def pack_adapter(self, factors: Adapter) -> Adapter:
        return [pair and Factors(pair.a.clone(), pair.b.clone()) for pair in factors]

    def new_cache(self, num_pages: int, num_heads: int, head_size: int) -> Tensor:
        return torch.empty(2, num_pages * PAGE_SIZE, num_heads, head_size)

    def step(self, spans: Plan) -> AbstractContextManager[Plan]:
        return nullcontext(spans)

    def embed(self, ids: Tensor, weight: Tensor) -> Tensor:
        return weight[ids]

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.T

    def lora_linear(self, x: Tensor, weight: Tensor, module: int, plan: Plan) -> Tensor:
        y = x @ weight.T
        for span, rows in _rows_by_span(plan):
            if span.adapter and (pair := span.adapter[module]):
                y[..., rows, :] += x[..., rows, :] @ pair.a.T @ pair.b.T
        return y

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, cache: Tensor, plan: Plan
    ) -> Tensor:
        group = query.shape[1] // key.shape[1]
        output = torch.empty_like(query)
        for span, rows in _rows_by_span(plan):
            positions = torch.arange(span.start + span.length)
            pages = torch.tensor(span.pages)[positions // PAGE_SIZE]
            slots = pages * PAGE_SIZE + positions % PAGE_SIZE
            cache[:, slots[span.start :]] = torch.stack([key[rows], value[rows]])
            keys, values = cache[:, slots].repeat_interleave(group, dim=2)
            scores = torch.einsum("qhd,khd->hqk", query[rows], keys) * scale
            scores.masked_fill_(positions > positions[span.start :, None], -torch.inf)
            output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        return output

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)

    def close(self) -> None:
        """There are no threads to end."""


def _rows_by_span(plan: Plan) -> list[tuple[Span[Adapter], slice]]:
    found, first = [], 0
    for span in plan:
        found.append((span, slice(first, first + span.length)))
        first += span.length
    return found
