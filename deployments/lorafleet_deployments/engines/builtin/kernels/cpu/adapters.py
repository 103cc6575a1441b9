"""Adapters, laid out in the order that the inner loop reads them.

Each factor is kept in 16 bits if that loses nothing, as when it was trained in them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    FLOAT,
    HAS_FLOAT16,
    I16,
    bits_of_float,
    entry_point,
    floats_at,
    halves_at,
    integers_at,
    llvm_intrinsic,
    native,
    unpack,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.formats import FloatRows
from lorafleet_deployments.engines.builtin.kernels.cpu.matmul import CACHE_LINE, PANEL, kernel_for
from lorafleet_deployments.engines.builtin.kernels.cpu.memory import allocate
from lorafleet_deployments.engines.builtin.kernels.cpu.simd import F32
from lorafleet_deployments.engines.builtin.kernels.interface import LoraWeights

# A module's rank, the addresses of its A, B, gain and bias (0 for none), and of A's and B's loops.
MODULE_WORDS = 7
FLOAT32, BFLOAT16, FLOAT16 = range(3)
# A dtype's size, and its loops for a panel, for a vector, and for stacks of either. One row alone
# would wait for each sum before the next, and a stack gives it several to work on.
LOOPS = np.array(
    [
        [size, *(kernel_for(FloatRows(dtype, n, stack)) for stack in (False, True) for n in (2, 1))]
        for dtype, size in [("float32", 4), ("bfloat16", 2), ("float16", 2)][: 2 + HAS_FLOAT16]
    ],
    np.int64,
)
SOURCE, OUTPUTS, INPUTS, WIDTH, DTYPE, OFFSET, COPY_WORDS = range(7)  # the words of a copy
SCAN = 256  # values that are tried at once


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    # For each module: A as [in, rank], B as [panels, rank, PANEL], and vectors in whole panels.
    storage: Tensor
    modules: Tensor  # [modules, MODULE_WORDS]


def pack_adapter(weights: Sequence[LoraWeights]) -> PackedAdapter:
    """Copy an adapter's tensors into one buffer, with a table of their addresses."""
    sources, indices, copies = [], [], list[tuple[int, ...]]()
    placed: dict[int, int] = {}  # by identity, since the heads of latent attention share a factor
    for module in weights:
        for part in module:
            if part is not None and placed.setdefault(id(part), len(copies)) == len(copies):
                sources.append(source := part.contiguous())
                outputs, inputs, *_ = *source.shape, 0
                width = outputs if part is module.a else PANEL
                copies.append((source.data_ptr(), outputs, inputs, width, 0, 0))
            indices.append(-1 if part is None else placed[id(part)])
    table = np.array([*copies, [0] * COPY_WORDS], np.int64)  # the last stands for an absent part
    _place_copies(table.ctypes.data, len(copies))
    # A's rows are only as wide as its rank, so reading the last one runs up to a panel past it.
    storage = allocate(int(table[-1, OFFSET]) + FLOAT * PANEL)
    _copy_to_panels(table.ctypes.data, len(copies), storage.data_ptr())

    parts = table[indices].reshape(len(weights), -1, COPY_WORDS)
    addresses = np.where(parts[..., SOURCE], storage.data_ptr() + parts[..., OFFSET], 0)
    loops = LOOPS.ctypes.data + LOOPS.strides[0] * parts[:, :2, DTYPE]
    modules = np.column_stack([parts[:, 0, OUTPUTS], addresses, loops])
    return PackedAdapter(storage, torch.from_numpy(modules))


@llvm_intrinsic(types.uint16, types.float32)
def _to_float16(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16) if HAS_FLOAT16 else I16(0)


@llvm_intrinsic(types.float32, types.uint16)
def _from_float16(builder: Any, bits: Any) -> Any:
    return builder.fpext(builder.bitcast(bits, ir.HalfType()), F32) if HAS_FLOAT16 else F32(0)


@native
def _narrowest(source: int, count: int) -> int:
    """Return the narrowest dtype that holds all of these floats."""
    lost_as_bfloat16, lost_as_float16 = np.int32(0), np.int32(not HAS_FLOAT16)
    for first in range(0, count, SCAN):
        values = floats_at(source + FLOAT * first)
        for i in range(min(SCAN, count - first)):
            bits, rounded = bits_of_float(values[i]), _from_float16(_to_float16(values[i]))
            lost_as_bfloat16 = np.int32(lost_as_bfloat16 | bits & 0xFFFF)
            lost_as_float16 = np.int32(lost_as_float16 | bits ^ bits_of_float(rounded))
        if lost_as_bfloat16 and lost_as_float16:
            return FLOAT32
    return FLOAT16 if lost_as_bfloat16 else BFLOAT16


@entry_point
def _place_copies(copies: int, count: int) -> None:
    """Give each copy its dtype and its offset, and the entry after the last their total size."""
    size = 0
    for index in range(count):
        copy = integers_at(copies + 8 * COPY_WORDS * index)
        source, outputs, inputs, width = unpack(copy, 0, 4)
        dtype = _narrowest(source, outputs * inputs) if inputs else FLOAT32  # or it is a vector
        copy[INPUTS], copy[DTYPE], copy[OFFSET] = max(inputs, 1), dtype, size
        size += (FLOAT if dtype == FLOAT32 else 2) * -(-outputs // width) * width * copy[INPUTS]
        size += -size % CACHE_LINE
    integers_at(copies)[COPY_WORDS * count + OFFSET] = size


@entry_point
def _copy_to_panels(copies: int, count: int, storage: int) -> None:
    """Copy [outputs, inputs] to [panels, inputs, width], without the GIL so that decoding runs."""
    for index in range(count):
        words = unpack(integers_at(copies), COPY_WORDS * index, COPY_WORDS)
        source, outputs, inputs, width, dtype, offset = words
        floats, halves = floats_at(storage + offset), halves_at(storage + offset)
        for first in range(0, outputs, width):
            values, columns = (
                floats_at(source + FLOAT * first * inputs),
                min(width, outputs - first),
            )
            for i in range(inputs):
                at = first * inputs + i * width
                for output in range(columns if dtype == FLOAT32 else 0):
                    floats[at + output] = values[output * inputs + i]
                for output in range(columns if dtype == BFLOAT16 else 0):
                    halves[at + output] = bits_of_float(values[output * inputs + i]) >> 16
                for output in range(columns if dtype == FLOAT16 else 0):
                    halves[at + output] = _to_float16(values[output * inputs + i])
