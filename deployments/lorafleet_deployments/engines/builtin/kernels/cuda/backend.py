"""The GPU's implementation of `Kernels`. Products with 16-bit matrices are torch's own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin.kernels.cuda import (
    attention,
    device,
    experts,
    lora,
    panels,
    quantized,
    rotation,
    rowwise,
    state,
)
from lorafleet_deployments.engines.builtin.kernels.cuda.attention import AttentionMetadata
from lorafleet_deployments.engines.builtin.kernels.cuda.fusion import find_fusions
from lorafleet_deployments.engines.builtin.kernels.cuda.lora import PackedAdapter, Segments
from lorafleet_deployments.engines.builtin.kernels.cuda.panels import Layout, Panels
from lorafleet_deployments.engines.builtin.kernels.cuda.rotation import Rotated, match_inputs
from lorafleet_deployments.engines.builtin.kernels.interface import (
    STEP_TOKENS,
    AttentionOp,
    ConvolutionOp,
    ElementwiseOp,
    ExpertLinearOp,
    Graph,
    Kernels,
    LinearGroup,
    LoraWeights,
    NormOp,
    Operation,
    RecurrenceOp,
    T,
    TokenSpan,
    Weight,
)
from lorafleet_deployments.engines.builtin.kernels.reference import FUNCTIONS

PackedWeight = Tensor | Panels | Rotated


class CudaProgram:
    """Launches operations, fused where a range has all of a fusion."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._operations = operations
        self.fusions = find_fusions(operations)
        for op in operations:
            if isinstance(op, ExpertLinearOp) and not isinstance(op.weights, Tensor):
                experts.compile_replacements(op)

    def run(
        self, operations: range, rows: int, segments: Segments, metadata: AttentionMetadata
    ) -> None:
        index = operations.start
        while index < operations.stop:
            if (fusion := self.fusions.get(index)) and index + fusion.length <= operations.stop:
                fusion.launch(rows)
                index += fusion.length
            else:
                _run(self._operations[index], rows, segments, metadata)
                index += 1


def _run(op: Operation, rows: int, segments: Segments, metadata: AttentionMetadata) -> None:
    match op:
        case LinearGroup():
            _run_linears(op, rows, segments)
        case ExpertLinearOp():
            experts.expert_linear(op, rows, segments)
        case ConvolutionOp():
            state.convolve(op, rows, metadata)
        case RecurrenceOp():
            state.recur(op, rows, metadata)
        case NormOp():
            rowwise.normalise(op, rows)
        case AttentionOp():
            attention.attend(op, rows, metadata)
        case ElementwiseOp(function, a, b, y):
            FUNCTIONS[function](a[:rows], b[:rows], out=y[:rows])


def _run_linears(op: LinearGroup, rows: int, segments: Segments) -> None:
    x = op.x[:rows]
    outputs = [
        lora.Output(_multiply(*match_inputs(x, each.weight), each.y[:rows]), each.module)
        for each in op.linears
    ]
    lora.add_lora(x[:, None].expand(-1, len(outputs), -1), outputs, segments)
    for linear, output in zip(op.linears, outputs, strict=True):
        if linear.bias is not None:
            output.y.add_(linear.bias)


def _multiply(x: Tensor, weight: Tensor | Panels, y: Tensor) -> Tensor:
    """Return y, as x Wᵀ."""
    if isinstance(weight, Tensor):
        return torch.mm(x, weight.T, out=y)
    quantized.multiply(x, weight, y)
    return y


class CudaKernels(Kernels[PackedWeight, PackedAdapter, Segments, AttentionMetadata]):
    """Implements `Kernels`, which documents its methods."""

    # Up to about 200 rows, a product is bound by reading the weights, so padding costs little.
    graph_sizes = (1, 8, 16, 32, *range(64, 256, 64), *range(256, 768, 128), *range(768, 2049, 256))
    step_tokens = STEP_TOKENS["cuda"]

    def __init__(self, dtype: torch.dtype, threads: int = 1) -> None:
        """`threads` pack quantized weights on the host."""
        if device.IS_REAL and not torch.cuda.is_available():
            raise ConfigurationError(
                "torch finds no CUDA device. Check the driver and that torch is built for CUDA, "
                "or use `hardware: cpu`."
            )
        self.device, self.dtype, self._threads = device.DEVICE, dtype, threads
        self._copy_stream = device.CopyStream()
        self._graph_pool = device.GraphPool()
        self._compiled: set[tuple[Layout, tuple[int, ...]]] = set()

    def pack_weight(self, weight: Weight) -> PackedWeight:
        if isinstance(weight, Tensor):
            return weight.to(self.dtype).contiguous()
        return panels.pack(weight, self._threads)

    def pack_experts(self, weights: Weight) -> PackedWeight:
        return self.pack_weight(weights)

    def quantize(self, weight: Weight, bits: int, input_scales: Tensor | None = None) -> Rotated:
        return rotation.quantize(weight, bits, input_scales, self._threads)

    def pack_adapter(
        self, weights: Sequence[LoraWeights], has_expert_lora: bool = False
    ) -> PackedAdapter:
        return lora.pack_adapter(weights, self.dtype, has_expert_lora)

    def to_device(self, packed: T) -> T:
        copied: T = tree_map_only(Tensor, self._copy_stream.copy, packed)
        return copied

    def upload(self, integers: ArrayLike) -> Tensor:
        return device.upload(np.array(integers, np.int64))

    def memory(self) -> tuple[int, int] | None:
        return device.memory()

    def allocate(self, num_bytes: int) -> Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8, device=self.device)

    def step(self, spans: Sequence[TokenSpan]) -> AbstractContextManager[AttentionMetadata]:
        return nullcontext(attention.build_metadata(spans))

    def segment(self, adapters: Sequence[PackedAdapter | None]) -> Segments:
        return lora.segment(adapters)

    def embed(self, ids: Tensor, weight: PackedWeight) -> Tensor:
        if isinstance(weight, Tensor):
            return torch.nn.functional.embedding(ids, weight)
        if isinstance(weight, Rotated):
            return rotation.embed(ids, weight, self.dtype)
        return quantized.embed(ids, weight, self.dtype)

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        width, depth = weight.shape
        rows, weight = match_inputs(x.reshape(-1, depth).contiguous(), weight)
        # A head is in no graph, so its first call must compile it for any number of rows.
        if isinstance(weight, Panels) and (weight.layout, weight.shape) not in self._compiled:
            quantized.compile_products(weight, self.dtype)
            self._compiled.add((weight.layout, weight.shape))
        return _multiply(rows, weight, rows.new_empty(len(rows), width)).view(*x.shape[:-1], width)

    def lora_linear(
        self, x: Tensor, weight: PackedWeight, module: int, segments: Segments
    ) -> Tensor:
        rows = x.reshape(-1, weight.shape[1]).contiguous()
        y = self.linear(rows, weight)
        lora.add_lora(rows[:, None], [lora.Output(y, module)], segments)
        return y.view(*x.shape[:-1], weight.shape[0])

    def compile(self, operations: Sequence[Operation]) -> CudaProgram:
        return CudaProgram(operations)

    def capture(
        self, launch: Callable[[], None], segments: Segments, metadata: AttentionMetadata
    ) -> Graph:
        replay = self._graph_pool.capture(launch)

        def replay_for(new_segments: Segments, new_metadata: AttentionMetadata) -> None:
            segments.header.copy_(new_segments.header)
            metadata.header.copy_(new_metadata.header)
            replay()

        return replay_for

    def close(self) -> None:
        """There are no threads to end."""
