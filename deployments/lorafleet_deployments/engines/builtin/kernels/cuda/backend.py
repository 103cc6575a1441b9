"""The GPU's implementation of `Kernels`, with CUDA graphs. The base's products are torch's own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin.kernels.cuda import attention, lora, norm
from lorafleet_deployments.engines.builtin.kernels.cuda.attention import AttentionMetadata
from lorafleet_deployments.engines.builtin.kernels.cuda.device import DEVICE, GraphPool, free_bytes
from lorafleet_deployments.engines.builtin.kernels.cuda.lora import PackedAdapter, Segments
from lorafleet_deployments.engines.builtin.kernels.interface import (
    PAGE_SIZE,
    AttentionOp,
    AttentionParams,
    ElementwiseFunction,
    ElementwiseOp,
    Kernels,
    LinearGroup,
    LoraWeights,
    NormOp,
    Operation,
    TokenSpan,
)

MAX_GRAPHS = 512  # since each takes memory on the device
FUNCTIONS: dict[ElementwiseFunction, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "add": lambda a, b, y: torch.add(a, b, out=y),
    "multiply": lambda a, b, y: torch.mul(a, b, out=y),
    "silu": lambda a, _, y: torch.ops.aten.silu.out(a, out=y),
    "gelu": lambda a, _, y: torch.ops.aten.gelu.out(a, approximate="tanh", out=y),
}


@dataclass(frozen=True)
class CapturedGraph:
    """A CUDA graph and the tables that it reads. They hold addresses, so it serves any adapters."""

    replay: Callable[[], None]
    segments: Segments
    metadata: AttentionMetadata

    def run(self, segments: Segments, metadata: AttentionMetadata) -> None:
        self.segments.tiles.zero_()[: len(segments.tiles)] = segments.tiles
        self.metadata.table.copy_(metadata.table)
        self.metadata.slots.copy_(metadata.slots)
        self.replay()


class CudaProgram:
    """Launches operations. A decoding step's are captured as a CUDA graph, as Python is slow."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._operations = operations
        self._graphs = GraphPool()
        self._captured: dict[tuple[int, int], CapturedGraph] = {}  # by rows and rank

    def run(
        self, operations: range, rows: int, segments: Segments, metadata: AttentionMetadata | None
    ) -> None:
        # Prefills and partial runs come in too many shapes to keep a graph for each.
        if metadata and metadata.is_decoding and len(operations) == len(self._operations):
            if captured := self._captured.get((rows, segments.rank)):
                return captured.run(segments, metadata)
            if len(self._captured) < MAX_GRAPHS:
                return self._launch_and_capture(operations, rows, segments, metadata)
        return self._launch(operations, rows, segments, metadata)

    def _launch_and_capture(
        self, operations: range, rows: int, segments: Segments, metadata: AttentionMetadata
    ) -> None:
        spare = rows - len(segments.tiles)  # another time, each row may have its own adapter
        own = Segments(torch.nn.functional.pad(segments.tiles, (0, 0, 0, spare)), segments.rank)
        launch = partial(self._launch, operations, rows, own, metadata)
        launch()
        self._captured[rows, own.rank] = CapturedGraph(self._graphs.capture(launch), own, metadata)

    def _launch(
        self, operations: range, rows: int, segments: Segments, metadata: AttentionMetadata | None
    ) -> None:
        for op in map(self._operations.__getitem__, operations):
            match op:
                case LinearGroup(x, linears):
                    for linear in linears:
                        y = torch.mm(x[:rows], linear.weight.T, out=linear.y[:rows])
                        lora.add_lora(x[:rows], y, linear.module, segments)
                        if linear.bias is not None:
                            y += linear.bias
                case NormOp():
                    norm.normalise(op, rows)
                case AttentionOp():
                    assert metadata
                    attention.attend(op, metadata)
                case ElementwiseOp(function, a, b, y):
                    FUNCTIONS[function](a[:rows], b[:rows], y[:rows])


class CudaKernels(Kernels[Tensor, PackedAdapter, Segments, AttentionMetadata, Tensor]):
    """Implements `Kernels`, which documents its methods."""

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

    def pack_adapter(self, weights: Sequence[LoraWeights]) -> PackedAdapter:
        return lora.pack_adapter(weights, self.dtype)

    def kv_cache_budget(self, adapter_bytes: int) -> int | None:
        reserved = adapter_bytes * self.dtype.itemsize // torch.float32.itemsize
        return None if (free := free_bytes()) is None else max(0, free - reserved)

    def new_kv_cache(self, num_pages: int, num_heads: int, head_size: int) -> Tensor:
        shape = 2, num_pages * PAGE_SIZE, num_heads, head_size
        return torch.empty(shape, dtype=self.dtype, device=DEVICE)

    def step(self, spans: Sequence[TokenSpan]) -> AbstractContextManager[AttentionMetadata]:
        return nullcontext(attention.build_metadata(spans))

    def segment(self, adapters: Sequence[PackedAdapter | None]) -> Segments:
        return lora.segment(adapters)

    def embed(self, ids: Tensor, weight: Tensor) -> Tensor:
        return weight[ids]

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.T

    def lora_linear(self, x: Tensor, weight: Tensor, module: int, segments: Segments) -> Tensor:
        rows = x.reshape(-1, weight.shape[1]).contiguous()
        y = rows @ weight.T
        lora.add_lora(rows, y, module, segments)
        return y.view(*x.shape[:-1], len(weight))

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        cache: Tensor,
        metadata: AttentionMetadata,
    ) -> Tensor:
        y = query.new_empty(query.shape)
        attention.attend(AttentionOp(query.contiguous(), key, value, y, params, cache), metadata)
        return y

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        rows = x.reshape(-1, 1, len(weight)).contiguous()
        y = torch.empty_like(rows)
        norm.normalise(NormOp(rows, y, weight, None, epsilon), len(rows))
        return y.view(x.shape)

    def compile(self, operations: Sequence[Operation]) -> CudaProgram:
        return CudaProgram(operations)

    def close(self) -> None:
        """There are no threads to end."""
