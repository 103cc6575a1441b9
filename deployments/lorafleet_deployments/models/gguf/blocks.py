"""Unpacks ggml's quantized blocks into `Blocks`, without loss.

Each function takes blocks as the file has them, [blocks, bytes], and returns a row for each.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from lorafleet_deployments.models.quantized import BlockFormat, Blocks
from lorafleet_store.tensors.module_update import Floats

Bytes = NDArray[np.uint8]

IQ4_LEVELS = tuple(map(float, quants.IQ4_NL.kvalues))
MXFP4_LEVELS = tuple(map(float, quants.MXFP4.kvalues))  # doubled, to be whole numbers


class BlockType(NamedTuple):
    """One of ggml's types."""

    format: BlockFormat
    unpack: Callable[[Bytes], Blocks]


def unpack_rows(kind: TensorType, rows: Bytes) -> Blocks:
    """Unpacks whole rows of a tensor, [rows, bytes]."""
    blocks = BLOCK_TYPES[kind].unpack(rows.reshape(-1, GGML_QUANT_SIZES[kind][1]))
    return Blocks._make(part if part is None else part.reshape(len(rows), -1) for part in blocks)


def _q8_0(data: Bytes) -> Blocks:
    return Blocks(data[:, 2:] ^ np.uint8(128), _half(data, 0))


def _q4_0(data: Bytes) -> Blocks:
    return Blocks(_fields(data[:, 2:], 4, 16), _half(data, 0))


def _q4_1(data: Bytes) -> Blocks:
    return Blocks(_fields(data[:, 4:], 4, 16), _half(data, 0), _half(data, 2))


def _q5_0(data: Bytes) -> Blocks:
    return Blocks(_five_bit_codes(data[:, 2:]), _half(data, 0))


def _q5_1(data: Bytes) -> Blocks:
    return Blocks(_five_bit_codes(data[:, 4:]), _half(data, 0), _half(data, 2))


def _five_bit_codes(data: Bytes) -> Bytes:
    return _join(_fields(data[:, 4:], 4, 16), np.unpackbits(data[:, :4], 1, bitorder="little"), 4)


def _q2_k(data: Bytes) -> Blocks:
    of_scales, of_offsets = np.hsplit(_fields(data[:, :16], 4, 16).view(np.int8), 2)
    codes = _fields(data[:, 16:80], 2, 32)
    return Blocks(codes, _half(data, 80), -_half(data, 82), of_scales, of_offsets)


def _q3_k(data: Bytes) -> Blocks:
    codes = _join(_fields(data[:, 32:96], 2, 32), _fields(data[:, :32], 1, 32), 2)
    multipliers = _join(_fields(data[:, 96:104], 4, 8), _fields(data[:, 104:108], 2, 4), 4)
    return Blocks(codes, _half(data, 108), None, multipliers.view(np.int8) - 32)


def _q4_k(data: Bytes) -> Blocks:
    return _with_six_bit_multipliers(_fields(data[:, 16:], 4, 32), data)


def _q5_k(data: Bytes) -> Blocks:
    codes = _join(_fields(data[:, 48:], 4, 32), _fields(data[:, 16:48], 1, 32), 4)
    return _with_six_bit_multipliers(codes, data)


def _with_six_bit_multipliers(codes: Bytes, data: Bytes) -> Blocks:
    """Four multipliers have a byte each, whose spare bits top up the other four's nibbles."""
    whole, nibbles = data[:, 4:12], _fields(data[:, 12:16], 4, 4)
    halves = (
        (whole & 63).reshape(-1, 2, 4),
        _join(nibbles, whole >> np.uint8(6), 4).reshape(-1, 2, 4),
    )
    both = np.concatenate(halves, axis=2).view(np.int8)
    return Blocks(codes, _half(data, 0), -_half(data, 2), both[:, 0], both[:, 1])


def _q6_k(data: Bytes) -> Blocks:
    codes = _join(_fields(data[:, :128], 4, 64), _fields(data[:, 128:192], 2, 32), 4)
    return Blocks(codes, _half(data, 208), None, data[:, 192:208].view(np.int8))


def _iq4_xs(data: Bytes) -> Blocks:
    multipliers = _join(_fields(data[:, 4:8], 4, 1), _fields(data[:, 2:4], 2, 1), 4)
    return Blocks(_fields(data[:, 8:], 4, 16), _half(data, 0), None, multipliers.view(np.int8) - 32)


def _mxfp4(data: Bytes) -> Blocks:
    scales = np.ldexp(np.float32(1), data[:, :1].astype(np.int32) - 128)
    return Blocks(_fields(data[:, 1:], 4, 16), scales)


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Takes bytes apart. Each run of bytes gives all of its lowest fields, then the next ones."""
    # Eight bytes at once where the run allows, since numpy is slow to shift single ones.
    word = np.dtype(f"u{min(run, 8)}")
    words = np.ascontiguousarray(data).view(word)
    mask = np.full(word.itemsize, 2**bits - 1, np.uint8).view(word)[0]
    whole_run = np.dtype(f"V{run}")
    planes = [(words >> shift & mask).view(whole_run) for shift in range(0, 8, bits)]
    return np.stack(planes, axis=-1).view(np.uint8).reshape(len(data), -1)


def _join(low: Bytes, high: Bytes, low_bits: int) -> Bytes:
    return low | high * np.uint8(2**low_bits)


def _half(data: Bytes, start: int) -> Floats:
    return data[:, start : start + 2].view("<f2").astype(np.float32)


BLOCK_TYPES = {
    TensorType.Q8_0: BlockType(BlockFormat(8, 32, "float16", zero_point=128), _q8_0),
    TensorType.Q4_0: BlockType(BlockFormat(4, 32, "float16", zero_point=8), _q4_0),
    TensorType.Q4_1: BlockType(BlockFormat(4, 32, "float16", has_offsets=True), _q4_1),
    TensorType.Q5_0: BlockType(BlockFormat(5, 32, "float16", zero_point=16), _q5_0),
    TensorType.Q5_1: BlockType(BlockFormat(5, 32, "float16", has_offsets=True), _q5_1),
    TensorType.Q2_K: BlockType(BlockFormat(2, 256, "float16", has_offsets=True, group=16), _q2_k),
    TensorType.Q3_K: BlockType(BlockFormat(3, 256, "float16", zero_point=4, group=16), _q3_k),
    TensorType.Q4_K: BlockType(BlockFormat(4, 256, "float16", has_offsets=True, group=32), _q4_k),
    TensorType.Q5_K: BlockType(BlockFormat(5, 256, "float16", has_offsets=True, group=32), _q5_k),
    TensorType.Q6_K: BlockType(BlockFormat(6, 256, "float16", zero_point=32, group=16), _q6_k),
    TensorType.IQ4_NL: BlockType(BlockFormat(4, 32, "float16", IQ4_LEVELS), _q4_0),
    TensorType.IQ4_XS: BlockType(BlockFormat(4, 256, "float16", IQ4_LEVELS, group=32), _iq4_xs),
    TensorType.MXFP4: BlockType(BlockFormat(4, 32, "bfloat16", MXFP4_LEVELS), _mxfp4),
}
