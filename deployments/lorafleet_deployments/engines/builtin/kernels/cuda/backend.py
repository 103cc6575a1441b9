"""The GPU's kernels behind the common interface. The base's products are torch's own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin.kernels.cuda import attention, lora, norm
from lorafleet_deployments.engines.builtin.kernels.cuda.attention import Blocks
from lorafleet_deployments.engines.builtin.kernels.cuda.device import DEVICE, free_bytes
from lorafleet_deployments.engines.builtin.kernels.cuda.lora import PackedAdapter, Segments
from lorafleet_deployments.engines.builtin.kernels.cuda.program import Program
from lorafleet_deployments.engines.builtin.kernels.interface import PAGE_SIZE, Kernels, Span, Terms
from lorafleet_deployments.engines.builtin.kernels.operations import (
    Attend,
    Normalise,
    Operation,
    Scoring,
)


class CudaKernels(Kernels[Tensor, PackedAdapter, Segments, Blocks, Tensor]):
    device, step_tokens = DEVICE, 2048

    def __init__(self, dtype: torch.dtype) -> None:
        if DEVICE.type == "cuda" and not torch.cuda.is_available():
            raise ConfigurationError(
                "torch finds no CUDA device. Check the driver and that torch is built for CUDA, "
                "or use `hardware: cpu`."
            )
        self.dtype = dtype

    def pack_weight(self, weight: Tensor) -> Tensor:
        return weight.to(DEVICE, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def pack_adapter(self, terms: Sequence[Terms]) -> PackedAdapter:
        return lora.pack_adapter(terms, self.dtype)

    def room_for_caches(self, adapter_bytes: int) -> int | None:
        reserved = adapter_bytes * self.dtype.itemsize // torch.float32.itemsize
        return None if (free := free_bytes()) is None else max(0, free - reserved)

    def new_cache(self, num_pages: int, num_heads: int, head_size: int) -> Tensor:
        shape = 2, num_pages * PAGE_SIZE, num_heads, head_size
        return torch.empty(shape, dtype=self.dtype, device=DEVICE)

    def step(self, spans: Sequence[Span]) -> AbstractContextManager[Blocks]:
        return nullcontext(attention.plan(spans))

    def segment(self, adapters: Sequence[PackedAdapter | None]) -> Segments:
        return lora.segment(adapters)

    def embed(self, ids: Tensor, weight: Tensor) -> Tensor:
        return weight[ids]

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.T

    def lora_linear(self, x: Tensor, weight: Tensor, module: int, segments: Segments) -> Tensor:
        rows = x.reshape(-1, weight.shape[1]).contiguous()
        y = rows @ weight.T
        lora.add_terms(rows, y, module, segments)
        return y.view(*x.shape[:-1], len(weight))

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring,
        cache: Tensor,
        plan: Blocks,
    ) -> Tensor:
        y = query.new_empty(query.shape)
        attention.attend(Attend(query.contiguous(), key, value, y, scoring, cache), plan)
        return y

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        rows = x.reshape(-1, 1, len(weight)).contiguous()
        y = torch.empty_like(rows)
        norm.normalise(Normalise(rows, y, weight, None, epsilon), len(rows))
        return y.view(x.shape)

    def compile(self, operations: Sequence[Operation]) -> Program:
        return Program(operations)

    def close(self) -> None:
        """There are no threads to end."""
