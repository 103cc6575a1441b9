"""Linear layers: the base's product for all rows, then each adapter's for its own rows."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from deployments.engines.builtin.kernels.cpu.compiler import LANES, native, task
from deployments.engines.builtin.kernels.cpu.intrinsics import floats_at, integers_at, unpack
from deployments.engines.builtin.kernels.cpu.matmul import (
    FLOAT,
    LOOKAHEAD,
    PANEL,
    TILE_ROWS,
    multiply_bfloat16,
    multiply_float32,
    multiply_narrow,
)
from deployments.engines.builtin.kernels.cpu.packing import (
    MODULE_WORDS,
    PackedAdapter,
    PackedWeight,
    round_up,
)
from deployments.engines.builtin.kernels.cpu.team import Team

BLOCK_ROWS = 72  # these inputs and a panel fit a core's own cache
SEGMENT_ROWS = 24
TASK_WORK = 32  # panels times rows: enough to be worth claiming


class Segments:
    """Runs of rows that share an adapter, cut short enough to spread over threads."""

    def __init__(self, adapters: Sequence[PackedAdapter | None]) -> None:
        segments = []  # first row, number of rows, address of the adapter's module table
        end = max_rank = 0
        for adapter, run in groupby(adapters):
            first, end = end, end + len(list(run))
            if adapter:
                max_rank = max(max_rank, adapter.max_rank)
                for row in range(first, end, SEGMENT_ROWS):
                    segments.append((row, min(SEGMENT_ROWS, end - row), adapter.modules.data_ptr()))
        self.count = len(segments)
        self.table = torch.tensor(segments, dtype=torch.int64)
        self.low_stride = FLOAT * round_up(max_rank, PANEL)
        self.low = torch.empty(end, self.low_stride // FLOAT)  # room for x Aᵀ


def linear(team: Team, x: Tensor, weight: PackedWeight, module: int, segments: Segments) -> Tensor:
    num_panels, depth = weight.num_panels, weight.num_inputs
    x = x.contiguous()
    rows = x.numel() // depth
    y = torch.empty(*x.shape[:-1], num_panels * PANEL)

    panels_per_task = min(-(-TASK_WORK // rows), -(-num_panels // team.size))
    num_groups = -(-num_panels // panels_per_task)
    shared = x.data_ptr(), depth, y.data_ptr(), num_panels, segments.table.data_ptr(), module
    base = weight.panels.data_ptr(), weight.panels.itemsize, rows, num_groups, segments.count
    team.run(_multiply_base, num_groups * -(-rows // BLOCK_ROWS), *shared, *base)
    if segments.count:
        team.run(
            _add_adapter, segments.count, *shared, segments.low.data_ptr(), segments.low_stride
        )
    if weight.num_outputs < num_panels * PANEL:
        return y[..., : weight.num_outputs].contiguous()
    return y


@native
def _segment(segments: int, index: int, module: int) -> tuple[int, int, Any]:
    """A segment's first row and number of rows, and its adapter's words for this module."""
    segment = integers_at(segments + 24 * index)
    words = unpack(integers_at(segment[2]), MODULE_WORDS * module, MODULE_WORDS)
    return segment[0], segment[1], words


@task
def _multiply_base(arguments: Any, index: int) -> None:
    x, depth, y, num_panels, segments, module = unpack(arguments, 0, 6)
    weight, element_size, rows, num_groups, num_segments = unpack(arguments, 6, 5)
    x_stride, w_stride, y_stride = FLOAT * depth, element_size * PANEL, FLOAT * PANEL * num_panels
    first_row, group = index // num_groups * BLOCK_ROWS, index % num_groups
    num_tiles = -(-min(BLOCK_ROWS, rows - first_row) // TILE_ROWS)

    for panel in range(group * num_panels // num_groups, (group + 1) * num_panels // num_groups):
        w = weight + panel * depth * w_stride
        for tile in range(num_tiles):
            # Only a panel's first tile reads memory. Adapters are all memory and little
            # arithmetic, so the other tiles take turns to fetch them for the next job.
            ahead = w + LOOKAHEAD
            if tile and num_segments:
                piece, segment = divmod(panel * (num_tiles - 1) + tile - 1, num_segments)
                _, _, (rank, a, b, _, _) = _segment(segments, segment, module)
                if a + piece * depth * w_stride < b + FLOAT * PANEL * rank * num_panels:
                    ahead = a + piece * depth * w_stride
            row = first_row + tile * TILE_ROWS
            inputs = min(TILE_ROWS, rows - row), x + row * x_stride, x_stride, w, w_stride, depth
            output = y + row * y_stride + FLOAT * PANEL * panel
            if element_size == FLOAT:
                multiply_float32(*inputs, output, y_stride, 0, ahead)
            else:
                multiply_bfloat16(*inputs, output, y_stride, 0, ahead)


@native
def _scale_and_shift(y: int, rows: int, width: int, gain: int, bias: int) -> None:
    gains, biases = floats_at(gain), floats_at(bias)
    for row in range(rows):
        values = floats_at(y + FLOAT * width * row)
        if gain:
            for i in range(width):
                values[i] *= gains[i]
        if bias:
            for i in range(width):
                values[i] += biases[i]


@task
def _add_adapter(arguments: Any, index: int) -> None:
    x, depth, y, num_panels, segments, module = unpack(arguments, 0, 6)
    low, low_stride = unpack(arguments, 6, 2)
    row, rows, (rank, a, b, gain, bias) = _segment(segments, index, module)
    x_stride, y_stride = FLOAT * depth, FLOAT * PANEL * num_panels
    x, y, low = x + row * x_stride, y + row * y_stride, low + row * low_stride
    if gain or bias:
        _scale_and_shift(y, rows, PANEL * num_panels, gain, bias)
    if rank == 0:
        return

    for column in range(0, rank, PANEL):
        w, output = a + FLOAT * column, low + FLOAT * column
        operands = rows, x, x_stride, w, FLOAT * rank, depth, output, low_stride
        if rank - column > LANES:
            multiply_float32(*operands, 0, w + LOOKAHEAD)
        else:
            multiply_narrow(*operands, 0, w + LOOKAHEAD)
    for panel in range(num_panels):
        w, output = b + FLOAT * PANEL * rank * panel, y + FLOAT * PANEL * panel
        operands = rows, low, low_stride, w, FLOAT * PANEL, rank, output, y_stride
        multiply_float32(*operands, 1, w + LOOKAHEAD)
