"""Linear layers with LoRA: the base's product for all rows, and each adapter's for its own rows.

The base's product is bound by arithmetic, and those of many adapters by memory. So a task has one
panel of the base and a few adapters' factors, which it prefetches while it multiplies. A second
instruction adds the two up.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    FLOAT,
    LANES,
    floats_at,
    integers_at,
    native,
    stack_floats,
    task,
    unpack,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.matmul import (
    CACHE_LINE,
    LOOKAHEAD,
    PANEL,
    TILE_ROWS,
    multiply_bfloat16,
    multiply_float16,
    multiply_float32,
    multiply_narrow,
    multiply_stacked,
    multiply_stacked_narrow,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.packing import MODULE_WORDS, PackedAdapter
from lorafleet_deployments.engines.builtin.kernels.cpu.rowwise import rows_of_group
from lorafleet_deployments.engines.builtin.kernels.cpu.team import (
    ADAPTERS,
    NUM_SEGMENTS,
    ROW_BLOCKS,
    ROWS,
    SEGMENTS,
    Instruction,
    address,
    layout,
)
from lorafleet_deployments.engines.builtin.kernels.interface import LinearGroup

SEGMENT_ROWS = 24
STRIDE = FLOAT * PANEL  # bytes in a row of B's panels, and of x Aᵀ
SLICES = 4  # of the depth, in `_shrink_narrow`
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
BFLOAT16, FLOAT16, FLOAT32 = range(3)


class Segments:
    """Runs of rows that share an adapter, cut short enough to spread over threads."""

    def __init__(self, adapters: Sequence[PackedAdapter | None]) -> None:
        by_row = [adapter.modules.data_ptr() if adapter else 0 for adapter in adapters]
        segments: list[int] = []  # of each, its first row and its number of rows
        end = 0
        for modules, run in groupby(by_row):
            first, end = end, end + len(list(run))
            for row in range(first, end, SEGMENT_ROWS) if modules else ():
                segments += row, min(SEGMENT_ROWS, end - row)
        self._table = np.array(by_row + segments, np.int64)
        start = self._table.ctypes.data
        self.words = start, start + 8 * len(by_row), len(segments) // 2


def instructions(op: LinearGroup, scratch: dict[int, Tensor]) -> list[Instruction]:
    """Return the instructions for a group of linear layers.

    `scratch` holds buffers for the adapters' products, by the address of the base's.
    """
    multiplying: list[Instruction] = []
    summing: list[Instruction] = []
    for linear in op.linears:
        y, weight = linear.y, linear.weight
        if y.data_ptr() not in scratch:
            scratch[y.data_ptr()] = torch.empty(len(y) * y.stride(0))
        outputs = *layout(y), scratch[y.data_ptr()].data_ptr(), linear.module
        base = weight.panels.data_ptr(), DTYPES.index(weight.panels.dtype)
        arguments = *outputs, *layout(op.x), weight.num_inputs, weight.num_panels, *base
        is_joined = bool(multiplying)
        multiplying += [Instruction(_multiply, arguments, ROW_BLOCKS, weight.num_panels, is_joined)]
        summing += [Instruction(_finish_rows, (*outputs, weight.num_outputs, address(linear.bias)))]
    return multiplying + summing


@native
def add(y: int, vector: int, width: int) -> None:
    """Add a vector to y, unless its address is 0."""
    values, added = floats_at(y), floats_at(vector)
    for i in range(width if vector else 0):
        values[i] += added[i]


@native
def lora_of(step: Any, row: int, module: int) -> Any:
    """Return a module's rank and addresses in a row's adapter, which the row must have."""
    modules = integers_at(step[ADAPTERS])[row]
    return unpack(integers_at(modules), MODULE_WORDS * module, MODULE_WORDS)


@native
def _shrink_narrow(
    rows: int, x: int, x_stride: int, w: int, w_stride: int, depth: int, low: int
) -> None:
    """Compute x Aᵀ for a rank that fits one vector.

    It sums slices of the depth and then those sums, in the same order for any number of rows.
    """
    length, done = depth // SLICES, 0
    if rows == 1:
        inputs = SLICES, x, FLOAT * length, w, w_stride, length
        multiply_stacked_narrow(*inputs, low, STRIDE, 0, (w, 0, w, 0))
        for done in range(1, SLICES):
            add(low, low + STRIDE * done, LANES)
        done = SLICES
    for part in range(done, SLICES + 1):
        count = length if part < SLICES else depth % SLICES
        inputs = (
            rows,
            x + FLOAT * length * part,
            x_stride,
            w + w_stride * length * part,
            w_stride,
            count,
        )
        if count or not part:
            multiply_narrow(*inputs, low, STRIDE, part, (inputs[3] + LOOKAHEAD, w_stride, w, 0))


@native
def _multiply_segment(arguments: Any, step: Any, segment: int) -> None:
    """Write one segment's B A x to the scratch buffer."""
    _, y_stride, delta, module, x, x_stride, depth, num_panels = unpack(arguments, 0, 8)
    row, rows = unpack(integers_at(step[SEGMENTS]), 2 * segment, 2)
    inputs, outputs = (
        (x + row * x_stride, x_stride, depth),
        (delta + row * y_stride, y_stride, num_panels),
    )
    multiply_lora(lora_of(step, row, module), rows, inputs, outputs)


@native
def multiply_lora(lora: Any, rows: int, inputs: Any, outputs: Any) -> None:
    """Write B A x. Each side is an address, a stride, and its size: values in, and panels out."""
    (rank, a, b, _, _), (x, x_stride, depth), (delta, y_stride, num_panels) = lora, inputs, outputs
    low = stack_floats(SEGMENT_ROWS * PANEL)  # x Aᵀ

    for column in range(0, rank, PANEL):
        w, width = a + FLOAT * column, min(PANEL, rank - column)
        if width > LANES:
            prefetch = w + LOOKAHEAD, FLOAT * rank, w, 0
            multiply_float32(rows, x, x_stride, w, FLOAT * rank, depth, low, STRIDE, 0, prefetch)
        else:
            _shrink_narrow(rows, x, x_stride, w, FLOAT * rank, depth, low)
        if rows == 1 and rank <= PANEL:
            multiply_stacked(num_panels, low, 0, b, STRIDE, rank, delta, STRIDE, 0, (b, 0, b, 0))
            return
        for panel in range(num_panels):
            w, output = b + STRIDE * (rank * panel + column), delta + STRIDE * panel
            prefetch = w + LOOKAHEAD, STRIDE, w, 0
            multiply_float32(
                rows, low, STRIDE, w, STRIDE, width, output, y_stride, column, prefetch
            )


@native
def multiply_panel(dtype: int, inputs: Any, outputs: Any, prefetch: Any) -> None:
    """Multiply by a panel of the base, which is stored as that one of `DTYPES`."""
    if dtype == BFLOAT16:
        multiply_bfloat16(*inputs, *outputs, prefetch)
    elif dtype == FLOAT16:
        multiply_float16(*inputs, *outputs, prefetch)
    else:
        multiply_float32(*inputs, *outputs, prefetch)


@native
def add_lora(lora: Any, y: int, delta: int, width: int) -> None:
    """Apply an adapter's gain, B A x and bias to one row of the base's product."""
    (rank, _, _, gain, bias), values = lora, floats_at(y)
    for i in range(width if gain else 0):
        values[i] *= floats_at(gain)[i]
    add(y, bias, width)
    add(y, delta if rank else 0, width)


@native
def has_adapter(step: Any, row: int) -> bool:
    return bool(step[NUM_SEGMENTS] and integers_at(step[ADAPTERS])[row])


@task
def _multiply(arguments: Any, step: Any, index: int) -> None:
    """Multiply a block of rows by one panel of the base, and compute some segments' LoRA."""
    y, y_stride, _, module, x, x_stride, depth, num_panels, weight, dtype = unpack(arguments, 0, 10)
    rows, num_blocks = step[ROWS], step[ROW_BLOCKS]
    block, panel = divmod(index, num_panels)
    all_tiles = -(-rows // TILE_ROWS)
    first_tile = all_tiles * block // num_blocks
    num_tiles = all_tiles * (block + 1) // num_blocks - first_tile
    w_stride = PANEL * (FLOAT if dtype == FLOAT32 else FLOAT // 2)
    w, num_tasks = weight + panel * depth * w_stride, num_blocks * num_panels
    segment = -(-step[NUM_SEGMENTS] * index // num_tasks)
    last_segment = -(-step[NUM_SEGMENTS] * (index + 1) // num_tasks)

    w_step = -(-w_stride // num_tiles)  # the tiles share the fetching of the next panel
    ahead = w + (LOOKAHEAD if num_tiles == 1 else depth * w_stride)
    lora_ahead, lora_step, tiles_left = w, 0, 0
    for tile in range(first_tile, first_tile + num_tiles):
        if not tiles_left and segment < last_segment:
            rank, lora_ahead, _, _, _ = lora_of(
                step, integers_at(step[SEGMENTS])[2 * segment], module
            )
            size = FLOAT * rank * (depth + PANEL * num_panels)  # B follows A
            tiles_left = max(1, round(size / (CACHE_LINE * depth)))
            lora_ahead = lora_ahead if rank else w
            lora_step = min(CACHE_LINE, -(-size // (tiles_left * depth)))
        row = tile * TILE_ROWS
        inputs = min(TILE_ROWS, rows - row), x + row * x_stride, x_stride, w, w_stride, depth
        outputs = y + row * y_stride + FLOAT * PANEL * panel, y_stride, 0
        prefetch = ahead, w_step, lora_ahead, lora_step
        multiply_panel(dtype, inputs, outputs, prefetch)
        ahead, lora_ahead = ahead + w_step * depth, lora_ahead + lora_step * depth
        if tiles_left == 1:
            _multiply_segment(arguments, step, segment)
            segment, lora_ahead, lora_step = segment + 1, w, 0
        tiles_left = max(0, tiles_left - 1)
    for rest in range(segment, last_segment):
        _multiply_segment(arguments, step, rest)


@task
def _finish_rows(arguments: Any, step: Any, index: int) -> None:
    """Apply each row's gain, LoRA and biases to the base's product."""
    y, y_stride, delta, module, width, base_bias = unpack(arguments, 0, 6)
    for row in range(*rows_of_group(step, index)):
        at = y + row * y_stride
        if has_adapter(step, row):
            add_lora(lora_of(step, row, module), at, delta + row * y_stride, width)
        add(at, base_bias, width)
