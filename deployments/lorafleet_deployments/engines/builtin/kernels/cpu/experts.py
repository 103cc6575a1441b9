"""A mixture's experts. An assignment is one of a row's choices of expert.

The tasks of an expert's first assignment multiply all of its assignments, so that its weights are
read once. A second instruction then adds each assignment's LoRA.
"""

from typing import Any

import numpy as np

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    FLOAT,
    integers_at,
    native,
    stack_floats,
    task,
    unpack,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.linear import (
    STRIDE,
    add,
    add_lora,
    has_adapter,
    lora_of,
    multiply_lora,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.matmul import LOOKAHEAD, PANEL, multiply
from lorafleet_deployments.engines.builtin.kernels.cpu.packing import WEIGHT_WORDS
from lorafleet_deployments.engines.builtin.kernels.cpu.rounding import round_row, rounded_bytes
from lorafleet_deployments.engines.builtin.kernels.cpu.rowwise import copy
from lorafleet_deployments.engines.builtin.kernels.cpu.team import (
    BLOCK_ROWS,
    ROWS,
    Instruction,
    address,
    layout,
)
from lorafleet_deployments.engines.builtin.kernels.interface import ExpertLinearOp

TASK_PANELS = 16  # of an expert's outputs, so that one row's few experts still fill many threads


def instructions(op: ExpertLinearOp) -> list[Instruction]:
    (_, num_choices, depth), width, num_panels = op.x.shape, op.y.shape[2], op.weights.num_panels
    shared = *layout(op.x, 2), *layout(op.y, 2), *layout(op.expert_ids), num_choices, depth, width
    factors = address(op.weights.input_factors)
    base = factors, rounded_bytes(depth) if factors else FLOAT * depth, *op.weights.words
    return [
        Instruction(_multiply, (*shared, *base), ROWS, num_choices * -(-num_panels // TASK_PANELS)),
        Instruction(_finish, (*shared, op.module, address(op.bias)), ROWS, num_choices),
    ]


@native
def _assignment(arguments: Any, row: int, choice: int) -> tuple[int, int, int]:
    """Return an assignment's expert, and the addresses of its input and its output."""
    x, x_row, x_choice, y, y_row, y_choice, ids, ids_row = unpack(arguments, 0, 8)
    expert = integers_at(ids + row * ids_row)[choice]
    return expert, x + row * x_row + choice * x_choice, y + row * y_row + choice * y_choice


@native
def _multiply_block(arguments: Any, expert: int, part: int, x: Any, outputs: Any) -> None:
    """Multiply gathered inputs by a task's panels, and write each result to its address."""
    width, _, x_stride = unpack(arguments, 10, 3)
    weights, panel_bytes, num_steps, w_stride, kernel, _ = unpack(arguments, 13, WEIGHT_WORDS)
    num_panels = -(-width // PANEL)
    sums = stack_floats(BLOCK_ROWS * PANEL)
    for panel in range(TASK_PANELS * part, min(TASK_PANELS * (part + 1), num_panels)):
        w = weights + (expert * num_panels + panel) * panel_bytes
        inputs = len(outputs), x, x_stride, w, w_stride, num_steps
        multiply(kernel, inputs, (sums, STRIDE, 0), (w + LOOKAHEAD, w_stride, w, 0))
        count = min(PANEL, width - PANEL * panel)
        for index in range(len(outputs)):
            copy(sums + STRIDE * index, FLOAT, outputs[index] + STRIDE * panel, FLOAT, count)


@task
def _multiply(arguments: Any, step: Any, index: int) -> None:
    num_choices, depth, width, factors, row_bytes = unpack(arguments, 8, 5)
    own, part = divmod(index, -(-width // (PANEL * TASK_PANELS)))
    own_row, own_choice = divmod(own, num_choices)
    expert = _assignment(arguments, own_row, own_choice)[0]
    for row in range(own_row + 1):
        for choice in range(own_choice if row == own_row else num_choices):
            if _assignment(arguments, row, choice)[0] == expert:
                return

    most = min(BLOCK_ROWS, step[ROWS] * num_choices - own)
    inputs, outputs, count = np.empty(most * row_bytes, np.uint8), np.empty(most, np.int64), 0
    for row in range(own_row, step[ROWS]):
        for choice in range(num_choices):
            chosen, x, y = _assignment(arguments, row, choice)
            if chosen == expert:
                gathered = np.int64(inputs.ctypes.data) + row_bytes * count
                if factors:
                    round_row(x, factors, depth, gathered)
                else:
                    copy(x, FLOAT, gathered, FLOAT, depth)
                outputs[count], count = y, count + 1
            is_last = row == step[ROWS] - 1 and choice == num_choices - 1
            if count == most or (count and is_last):
                _multiply_block(
                    arguments, expert, part, np.int64(inputs.ctypes.data), outputs[:count]
                )
                count = 0
    inputs[0] = 0  # Numba would otherwise free the array once its address has been taken


@task
def _finish(arguments: Any, step: Any, index: int) -> None:
    num_choices, depth, width, module, bias = unpack(arguments, 8, 5)
    row, choice = divmod(index, num_choices)
    expert, x, y = _assignment(arguments, row, choice)
    if has_adapter(step, row):
        lora, num_panels = lora_of(step, row, module + expert), -(-width // PANEL)
        delta = stack_floats(PANEL * num_panels)
        multiply_lora(lora, 1, (x, 0, depth), (delta, 0, num_panels))
        add_lora(lora, y, delta, width)
    add(y, bias + FLOAT * width * expert if bias else 0, width)
