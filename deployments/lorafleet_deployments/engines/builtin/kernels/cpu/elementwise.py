"""Sums, products and activations, a value at a time."""

from typing import Any, get_args

import numpy as np

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import native, task
from lorafleet_deployments.engines.builtin.kernels.cpu.instructions import Instruction, place
from lorafleet_deployments.engines.builtin.kernels.cpu.intrinsics import floats_at, unpack
from lorafleet_deployments.engines.builtin.kernels.cpu.rowwise import (
    EXP_FLOOR,
    F32,
    exp,
    rows_of_group,
)
from lorafleet_deployments.engines.builtin.kernels.operations import Function, Map

FUNCTIONS = get_args(Function)
ADD, MULTIPLY, SILU = map(FUNCTIONS.index, ("add", "multiply", "silu"))
# GELU's tanh form is x * sigmoid(x * (GELU_1 + GELU_3 * x²)).
GELU_1, GELU_3 = F32(2 * (2 / np.pi) ** 0.5), F32(2 * (2 / np.pi) ** 0.5 * 0.044715)


def instruction(each: Map) -> Instruction:
    places = *place(each.a, 2), *place(each.b, 2), *place(each.y, 2)
    return Instruction(_map, (FUNCTIONS.index(each.function), *each.y.shape[1:], *places))


@native
def _sigmoid(x: np.float32) -> np.float32:
    small = exp(-abs(x))
    small = F32(0) if x < EXP_FLOOR else small
    return F32((small if x < 0 else F32(1)) / (F32(1) + small))


@task
def _map(arguments: Any, step: Any, index: int) -> None:
    function, num_groups, width = unpack(arguments, 0, 3)
    a_at, a_row, a_group, b_at, b_row, b_group, y_at, y_row, y_group = unpack(arguments, 3, 9)
    for row in range(*rows_of_group(step, index)):
        for group in range(num_groups):
            a = floats_at(a_at + row * a_row + group * a_group)
            b = floats_at(b_at + row * b_row + group * b_group)
            y = floats_at(y_at + row * y_row + group * y_group)
            if function == ADD:
                for i in range(width):
                    y[i] = a[i] + b[i]
            elif function == MULTIPLY:
                for i in range(width):
                    y[i] = a[i] * b[i]
            elif function == SILU:
                for i in range(width):
                    y[i] = a[i] * _sigmoid(a[i])
            else:
                for i in range(width):
                    y[i] = a[i] * _sigmoid(a[i] * (GELU_1 + GELU_3 * a[i] * a[i]))
