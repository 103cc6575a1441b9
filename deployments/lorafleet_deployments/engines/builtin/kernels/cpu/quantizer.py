"""Quantizes a base's weights as they are loaded, for a pool's `quantization`."""

import numpy as np
import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    FLOAT,
    bits_of_float,
    bytes_at,
    entry_point,
    float_from_bits,
    floats_at,
    native,
    vectorised,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.rounding import GROUP, rotate_group
from lorafleet_deployments.engines.builtin.kernels.interface import Weight, read_rows
from lorafleet_deployments.models.quantized import BlockFormat, Blocks, QuantizedWeight

F32 = np.float32
# Lloyd's algorithm gives these for groups of normal values, which rotated weights are close to.
LEVELS = (-64, -49, -39, -30, -23, -16, -10, -3, 3, 9, 15, 22, 29, 37, 47, 59)
# The levels that a group's largest value is tried at. The scale of least error wins.
TRIALS = tuple(map(F32, (-72, -68, -64, -60, -56, 54, 58, 62)))
FORMATS = {
    8: BlockFormat(8, GROUP, "bfloat16", zero_point=128),
    4: BlockFormat(4, GROUP, "bfloat16", LEVELS),
}
_LEVELS = np.array(LEVELS, F32)
_BOUNDS = (_LEVELS[1:] + _LEVELS[:-1]) / F32(2)


def quantize(weight: Weight, bits: int, input_scales: Tensor | None = None) -> QuantizedWeight:
    """Return a weight that is scaled, rotated and quantized as its rows are read.

    Zeros fill each row's last group.
    """
    *outputs, depth = weight.shape
    width = depth + -depth % GROUP

    def read(first: int, end: int) -> Blocks:
        values = torch.zeros(end - first, width)
        values[:, :depth] = read_rows(weight, range(first, end))
        if input_scales is not None:
            values[:, :depth] *= input_scales
        codes, scales = (
            np.empty(values.shape, np.uint8),
            np.empty((len(values), width // GROUP), F32),
        )
        outputs = codes.ctypes.data, scales.ctypes.data
        _quantize_groups(values.data_ptr(), scales.size, bits, *outputs)
        return Blocks(codes, scales)

    return QuantizedWeight(FORMATS[bits], (*outputs, width), read)


@native
def _extreme(group: int) -> np.float32:
    """Return the value of the largest magnitude, or NaN if there is any."""
    top = np.uint32(0)
    for i in range(GROUP):  # with its sign as the lowest bit, since integers' maximum vectorises
        bits = np.uint32(bits_of_float(floats_at(group)[i]))
        top = max(top, np.uint32(bits << np.uint32(1) | bits >> np.uint32(31)))
    return F32(float_from_bits(np.int32(top >> np.uint32(1) | top << np.uint32(31))))


@native
def _as_bfloat16(scale: np.float32, carry: int) -> np.float32:
    """Round a scale's magnitude: up if the carry is 0xFFFF, and to the nearest if it is 0x8000."""
    return F32(float_from_bits(np.int32((bits_of_float(scale) + carry) & -0x10000)))


@native
def _to_bytes(group: int, codes: int) -> np.float32:
    """Write a group's 8-bit codes, and return its scale."""
    scale = _as_bfloat16(abs(_extreme(group)) / F32(127) + F32(2.0**-100), 0xFFFF)
    factor = F32(1) / scale
    for i in range(GROUP):
        bytes_at(codes)[i] = np.int32(floats_at(group)[i] * factor + F32(128.5))
    return scale


@vectorised
def _fit(group: int, factor: np.float32) -> tuple[np.float32, np.float32]:
    """Scale a group and round it to levels. Return their products with it and with themselves."""
    with_values = with_levels = F32(0)
    for i in range(GROUP):
        value, level = floats_at(group)[i], _LEVELS[0]
        for code in range(15):
            level = _LEVELS[code + 1] if value * factor > _BOUNDS[code] else level
        with_values += level * value
        with_levels += level * level
    return with_values, with_levels


@native
def _to_levels(group: int, codes: int) -> np.float32:
    """Write a group's 4-bit codes, and return its scale."""
    extreme = _extreme(group)
    scale, most_explained = extreme / _LEVELS[0], F32(0)
    for trial in TRIALS:
        with_values, with_levels = _fit(group, trial / extreme)
        explained = with_values * with_values / with_levels
        if explained > most_explained:
            scale, most_explained = with_values / with_levels, explained
    scale = _as_bfloat16(scale, 0x8000)
    factor = F32(1) / scale
    for i in range(GROUP):
        value, code = floats_at(group)[i] * factor, np.int32(0)
        for bound in range(15):
            code = np.int32(code + (value > _BOUNDS[bound]))
        bytes_at(codes)[i] = code
    return scale


@entry_point
def _quantize_groups(values: int, count: int, bits: int, codes: int, scales: int) -> None:
    for index in range(count):
        group, into = values + FLOAT * GROUP * index, codes + GROUP * index
        rotate_group(group)
        floats_at(scales)[index] = _to_bytes(group, into) if bits == 8 else _to_levels(group, into)
