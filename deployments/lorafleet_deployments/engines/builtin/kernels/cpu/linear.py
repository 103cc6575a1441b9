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

from lorafleet_deployments.engines.builtin.kernels.cpu.adapters import MODULE_WORDS, PackedAdapter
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
    multiply,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.packing import WEIGHT_WORDS
from lorafleet_deployments.engines.builtin.kernels.cpu.rounding import round_row, rounded_bytes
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
STRIDE = FLOAT * PANEL  # bytes in a row of x Aᵀ, and in a panel of outputs
SLICES = 4  # of the depth, in `_shrink_narrow`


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


def instructions(op: LinearGroup, scratch: dict[object, Tensor]) -> list[Instruction]:
    """Return the instructions for a group of linear layers.

    `scratch` holds buffers for adapters' products and for rounded inputs. Each is found by the
    address of the base's product and a row's bytes, so that layers share them as they share that.
    """

    def buffer(purpose: str, y: Tensor, row_bytes: int) -> tuple[int, ...]:
        if (key := (purpose, y.data_ptr(), row_bytes)) not in scratch:
            scratch[key] = torch.empty(len(y), row_bytes, dtype=torch.uint8)
        return layout(scratch[key])

    rounding: list[Instruction] = []
    multiplying: list[Instruction] = []
    summing: list[Instruction] = []
    for linear in op.linears:
        y, weight, base_x = linear.y, linear.weight, layout(op.x)
        if weight.input_factors is not None:
            base_x = buffer("rounded", y, rounded_bytes(weight.num_inputs))
            inputs = *layout(op.x), address(weight.input_factors), weight.num_inputs
            rounding += [Instruction(_round_rows, (*inputs, *base_x))]
        outputs = *layout(y), buffer("delta", y, FLOAT * y.stride(0))[0], linear.module
        sizes = weight.num_inputs, weight.num_panels
        arguments = *outputs, *layout(op.x), *sizes, *base_x, *weight.words
        is_joined = bool(multiplying)
        multiplying += [Instruction(_multiply, arguments, ROW_BLOCKS, weight.num_panels, is_joined)]
        summing += [Instruction(_finish_rows, (*outputs, weight.num_outputs, address(linear.bias)))]
    return rounding + multiplying + summing


@task
def _round_rows(arguments: Any, step: Any, index: int) -> None:
    x, x_stride, factors, depth, rounded, rounded_stride = unpack(arguments, 0, 6)
    for row in range(*rows_of_group(step, index)):
        round_row(x + row * x_stride, factors, depth, rounded + row * rounded_stride)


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
def _shrink_narrow(loops: int, inputs: Any, low: int) -> None:
    """Compute x Aᵀ for a rank that fits one vector.

    It sums slices of the depth and then those sums, in the same order for any number of rows.
    """
    _, _, narrow, _, stacked_narrow = unpack(integers_at(loops), 0, 5)
    rows, x, x_stride, w, w_stride, depth = inputs
    length, done = depth // SLICES, 0
    if rows == 1:
        slices = SLICES, x, FLOAT * length, w, w_stride, length
        multiply(stacked_narrow, slices, (low, STRIDE, 0), (w, 0, w, 0))
        for done in range(1, SLICES):
            add(low, low + STRIDE * done, LANES)
        done = SLICES
    for part in range(done, SLICES + 1):
        count = length if part < SLICES else depth % SLICES
        x_part, w_part = x + FLOAT * length * part, w + w_stride * length * part
        if count or not part:
            inputs = rows, x_part, x_stride, w_part, w_stride, count
            multiply(narrow, inputs, (low, STRIDE, part), (w_part + LOOKAHEAD, w_stride, w, 0))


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
    (rank, a, b, _, _, a_loops, b_loops), (x, x_stride, depth) = lora, inputs
    delta, y_stride, num_panels = outputs
    a_item, a_wide = unpack(integers_at(a_loops), 0, 2)
    b_item, b_wide, _, b_stacked = unpack(integers_at(b_loops), 0, 4)
    a_stride, b_stride = a_item * rank, b_item * PANEL
    low = stack_floats(SEGMENT_ROWS * PANEL)  # x Aᵀ

    for column in range(0, rank, PANEL):
        w, width = a + a_item * column, min(PANEL, rank - column)
        shrinking = rows, x, x_stride, w, a_stride, depth
        if width > LANES:
            multiply(a_wide, shrinking, (low, STRIDE, 0), (w + LOOKAHEAD, a_stride, w, 0))
        else:
            _shrink_narrow(a_loops, shrinking, low)
        if rows == 1 and rank <= PANEL:
            expanding = num_panels, low, 0, b, b_stride, rank
            multiply(b_stacked, expanding, (delta, STRIDE, 0), (b, 0, b, 0))
            return
        for panel in range(num_panels):
            w, output = b + b_stride * (rank * panel + column), delta + STRIDE * panel
            expanding, prefetch = (
                (rows, low, STRIDE, w, b_stride, width),
                (w + LOOKAHEAD, b_stride, w, 0),
            )
            multiply(b_wide, expanding, (output, y_stride, column), prefetch)


@native
def add_lora(lora: Any, y: int, delta: int, width: int) -> None:
    """Apply an adapter's gain, B A x and bias to one row of the base's product."""
    (rank, _, _, gain, bias, _, _), values = lora, floats_at(y)
    for i in range(width if gain else 0):
        values[i] *= floats_at(gain)[i]
    add(y, bias, width)
    add(y, delta if rank else 0, width)


@native
def has_adapter(step: Any, row: int) -> bool:
    return bool(step[NUM_SEGMENTS] and integers_at(step[ADAPTERS])[row])


@native
def _factors(arguments: Any, step: Any, segment: int) -> tuple[int, int]:
    """Return the address and the size of a segment's A and B, which follows it."""
    row, module, num_panels = integers_at(step[SEGMENTS])[2 * segment], arguments[3], arguments[7]
    rank, a, b, _, _, _, b_loops = lora_of(step, row, module)
    return a, b - a + integers_at(b_loops)[0] * rank * PANEL * num_panels


@task
def _multiply(arguments: Any, step: Any, index: int) -> None:
    """Multiply a block of rows by one panel of the base, and compute some segments' LoRA.

    The segments share all tasks' tiles equally. Each is fetched during the first of its own, and
    is then computed. A thread takes tasks in order, so that one task may fetch for the next.
    """
    y, y_stride, _, _, _, _, _, num_panels, x, x_stride = unpack(arguments, 0, 10)
    words = unpack(arguments, 10, WEIGHT_WORDS)
    weight, panel_bytes, num_steps, w_stride, kernel, tile_rows = words
    rows, num_blocks, num_segments = step[ROWS], step[ROW_BLOCKS], step[NUM_SEGMENTS]
    block, panel = divmod(index, num_panels)
    panel_tiles = -(-rows // tile_rows)
    first_tile = panel_tiles * block // num_blocks
    num_tiles = panel_tiles * (block + 1) // num_blocks - first_tile
    w, all_tiles = weight + panel * panel_bytes, panel_tiles * num_panels

    w_step = -(-w_stride // num_tiles)  # the tiles share the fetching of the next panel
    ahead = w + (LOOKAHEAD if num_tiles == 1 else panel_bytes)
    longest_step = max(w_stride, CACHE_LINE)
    before = first_tile * num_panels + panel * num_tiles  # the tiles of earlier tasks
    segment = before * num_segments // all_tiles
    for tile in range(before, before + num_tiles):
        lora_ahead, lora_step, last = x, 0, -1
        if num_segments:
            first = -(-segment * all_tiles // num_segments)
            share = -(-(segment + 1) * all_tiles // num_segments) - first
            factors, size = _factors(arguments, step, segment)
            count = min(share, 1 + 2 * size // (longest_step * num_steps))
            last = first + count - 1
            if size and tile <= last:
                lora_step = min(longest_step, -(-size // (count * num_steps)))
                lora_ahead = factors + (tile - first) * lora_step * num_steps
        row = (first_tile + tile - before) * tile_rows
        inputs = min(tile_rows, rows - row), x + row * x_stride, x_stride, w, w_stride, num_steps
        outputs = y + row * y_stride + STRIDE * panel, y_stride, 0
        multiply(kernel, inputs, outputs, (ahead, w_step, lora_ahead, lora_step))
        ahead += w_step * num_steps
        if tile == last:
            _multiply_segment(arguments, step, segment)
        following = (tile + 1) * num_segments // all_tiles
        for without_a_tile in range(segment + 1, following):
            _multiply_segment(arguments, step, without_a_tile)
        segment = following


@task
def _finish_rows(arguments: Any, step: Any, index: int) -> None:
    """Apply each row's gain, LoRA and biases to the base's product."""
    y, y_stride, delta, module, width, base_bias = unpack(arguments, 0, 6)
    for row in range(*rows_of_group(step, index)):
        at = y + row * y_stride
        if has_adapter(step, row):
            add_lora(lora_of(step, row, module), at, delta + row * y_stride, width)
        add(at, base_bias, width)
