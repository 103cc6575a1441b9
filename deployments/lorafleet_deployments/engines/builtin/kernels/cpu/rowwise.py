"""Kernels that work along one row: softmax, norms, activations, sums and products."""

import struct
from typing import Any, get_args

import numpy as np

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    FLOAT,
    bits_of_float,
    float_from_bits,
    floats_at,
    native,
    stack_floats,
    task,
    unpack,
    vectorised,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.team import (
    GROUP_ROWS,
    ROWS,
    Instruction,
    address,
    layout,
)
from lorafleet_deployments.engines.builtin.kernels.interface import (
    ElementwiseFunction,
    ElementwiseOp,
    NormOp,
)

F32 = np.float32
LOG2_E = F32(1.4426950408889634)
LN2_HIGH, LN2_LOW = F32(0.693359375), F32(-2.12194440e-4)  # the first's multiples are exact
# Cephes' polynomial for (exp(r) - 1 - r) / r², where |r| <= ln(2) / 2.
EXP_TERMS = tuple(
    map(
        F32,
        (1.98756915e-4, 1.39819995e-3, 8.33345191e-3, 4.16657959e-2, 1.66666655e-1, 5.00000012e-1),
    )
)
# Anything less adds nothing to a float32 sum of at least 1, and risks slow denormal products.
EXP_FLOOR = F32(-60)

FUNCTIONS = get_args(ElementwiseFunction)
ADD, SUBTRACT, MULTIPLY, MINIMUM, MAXIMUM, SIGMOID, SILU, GELU, SOFTPLUS = range(len(FUNCTIONS))
# GELU's tanh form is x * sigmoid(x * (GELU_1 + GELU_3 * x²)).
GELU_1, GELU_3 = F32(2 * (2 / np.pi) ** 0.5), F32(2 * (2 / np.pi) ** 0.5 * 0.044715)


def as_bits(value: float) -> int:
    """Return a float32's bits, since kernels take only integers."""
    return int(struct.unpack("i", struct.pack("f", value))[0])


@native
def exp(x: np.float32) -> np.float32:
    """Return exp(x) for x <= 0, to float32's precision. Unlike the C library's, it vectorises."""
    x = EXP_FLOOR if x < EXP_FLOOR else x
    exponent = np.floor(x * LOG2_E + F32(0.5))
    rest = x - exponent * LN2_HIGH - exponent * LN2_LOW
    c0, c1, c2, c3, c4, c5 = EXP_TERMS
    series = ((((c0 * rest + c1) * rest + c2) * rest + c3) * rest + c4) * rest + c5
    # Adding 2²³ leaves the biased exponent in the lowest bits, with no conversion to fail on NaN.
    power_of_two = float_from_bits(bits_of_float(exponent + F32(2**23 + 127)) << 23)
    return F32((series * rest * rest + rest + F32(1)) * power_of_two)


@native
def _ordered(bits: np.int32) -> np.int32:
    """Map a float's bits to an integer that sorts as it does, and back again."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@vectorised
def _sum(at: int, count: int) -> np.float32:
    row, total = floats_at(at), F32(0)
    for i in range(count):
        total += row[i]
    return total


@native
def softmax_numerators(at: int, count: int, scale: np.float32, sink: np.float32) -> np.float32:
    """Turn scores into softmax's numerators, in place, and return its denominator with a sink."""
    row = floats_at(at)
    top = np.int32(-(2**31))  # a maximum of integers is vectorised, and one of floats is not
    for i in range(count):
        top = max(top, _ordered(bits_of_float(row[i])))
    largest = float_from_bits(_ordered(top))
    for i in range(count):
        row[i] = exp((row[i] - largest) * scale)
    return F32(_sum(at, count) + np.exp(sink - largest * scale))


@native
def softcap(at: int, count: int, scale: np.float32, cap: np.float32) -> None:
    """Replace each x with cap * tanh(scale * x / cap)."""
    row, factor = floats_at(at), F32(-2) * scale / cap
    for i in range(count):
        small = exp(factor * abs(row[i]))
        size = cap * (F32(1) - small) / (F32(1) + small)
        row[i] = -size if row[i] < 0 else size


@native
def rows_of_group(step: Any, index: int) -> tuple[int, int]:
    """Return the first row of a task's group, and the row after its last."""
    return GROUP_ROWS * index, min(GROUP_ROWS * (index + 1), step[ROWS])


@vectorised
def _mean_square(at: int, count: int, centre: np.float32) -> np.float32:
    row, total = floats_at(at), F32(0)
    for i in range(count):
        total += (row[i] - centre) * (row[i] - centre)
    return total / F32(count)


@task
def _normalise(arguments: Any, step: Any, index: int) -> None:
    x_at, x_row, x_group, y_at, y_row, y_group, num_groups, width = unpack(arguments, 0, 8)
    weight, bias, vector_group, epsilon_bits, is_centred = unpack(arguments, 8, 5)
    for row in range(*rows_of_group(step, index)):
        for group in range(num_groups):
            at, offset = x_at + row * x_row + group * x_group, group * vector_group
            weights, biases = floats_at(weight + offset), floats_at(bias + offset)
            x, y = floats_at(at), floats_at(y_at + row * y_row + group * y_group)
            centre = _sum(at, width) / F32(width) if is_centred else F32(0)
            spread = np.sqrt(_mean_square(at, width, centre) + float_from_bits(epsilon_bits))
            factor = F32(1) / spread
            for i in range(width):
                y[i] = weights[i] * ((x[i] - centre) * factor)
            for i in range(width if bias else 0):
                y[i] += biases[i]


def norm_instruction(op: NormOp) -> Instruction:
    places = *layout(op.x, 2), *layout(op.y, 2), *op.x.shape[1:]
    vectors = address(op.weight), address(op.bias), op.weight[0].nbytes * (op.weight.dim() - 1)
    return Instruction(_normalise, (*places, *vectors, as_bits(op.epsilon), op.is_centred))


def elementwise_instruction(op: ElementwiseOp) -> Instruction:
    places = *layout(op.a, 3), *layout(op.b, 3), *layout(op.y, 3)
    return Instruction(_elementwise, (FUNCTIONS.index(op.function), *op.y.shape[1:], *places))


@native
def _sigmoid(x: np.float32) -> np.float32:
    small = exp(-abs(x))
    small = F32(0) if x < EXP_FLOOR else small
    return F32((small if x < 0 else F32(1)) / (F32(1) + small))


@native
def copy(
    source: int, source_step: int, destination: int, destination_step: int, count: int
) -> None:
    """Copy floats that lie so many bytes apart."""
    if source_step == destination_step == FLOAT:  # so that this case is vectorised
        values, into = floats_at(source), floats_at(destination)
        for i in range(count):
            into[i] = values[i]
    else:
        for i in range(count):
            floats_at(destination + i * destination_step)[0] = floats_at(source + i * source_step)[
                0
            ]


@native
def _apply(function: int, a: Any, b: Any, y: Any, width: int) -> None:
    """Each function has a loop of its own, so that it is vectorised. A NaN in `a` stays."""
    for i in range(width if function == ADD else 0):
        y[i] = a[i] + b[i]
    for i in range(width if function == SUBTRACT else 0):
        y[i] = a[i] - b[i]
    for i in range(width if function == MULTIPLY else 0):
        y[i] = a[i] * b[i]
    for i in range(width if function == MINIMUM else 0):
        y[i] = b[i] if b[i] < a[i] else a[i]
    for i in range(width if function == MAXIMUM else 0):
        y[i] = b[i] if b[i] > a[i] else a[i]
    for i in range(width if function == SIGMOID else 0):
        y[i] = _sigmoid(a[i])
    for i in range(width if function == SILU else 0):
        y[i] = a[i] * _sigmoid(a[i])
    for i in range(width if function == GELU else 0):
        y[i] = a[i] * _sigmoid(a[i] * (GELU_1 + GELU_3 * a[i] * a[i]))
    for i in range(width if function == SOFTPLUS else 0):
        y[i] = (F32(0) if a[i] < 0 else a[i]) + np.log1p(exp(-abs(a[i])))


@native
def _contiguous(at: int, step: int, width: int, spare: int) -> Any:
    """Return a row's values side by side, in the spare memory if they do not lie so."""
    if step == FLOAT:
        return floats_at(at)
    copy(at, step, spare, FLOAT, width)
    return floats_at(spare)


@task
def _elementwise(arguments: Any, step: Any, index: int) -> None:
    function, num_groups, width = unpack(arguments, 0, 3)
    a_at, a_row, a_group, a_step, b_at, b_row, b_group, b_step = unpack(arguments, 3, 8)
    y_at, y_row, y_group, y_step = unpack(arguments, 11, 4)
    spare = stack_floats(1 if a_step == b_step == y_step == FLOAT else 3 * width)
    for row in range(*rows_of_group(step, index)):
        for group in range(num_groups):
            a = _contiguous(
                a_at + row * a_row + group * a_group, a_step, width, spare + FLOAT * width
            )
            b = _contiguous(
                b_at + row * b_row + group * b_group, b_step, width, spare + 2 * FLOAT * width
            )
            y = y_at + row * y_row + group * y_group
            _apply(function, a, b, floats_at(y if y_step == FLOAT else spare), width)
            if y_step != FLOAT:
                copy(spare, FLOAT, y, y_step, width)
