"""The CPU's kernels behind the common interface. Importing this compiles them, or loads them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cpu import attention, packing
from lorafleet_deployments.engines.builtin.kernels.cpu.attention import Blocks
from lorafleet_deployments.engines.builtin.kernels.cpu.linear import Segments
from lorafleet_deployments.engines.builtin.kernels.cpu.matmul import PANEL
from lorafleet_deployments.engines.builtin.kernels.cpu.packing import PackedAdapter, PackedWeight
from lorafleet_deployments.engines.builtin.kernels.cpu.program import Program
from lorafleet_deployments.engines.builtin.kernels.cpu.team import Team
from lorafleet_deployments.engines.builtin.kernels.interface import Kernels, Span, Terms
from lorafleet_deployments.engines.builtin.kernels.operations import (
    Attend,
    Normalise,
    Operation,
    Product,
    Products,
    Scoring,
)


class CpuKernels(Kernels[PackedWeight, PackedAdapter, Segments, Blocks, Tensor]):
    """The kernels work by address: activations must be float32, and shapes must agree."""

    device, dtype, step_tokens = torch.device("cpu"), torch.float32, 288

    def __init__(self, threads: int) -> None:
        self._team = Team(threads)

    def pack_weight(self, weight: Tensor) -> PackedWeight:
        return packing.pack_weight(weight)

    def pack_adapter(self, terms: Sequence[Terms]) -> PackedAdapter:
        return packing.pack_adapter(terms)

    def room_for_caches(self, adapter_bytes: int) -> None:
        return None

    def new_cache(self, num_pages: int, num_heads: int, head_size: int) -> Tensor:
        return attention.new_cache(num_pages, num_heads, head_size)

    @contextmanager
    def step(self, spans: Sequence[Span]) -> Iterator[Blocks]:
        with self._team.awake(sum(span.length for span in spans)):
            yield Blocks(spans)

    def segment(self, adapters: Sequence[PackedAdapter | None]) -> Segments:
        return Segments(adapters)

    def embed(self, ids: Tensor, weight: PackedWeight) -> Tensor:
        return packing.unpack_rows(weight, ids)

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return self.lora_linear(x, weight, 0, Segments([]))

    def lora_linear(
        self, x: Tensor, weight: PackedWeight, module: int, segments: Segments
    ) -> Tensor:
        rows = x.reshape(-1, weight.num_inputs).contiguous()
        y = torch.empty(len(rows), weight.num_panels * PANEL)
        self._run(Products(rows, [Product(y, weight, module)]), len(rows), segments)
        return y[:, : weight.num_outputs].contiguous().view(*x.shape[:-1], weight.num_outputs)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring,
        cache: Tensor,
        plan: Blocks,
    ) -> Tensor:
        inputs = query.contiguous(), key.contiguous(), value.contiguous()
        y = torch.empty(query.shape)
        self._run(Attend(*inputs, y, scoring, cache), len(y), plan=plan)
        return y

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        rows = x.reshape(-1, 1, len(weight)).contiguous()
        y = torch.empty_like(rows)
        self._run(Normalise(rows, y, weight, None, epsilon), len(rows))
        return y.view(x.shape)

    def compile(self, operations: Sequence[Operation]) -> Program:
        return Program(self._team, operations)

    def close(self) -> None:
        self._team.close()

    def _run(
        self,
        operation: Operation,
        rows: int,
        segments: Segments | None = None,
        plan: Blocks | None = None,
    ) -> None:
        self.compile([operation]).run(range(1), rows, segments, plan)
