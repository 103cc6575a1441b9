"""Kernels that work along one row: softmax and norms."""

import struct
from typing import Any

import numpy as np

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import native, task, vectorised
from lorafleet_deployments.engines.builtin.kernels.cpu.instructions import (
    GROUP_ROWS,
    ROWS,
    Instruction,
    address,
    place,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.intrinsics import (
    bits_of_float,
    float_from_bits,
    floats_at,
    unpack,
)
from lorafleet_deployments.engines.builtin.kernels.operations import Normalise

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


def as_bits(value: float) -> int:
    """A float32 as an integer, which is all that kernels take."""
    return int(struct.unpack("i", struct.pack("f", value))[0])


@native
def exp(x: np.float32) -> np.float32:
    """exp(x) for x <= 0, to float32's precision. Unlike the C library's, it is vectorised."""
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
def exponentiate(at: int, count: int, scale: np.float32) -> np.float32:
    """Turn scores into softmax's numerators, in place, and return its denominator."""
    row = floats_at(at)
    top = np.int32(-(2**31))  # a maximum of integers is vectorised, and one of floats is not
    for i in range(count):
        top = max(top, _ordered(bits_of_float(row[i])))
    largest = float_from_bits(_ordered(top))
    for i in range(count):
        row[i] = exp((row[i] - largest) * scale)
    return _sum(at, count)


@native
def soften(at: int, count: int, scale: np.float32, cap: np.float32) -> None:
    """x becomes cap * tanh(scale * x / cap), in place."""
    row, factor = floats_at(at), F32(-2) * scale / cap
    for i in range(count):
        small = exp(factor * abs(row[i]))
        size = cap * (F32(1) - small) / (F32(1) + small)
        row[i] = -size if row[i] < 0 else size


@native
def rows_of_group(step: Any, index: int) -> tuple[int, int]:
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
    weight, bias, epsilon_bits, is_centred = unpack(arguments, 8, 4)
    weights, biases = floats_at(weight), floats_at(bias)
    for row in range(*rows_of_group(step, index)):
        for group in range(num_groups):
            at = x_at + row * x_row + group * x_group
            x, y = floats_at(at), floats_at(y_at + row * y_row + group * y_group)
            centre = _sum(at, width) / F32(width) if is_centred else F32(0)
            spread = np.sqrt(_mean_square(at, width, centre) + float_from_bits(epsilon_bits))
            factor = F32(1) / spread
            for i in range(width):
                y[i] = weights[i] * ((x[i] - centre) * factor)
            for i in range(width if bias else 0):
                y[i] += biases[i]


def instruction(each: Normalise) -> Instruction:
    places = *place(each.x, 2), *place(each.y, 2), *each.x.shape[1:]
    settings = address(each.weight), address(each.bias), as_bits(each.epsilon), each.is_centred
    return Instruction(_normalise, (*places, *settings))
