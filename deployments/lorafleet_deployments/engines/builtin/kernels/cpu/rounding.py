"""Rounds activations to 8 bits, for layers whose weights were quantized as they were loaded.

A few of a model's activations are thousands of times the others, and would leave those no digits.
So each group of inputs is first rotated by a Hadamard matrix, which spreads them evenly. The
weights are rotated alike, so the products stay the same.
"""

from typing import Any

from llvmlite import ir
from numba.core import types

from lorafleet_deployments.engines.builtin.kernels.cpu import simd
from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    FLOAT,
    I8,
    I32,
    call_external,
    entry_point,
    floats_at,
    llvm_intrinsic,
    native,
    stack_floats,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.simd import F32, splat

GROUP = 64  # inputs
# A rounded group is its bytes, and then their scale as a float32 and their sum as an int32.
SCALE_AT, SUM_AT, GROUP_BYTES = GROUP, GROUP + 4, GROUP + 8
VALUES, INTEGERS = ir.VectorType(F32, GROUP), ir.VectorType(I32, GROUP)
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's lowest bits


def rounded_bytes(depth: int) -> int:
    """Return the size of a rounded row."""
    return -(-depth // GROUP) * GROUP_BYTES


def _rotated(builder: Any, values: Any) -> Any:
    values = builder.fmul(values, splat(VALUES, GROUP**-0.5))
    for distance in (2**stage for stage in range(GROUP.bit_length() - 1)):
        partners = INTEGERS([index ^ distance for index in range(GROUP)])
        signs = VALUES([-1.0 if index & distance else 1.0 for index in range(GROUP)])
        swapped = builder.shuffle_vector(values, values, partners)
        values = simd.multiply_add(builder, values, signs, swapped)
    return values


@llvm_intrinsic(types.void, types.int64)
def rotate_group(builder: Any, address: Any) -> None:
    values = simd.pointer(builder, address, 0, VALUES)
    builder.store(_rotated(builder, builder.load(values, align=1)), values, align=1)


@llvm_intrinsic(types.void, *[types.int64] * 3)
def _round_group(builder: Any, source: Any, factors: Any, destination: Any) -> None:
    def reduce(operation: str, integers: Any) -> Any:
        return call_external(builder, f"llvm.vector.reduce.{operation}.v{GROUP}i32", I32, integers)

    values, scales = (simd.load(builder, at, 0, VALUES) for at in (source, factors))
    values = _rotated(builder, builder.fmul(values, scales))
    # Compared as integers, NaN is the largest, and so reaches the products through the scale.
    magnitudes = builder.and_(builder.bitcast(values, INTEGERS), splat(INTEGERS, 2**31 - 1))
    largest = builder.bitcast(reduce("smax", magnitudes), F32)
    largest = builder.fadd(largest, F32(2.0**-100))  # so that zeros have a scale too
    factor = simd.broadcast(builder, builder.fdiv(F32(127), largest), GROUP)
    shifted = simd.multiply_add(builder, values, factor, splat(VALUES, ROUNDER))
    codes = builder.trunc(builder.bitcast(shifted, INTEGERS), ir.VectorType(I8, GROUP))
    scale, total = builder.fmul(largest, F32(1 / 127)), reduce("add", builder.sext(codes, INTEGERS))
    for value, offset in ((codes, 0), (scale, SCALE_AT), (total, SUM_AT)):
        builder.store(value, simd.pointer(builder, destination, offset, value.type), align=1)


@native
def round_row(x: int, factors: int, depth: int, rounded: int) -> None:
    """Multiply a row of floats by factors and round it, as though zeros filled its last group."""
    whole, rest = divmod(depth, GROUP)
    for group in range(whole):
        offset = FLOAT * GROUP * group
        _round_group(x + offset, factors + offset, rounded + GROUP_BYTES * group)
    if rest:
        padded = stack_floats(GROUP)
        for i in range(GROUP):
            floats_at(padded)[i] = floats_at(x)[GROUP * whole + i] if i < rest else 0
        _round_group(padded, factors + FLOAT * GROUP * whole, rounded + GROUP_BYTES * whole)


@entry_point
def round_identity(identity: int, ones: int, rounded: int) -> None:
    """Round a group's identity matrix, which loses nothing."""
    for row in range(GROUP):
        _round_group(identity + FLOAT * GROUP * row, ones, rounded + GROUP_BYTES * row)
