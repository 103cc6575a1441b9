"""The CPU's implementation of `Kernels`. Importing this compiles the kernels, or loads them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cpu import (
    attention,
    experts,
    linear,
    packing,
    rowwise,
    state,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.adapters import PackedAdapter, pack_adapter
from lorafleet_deployments.engines.builtin.kernels.cpu.attention import AttentionMetadata
from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import FLOAT
from lorafleet_deployments.engines.builtin.kernels.cpu.formats import IntegerProducts, Quantized
from lorafleet_deployments.engines.builtin.kernels.cpu.linear import Segments
from lorafleet_deployments.engines.builtin.kernels.cpu.matmul import PANEL
from lorafleet_deployments.engines.builtin.kernels.cpu.memory import Arena, allocate
from lorafleet_deployments.engines.builtin.kernels.cpu.packing import PackedWeight
from lorafleet_deployments.engines.builtin.kernels.cpu.quantizer import quantize
from lorafleet_deployments.engines.builtin.kernels.cpu.team import (
    BLOCK_ROWS,
    GROUP_ROWS,
    INSTRUCTION_BYTES,
    ROW_GROUPS,
    STEP_WORDS,
    Instruction,
    ThreadTeam,
)
from lorafleet_deployments.engines.builtin.kernels.host import HostKernels
from lorafleet_deployments.engines.builtin.kernels.interface import (
    STEP_TOKENS,
    AttentionOp,
    ConvolutionOp,
    ElementwiseOp,
    ExpertLinearOp,
    LinearGroup,
    LinearOp,
    LoraWeights,
    NormOp,
    Operation,
    RecurrenceOp,
    TokenSpan,
    Weight,
)

NO_WORDS = (0, 0, 0)  # in place of the words of absent segments or attention metadata


class CpuProgram:
    """Operations as one table of instructions, which a thread team runs without the GIL."""

    def __init__(self, team: ThreadTeam, operations: Sequence[Operation]) -> None:
        self._team = team
        self._operations = operations  # whose tensors the instructions point into
        self._scratch: dict[object, Tensor] = {}
        table: list[Instruction] = []
        starts = [0]
        for operation in operations:
            for each in self._instructions(operation):
                is_along_rows = bool(table) and each.unit == table[-1].unit == ROW_GROUPS
                table.append(each._replace(is_joined=True) if is_along_rows else each)
            starts.append(len(table))
        self._table = np.array([each.words() for each in table], np.int64)
        self._step = np.zeros(STEP_WORDS, np.int64)
        first, self._step_address = self._table.ctypes.data, self._step.ctypes.data
        self._starts = [first + INSTRUCTION_BYTES * start for start in starts]

    def run(
        self,
        operations: range,
        rows: int,
        segments: Segments | None = None,
        metadata: AttentionMetadata | None = None,
    ) -> None:
        counts = rows, -(-rows // GROUP_ROWS), -(-rows // BLOCK_ROWS)
        self._step[:] = (
            *counts,
            *(segments.words if segments else NO_WORDS),
            *(metadata.words if metadata else NO_WORDS),
            *(metadata.state_words if metadata else NO_WORDS[1:]),
        )
        first, end = self._starts[operations.start], self._starts[operations.stop]
        self._team.run(first, end, self._step_address)

    def _instructions(self, operation: Operation) -> list[Instruction]:
        match operation:
            case LinearGroup():
                return linear.instructions(operation, self._scratch)
            case ExpertLinearOp():
                return experts.instructions(operation)
            case ConvolutionOp():
                return [state.convolution_instruction(operation)]
            case RecurrenceOp():
                return [state.recurrence_instruction(operation)]
            case AttentionOp():
                return attention.instructions(operation)
            case NormOp():
                return [rowwise.norm_instruction(operation)]
            case ElementwiseOp():
                return [rowwise.elementwise_instruction(operation)]


class CpuKernels(HostKernels[PackedWeight, PackedAdapter, Segments, AttentionMetadata]):
    """Implements `Kernels`, which documents its methods.

    The kernels work on raw addresses, so activations must be float32, and shapes must agree.
    """

    step_tokens = STEP_TOKENS["cpu"]

    def __init__(self, threads: int) -> None:
        self._threads, self._team = threads, ThreadTeam(threads)
        self._allocate: packing.Allocate = allocate

    @contextmanager
    def loading_base(self) -> Iterator[None]:
        self._allocate = Arena().allocate
        try:
            yield
        finally:
            self._allocate = allocate

    def pack_weight(self, weight: Weight) -> PackedWeight:
        if isinstance(weight, Tensor):
            return packing.pack_floats(weight, self._allocate)
        return packing.pack_blocks(
            weight, Quantized(weight.format), weight.shape[-1], self._allocate, self._threads
        )

    def pack_experts(self, weights: Weight) -> PackedWeight:
        return self.pack_weight(weights)

    def quantize(
        self, weight: Weight, bits: int, input_scales: Tensor | None = None
    ) -> PackedWeight:
        blocks, depth = quantize(weight, bits, input_scales), weight.shape[-1]
        packed = packing.pack_blocks(
            blocks, IntegerProducts(blocks.format), depth, self._allocate, self._threads
        )
        factors = torch.ones(blocks.shape[-1])
        factors[:depth] /= 1 if input_scales is None else input_scales
        return replace(packed, input_factors=factors)

    def pack_adapter(
        self, weights: Sequence[LoraWeights], has_expert_lora: bool = False
    ) -> PackedAdapter:
        return pack_adapter(weights)

    def allocate(self, num_bytes: int) -> Tensor:
        # Reading a page's last value may run a panel past it.
        return allocate(num_bytes + FLOAT * PANEL)[:num_bytes]

    @contextmanager
    def step(self, spans: Sequence[TokenSpan]) -> Iterator[AttentionMetadata]:
        with self._team.awake(sum(span.length for span in spans)):
            yield AttentionMetadata(spans)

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
        group = LinearGroup(rows, [LinearOp(y, weight, module)])
        self.compile([group]).run(range(1), len(rows), segments)
        return y[:, : weight.num_outputs].contiguous().view(*x.shape[:-1], weight.num_outputs)

    def compile(self, operations: Sequence[Operation]) -> CpuProgram:
        return CpuProgram(self._team, operations)

    def close(self) -> None:
        self._team.close()
