"""Kernels that work along one row: softmax and RMS norm."""

import struct

import numpy as np
import torch
from torch import Tensor

from deployments.engines.builtin.kernels.cpu.compiler import entry_point, native, vectorised
from deployments.engines.builtin.kernels.cpu.intrinsics import (
    bits_of_float,
    float_from_bits,
    floats_at,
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


def as_bits(value: float) -> int:
    """A float32 as an integer, which is all that kernels take."""
    return int(struct.unpack("i", struct.pack("f", value))[0])


@native
def _exp(x: np.float32) -> np.float32:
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
def _sum(address: int, count: int) -> np.float32:
    row, total = floats_at(address), F32(0)
    for i in range(count):
        total += row[i]
    return total


@native
def exponentiate(address: int, count: int, scale: np.float32) -> np.float32:
    """Turn scores into softmax's numerators, in place, and return its denominator."""
    row = floats_at(address)
    top = np.int32(-(2**31))  # a maximum of integers is vectorised, and one of floats is not
    for i in range(count):
        top = max(top, _ordered(bits_of_float(row[i])))
    largest = float_from_bits(_ordered(top))
    for i in range(count):
        row[i] = _exp((row[i] - largest) * scale)
    return _sum(address, count)


@vectorised
def _mean_square(address: int, count: int) -> np.float32:
    row, total = floats_at(address), F32(0)
    for i in range(count):
        total += row[i] * row[i]
    return total / F32(count)


@entry_point
def _normalise(x: int, weight: int, y: int, count: int, width: int, epsilon_bits: int) -> None:
    weights = floats_at(weight)
    for offset in range(0, 4 * count, 4 * width):
        factor = F32(1) / np.sqrt(_mean_square(x + offset, width) + float_from_bits(epsilon_bits))
        source, destination = floats_at(x + offset), floats_at(y + offset)
        for i in range(width):
            destination[i] = weights[i] * (source[i] * factor)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    sizes = x.numel(), weight.numel()
    _normalise(x.data_ptr(), weight.data_ptr(), y.data_ptr(), *sizes, as_bits(epsilon))
    return y
