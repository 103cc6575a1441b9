"""Linear layers: the base's product for all rows, then each adapter's for its own rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deployments.engines.builtin.kernels.cpu.compiler import LANES, task
from deployments.engines.builtin.kernels.cpu.intrinsics import integers_at
from deployments.engines.builtin.kernels.cpu.matmul import (
    FLOAT,
    PANEL,
    multiply_bfloat16,
    multiply_float32,
    multiply_narrow,
)
from deployments.engines.builtin.kernels.cpu.packing import PackedAdapter, PackedWeight, round_up
from deployments.engines.builtin.kernels.cpu.team import Team
from deployments.engines.builtin.kernels.interface import Span

BLOCK_ROWS = 72  # these inputs and a panel fit a core's own cache
SEGMENT_ROWS = 24
TASK_WORK = 32  # panels times rows: enough to be worth claiming


class Segments:
    """A step's runs of rows that share an adapter, cut short enough to spread over threads."""

    def __init__(self, spans: Sequence[Span[PackedAdapter]]) -> None:
        runs: list[list[int]] = []  # first row, end row, address of the adapter's module table
        end = 0
        for span in spans:
            first, end = end, end + span.length
            if span.adapter is None:
                continue
            modules = span.adapter.modules.data_ptr()
            if runs and runs[-1][1:] == [first, modules]:
                runs[-1][1] = end
            else:
                runs.append([first, end, modules])
        segments = [
            (row, min(SEGMENT_ROWS, last - row), modules)
            for first, last, modules in runs
            for row in range(first, last, SEGMENT_ROWS)
        ]
        max_rank = max((span.adapter.max_rank for span in spans if span.adapter), default=0)
        self.count = len(segments)
        self.table = torch.tensor(segments, dtype=torch.int64)
        self.low_stride = FLOAT * round_up(max_rank, PANEL)
        self.low = torch.empty(end, self.low_stride // FLOAT)  # room for x Aᵀ


def linear(
    team: Team, x: Tensor, weight: PackedWeight, module: int = 0, segments: Segments | None = None
) -> Tensor:
    num_panels, depth, _ = weight.panels.shape
    x = x.contiguous()
    rows = x.numel() // depth
    y = x.new_empty((*x.shape[:-1], num_panels * PANEL))
    operands = x.data_ptr(), depth, y.data_ptr(), num_panels

    panels_per_task = min(-(-TASK_WORK // rows), -(-num_panels // team.size))
    num_groups = -(-num_panels // panels_per_task)
    team.run(
        _multiply_base,
        num_groups * -(-rows // BLOCK_ROWS),
        *operands,
        weight.panels.data_ptr(),
        weight.panels.element_size(),
        rows,
        num_groups,
    )
    if segments and segments.count:
        low = segments.low.data_ptr(), segments.low_stride
        team.run(_add_adapter, segments.count, *operands, segments.table.data_ptr(), module, *low)
    if weight.num_outputs < num_panels * PANEL:
        return y[..., : weight.num_outputs].contiguous()
    return y


@task
def _multiply_base(arguments: Any, index: int) -> None:
    x, depth, y, num_panels = arguments[0], arguments[1], arguments[2], arguments[3]
    weight, element_size, rows, num_groups = arguments[4], arguments[5], arguments[6], arguments[7]
    x_stride, w_stride, y_stride = FLOAT * depth, element_size * PANEL, FLOAT * PANEL * num_panels

    row, group = index // num_groups * BLOCK_ROWS, index % num_groups
    x, y, rows = x + row * x_stride, y + row * y_stride, min(BLOCK_ROWS, rows - row)
    for panel in range(group * num_panels // num_groups, (group + 1) * num_panels // num_groups):
        w, output = weight + panel * depth * w_stride, y + FLOAT * PANEL * panel
        if element_size == FLOAT:
            multiply_float32(rows, x, x_stride, w, w_stride, depth, output, y_stride, 0)
        else:
            multiply_bfloat16(rows, x, x_stride, w, w_stride, depth, output, y_stride, 0)


@task
def _add_adapter(arguments: Any, index: int) -> None:
    x, depth, y, num_panels = arguments[0], arguments[1], arguments[2], arguments[3]
    segments, module, low, low_stride = arguments[4], arguments[5], arguments[6], arguments[7]
    x_stride, y_stride = FLOAT * depth, FLOAT * PANEL * num_panels

    segment = integers_at(segments + 24 * index)
    row, rows, factors = segment[0], segment[1], integers_at(segment[2] + 24 * module)
    rank, a, b = factors[0], factors[1], factors[2]
    if rank == 0:
        return
    x, y, low = x + row * x_stride, y + row * y_stride, low + row * low_stride
    a_stride, b_stride = FLOAT * rank, FLOAT * PANEL
    for column in range(0, rank, PANEL):
        w, output = a + FLOAT * column, low + FLOAT * column
        if rank - column > LANES:
            multiply_float32(rows, x, x_stride, w, a_stride, depth, output, low_stride, 0)
        else:
            multiply_narrow(rows, x, x_stride, w, a_stride, depth, output, low_stride, 0)
    for panel in range(num_panels):
        w, output = b + panel * rank * b_stride, y + FLOAT * PANEL * panel
        multiply_float32(rows, low, low_stride, w, b_stride, rank, output, y_stride, 1)
