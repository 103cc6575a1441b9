"""The inner loop of matrix multiplication, which linear layers, adapters and attention all use.

It multiplies a few rows by one panel of columns, keeping the sums in vector registers. Every sum
runs in the same order whatever the number of rows, so a row's result ignores its neighbours.

A `WeightFormat` writes the loop's body. The loop is compiled for each format when that is first
needed, and other kernels call it by its address.
"""

import hashlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from lorafleet_deployments.engines.builtin.kernels.cpu import simd
from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    FLOAT,
    I8,
    I32,
    I64,
    LANES,
    VECTOR_REGISTERS,
    call_external,
    callback,
    llvm_intrinsic,
    native,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.simd import F32, FLOATS, VECTOR

CACHE_LINE = 64
PANEL = 2 * LANES  # columns
TILE_ROWS = 8 if VECTOR_REGISTERS == 32 else 6  # two sums a row, and room for the operands
LOOKAHEAD = 8192  # bytes: how far ahead to fetch in a stream that is read in order
NUM_OPERANDS = 13


def _prefetch(builder: Any, address: Any) -> None:
    read, keep, data = I32(0), I32(2), I32(1)  # in the second cache, as the first is too small
    line = builder.inttoptr(address, I8.as_pointer())
    call_external(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, keep, data)


class Row(NamedTuple):
    """A row of x, in one step of the loop."""

    inputs: Any  # the address of that step's
    sums: list[Any]  # a variable for each vector of columns


class Tile:
    """Writes one step of the loop, for a few rows."""

    def __init__(self, builder: Any, rows: Sequence[Row], streams: Sequence[Any] = ()) -> None:
        """Each stream is an address to prefetch, and the bytes to advance it by each time."""
        self.builder, self.rows = builder, rows
        self._streams = streams
        self._fetched_bytes = 0

    def read(self, address: Any, offset: int, kind: Any) -> Any:
        """Load a vector of weights. The streams are fetched at the pace at which those are read."""
        builder = self.builder
        if self._fetched_bytes <= 0:
            self._fetched_bytes += CACHE_LINE
            for ahead, _ in self._streams:
                _prefetch(builder, ahead)
            self._streams = [(builder.add(ahead, by), by) for ahead, by in self._streams]
        self._fetched_bytes -= simd.size_of(kind)
        return simd.load(builder, address, offset, kind)

    def add_products(self, index: int, weights: Sequence[Any]) -> None:
        """Multiply one of this step's inputs, in every row, by each vector of its weights."""
        builder = self.builder
        for row in self.rows:
            value = simd.broadcast(builder, simd.load(builder, row.inputs, FLOAT * index, F32))
            for weight, total in zip(weights, row.sums, strict=True):
                builder.store(simd.multiply_add(builder, value, weight, builder.load(total)), total)


class WeightFormat:
    """How a panel of weights is stored. Its `repr` must show all that its code depends on."""

    num_vectors = 2  # of columns
    tile_rows = TILE_ROWS
    is_stacked = False  # each row of x has a panel of its own, which follows the last
    step_inputs = 1  # in each step of the loop
    block_steps = 1  # a panel can be entered at every so many steps

    @property
    def input_bytes(self) -> int:
        """What each step reads of a row of x."""
        return FLOAT * self.step_inputs

    @property
    def block_bytes(self) -> int:
        raise NotImplementedError

    def multiply_step(self, tile: Tile, panel: Any, stride: Any, step: Any) -> None:
        """Write the code that decodes one step's weights, and adds their products to the sums."""
        raise NotImplementedError


def _emit_tile(builder: Any, form: WeightFormat, num_rows: int, operands: Any) -> None:
    """Emit the loop for a fixed number of rows."""
    x, x_stride, w, w_stride, num_steps, y, y_stride, accumulate, *prefetch = operands

    def advance(address: Any, count: Any, stride: Any) -> Any:
        return builder.add(address, builder.mul(count, stride))

    sums = [
        [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(form.num_vectors)]
        for _ in range(num_rows)
    ]
    num_lines = -(-form.block_bytes // (form.block_steps * CACHE_LINE))  # that a step reads

    def for_each_line(step_bytes: Any) -> Any:
        share = builder.udiv(builder.add(step_bytes, I64(num_lines - 1)), I64(num_lines))
        return call_external(builder, "llvm.umin.i64", I64, share, I64(CACHE_LINE))

    with cgutils.for_range(builder, num_steps) as loop:
        inputs = advance(x, loop.index, I64(form.input_bytes))
        rows = [Row(advance(inputs, I64(i), x_stride), each) for i, each in enumerate(sums)]
        if form.is_stacked:
            for i, row in enumerate(rows):
                step = advance(loop.index, I64(i), num_steps)
                form.multiply_step(Tile(builder, [row]), w, w_stride, step)
        else:
            streams = [
                (advance(start, loop.index, step_bytes), for_each_line(step_bytes))
                for start, step_bytes in (prefetch[:2], prefetch[2:])
            ]
            if num_rows == 1:  # it only waits for memory, which the processor fetches best itself
                _prefetch(builder, streams[0][0])
                streams = []
            form.multiply_step(Tile(builder, rows, streams), w, w_stride, loop.index)

    outputs = [
        (total, simd.pointer(builder, advance(y, I64(row), y_stride), VECTOR * vector, FLOATS))
        for row in range(num_rows)
        for vector, total in enumerate(sums[row])
    ]
    with builder.if_then(builder.icmp_signed("!=", accumulate, I64(0))):
        for total, output in outputs:
            builder.store(builder.fadd(builder.load(total), builder.load(output, align=4)), total)
    for total, output in outputs:
        builder.store(builder.load(total), output, align=4)


_formats: dict[str, WeightFormat] = {}  # by name, since Numba can cache a closure over a string
_kernels: dict[str, Any] = {}
_compiling = threading.Lock()


def _type_tile(_context: Any, name: Any, rows: Any, operands: Any) -> Any:
    """`_tile(name, rows, operands)` runs a format's loop. The name must be a constant."""
    form = _formats[name.literal_value]

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        for case in range(1, form.tile_rows + 1):
            with builder.if_then(builder.icmp_signed("==", values[1], I64(case))):
                _emit_tile(builder, form, case, cgutils.unpack_tuple(builder, values[2]))
        return context.get_dummy_value()

    return types.void(name, rows, operands), generate


_tile: Any = intrinsic(prefer_literal=True)(_type_tile)


def kernel_for(form: WeightFormat) -> int:
    """Return the address by which `multiply` takes a format. The first call compiles it."""
    name, tile_rows, is_stacked = repr(form), form.tile_rows, form.is_stacked

    def kernel(
        rows: int,
        x: int,
        x_stride: int,
        w: int,
        w_stride: int,
        num_steps: int,
        y: int,
        y_stride: int,
        accumulate: int,
        ahead: int,
        ahead_step: int,
        other: int,
        other_step: int,
    ) -> None:
        for row in range(0, rows, tile_rows):
            w_tile = w + row * num_steps * w_stride if is_stacked else w
            inputs = x + row * x_stride, x_stride, w_tile, w_stride, num_steps
            outputs = y + row * y_stride, y_stride, accumulate
            prefetch = ahead, ahead_step, other, other_step
            _tile(name, min(tile_rows, rows - row), inputs + outputs + prefetch)

    with _compiling:
        if name not in _kernels:
            _formats[name] = form
            variant = hashlib.sha256(name.encode()).hexdigest()[:12]
            _kernels[name] = callback(kernel, variant)
    return int(_kernels[name].address)


@llvm_intrinsic(types.void, *[types.int64] * (1 + NUM_OPERANDS))
def _call_kernel(builder: Any, address: Any, *operands: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64] * NUM_OPERANDS)
    builder.call(builder.inttoptr(address, signature.as_pointer()), operands)


@native
def multiply(kernel: int, inputs: Any, outputs: Any, prefetch: Any) -> None:
    """y[rows, columns] (+)= x[rows, depth] @ w[depth, columns], by address and byte stride.

    The inputs are (rows, x, its stride, w, its stride, the steps that make up the depth), and the
    outputs are (y, its stride, whether to add to it). It always reads and writes its whole width,
    so callers pad what is narrower.

    Meanwhile it prefetches two streams. Each is any address, and the bytes to advance by at each
    step. It fetches no more of either than it reads of w.
    """
    _call_kernel(kernel, *inputs, *outputs, *prefetch)
