"""The inner loop of matrix multiplication, which linear layers, adapters and attention all use.

It multiplies a few rows by one panel of columns, keeping the sums in vector registers. Every sum
runs in the same order whatever the number of rows, so a row's result ignores its neighbours.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    FLOAT,
    HAS_FLOAT16,
    I32,
    I64,
    LANES,
    VECTOR_REGISTERS,
    call_external,
    llvm_intrinsic,
    native,
)

CACHE_LINE = 64
PANEL = 2 * LANES  # columns
TILE_ROWS = 8 if VECTOR_REGISTERS == 32 else 6  # two sums a row, and room for the operands
LOOKAHEAD = 2048  # bytes: how far ahead to fetch in a stream that is read in order

FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
VECTOR = FLOAT * LANES


def _pointer(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    return builder.inttoptr(builder.add(address, I64(offset)), kind.as_pointer())


def _prefetch(builder: Any, address: Any, offset: int) -> None:
    line = _pointer(builder, address, offset, ir.IntType(8))
    read, keep, data = I32(0), I32(2), I32(1)  # in the second cache, as the first is too small
    call_external(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, keep, data)


def _load_bfloat16(builder: Any, address: Any) -> list[Any]:
    """Load a row whose word i has column i in its low half, and LANES + i in its high half."""
    words = builder.load(_pointer(builder, address, 0, WORDS), align=4)
    low = builder.shl(words, WORDS([16] * LANES))
    high = builder.and_(words, WORDS([-0x10000] * LANES))
    return [builder.bitcast(low, FLOATS), builder.bitcast(high, FLOATS)]


def _load_float16(builder: Any, address: Any) -> list[Any]:
    halves = ir.VectorType(ir.HalfType(), LANES)
    stored = [
        builder.load(_pointer(builder, address, at, halves), align=2) for at in (0, 2 * LANES)
    ]
    return [builder.fpext(each, FLOATS) for each in stored]


def _load_float32(builder: Any, address: Any) -> list[Any]:
    return [builder.load(_pointer(builder, address, at, FLOATS), align=4) for at in (0, VECTOR)]


def _load_narrow(builder: Any, address: Any) -> list[Any]:
    return [builder.load(_pointer(builder, address, 0, FLOATS), align=4)]


@dataclass(frozen=True)
class WeightFormat:
    """How one row of the right-hand side is stored."""

    load: Callable[[Any, Any], list[Any]]
    num_bytes: int
    num_vectors: int
    is_stacked: bool = False  # each row of x has a matrix of its own, which follows the last


def _broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(FLOATS(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, WORDS(None))


def _emit_tile(builder: Any, form: WeightFormat, rows: int, operands: Any) -> None:
    """Emit the loop for a fixed number of rows."""
    x, x_stride, w, w_stride, depth, y, y_stride, accumulate, *prefetch = operands
    x_rows = [
        _pointer(builder, builder.add(x, builder.mul(x_stride, I64(row))), 0, ir.FloatType())
        for row in range(rows)
    ]
    sums = [
        [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(form.num_vectors)]
        for _ in range(rows)
    ]
    with cgutils.for_range(builder, depth) as loop:
        ahead, other = (
            builder.add(start, builder.mul(loop.index, step_bytes))
            for start, step_bytes in (prefetch[:2], prefetch[2:])
        )
        for line in range(0, form.num_bytes, CACHE_LINE):
            _prefetch(builder, ahead, line)
        _prefetch(builder, other, 0)
        for row, (x_row, row_sums) in enumerate(zip(x_rows, sums, strict=True)):
            if row == 0 or form.is_stacked:
                index = builder.add(loop.index, builder.mul(depth, I64(row)))
                weights = form.load(builder, builder.add(w, builder.mul(index, w_stride)))
            value = _broadcast(builder, builder.load(builder.gep(x_row, [loop.index])))
            for weight, total in zip(weights, row_sums, strict=True):
                terms = value, weight, builder.load(total)
                fused = call_external(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *terms)
                builder.store(fused, total)

    outputs = [
        (total, _pointer(builder, builder.add(y, builder.mul(y_stride, I64(row))), at, FLOATS))
        for row in range(rows)
        for total, at in zip(sums[row], range(0, form.num_vectors * VECTOR, VECTOR), strict=True)
    ]
    with builder.if_then(builder.icmp_signed("!=", accumulate, I64(0))):
        for total, output in outputs:
            builder.store(builder.fadd(builder.load(total), builder.load(output, align=4)), total)
    for total, output in outputs:
        builder.store(builder.load(total), output, align=4)


def _multiplier(form: WeightFormat) -> Callable[..., None]:
    """Return the matrix multiplication for one format of weights."""

    @llvm_intrinsic(types.void, *[types.int64] * 13)
    def tile(builder: Any, rows: Any, *operands: Any) -> None:
        for case in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, I64(case))):
                _emit_tile(builder, form, case, operands)

    is_stacked = form.is_stacked

    def multiply(
        rows: int,
        x: int,
        x_stride: int,
        w: int,
        w_stride: int,
        depth: int,
        y: int,
        y_stride: int,
        accumulate: int,
        prefetch: tuple[int, int, int, int],
    ) -> None:
        """y[rows, columns] (+)= x[rows, depth] @ w[depth, columns], by address and byte stride.

        It always reads and writes its whole width, so callers pad what is narrower.
        Meanwhile it prefetches two streams. Each is any address, and the bytes to advance by
        for each row of w: at most a row's for the first, and a cache line for the second.
        """
        for row in range(0, rows, TILE_ROWS):
            x_tile, y_tile = x + row * x_stride, y + row * y_stride
            count = min(TILE_ROWS, rows - row)
            w_tile = w + row * depth * w_stride if is_stacked else w
            inputs = count, x_tile, x_stride, w_tile, w_stride, depth
            tile(*inputs, y_tile, y_stride, accumulate, *prefetch)

    return native(multiply, form.load.__name__ + "_stacked" * is_stacked)


multiply_bfloat16 = _multiplier(WeightFormat(_load_bfloat16, VECTOR, 2))  # PANEL columns
multiply_float16 = (
    _multiplier(WeightFormat(_load_float16, VECTOR, 2))
    if HAS_FLOAT16
    else multiply_bfloat16  # unused
)
multiply_float32 = _multiplier(WeightFormat(_load_float32, 2 * VECTOR, 2))  # PANEL columns
multiply_narrow = _multiplier(WeightFormat(_load_narrow, VECTOR, 1))  # LANES columns, of float32
# One row alone would wait for each sum before the next. These give it several to work on.
multiply_stacked = _multiplier(WeightFormat(_load_float32, 2 * VECTOR, 2, is_stacked=True))
multiply_stacked_narrow = _multiplier(WeightFormat(_load_narrow, VECTOR, 1, is_stacked=True))
