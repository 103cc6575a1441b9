"""Reads MXFP4 weights, as gpt-oss publishes its experts.

`NAME_blocks` is [experts, out, blocks, 16]: 32 codes for each block, two to a byte, the first in
the lower half. `NAME_scales` has each block's power of two.
"""

import numpy as np

from lorafleet_deployments.models.quantized import BlockFormat, Blocks, QuantizedWeight
from lorafleet_deployments.models.stored import StoredTensor
from lorafleet_store.tensors.safetensors_io import SafetensorsFile

METHOD = "mxfp4"
BLOCK, EXPONENT_BIAS = 32, 127
BITS = 4 + 16 / BLOCK  # in memory, where a scale is a bfloat16
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of E2M1, whose top bit is the sign
FORMAT = BlockFormat(4, BLOCK, "bfloat16", levels=(*MAGNITUDES, *(-each for each in MAGNITUDES)))


def take_weights(files: dict[str, SafetensorsFile]) -> dict[str, StoredTensor]:
    """Returns the quantized weights among a checkpoint's keys, and removes the keys of each."""
    names = [key.removesuffix("_blocks") for key in files if key.endswith("_blocks")]
    return {name: _take_weight(name, files) for name in names if f"{name}_scales" in files}


def _take_weight(name: str, files: dict[str, SafetensorsFile]) -> QuantizedWeight:
    codes_key, scales_key = f"{name}_blocks", f"{name}_scales"
    codes_file, scales_file = files.pop(codes_key), files.pop(scales_key)
    shape = scales_file.shapes[scales_key]
    if (
        len(shape) < 2
        or codes_file.shapes[codes_key] != (*shape, BLOCK // 2)
        or {codes_file.dtype(codes_key), scales_file.dtype(scales_key)} != {"U8"}
    ):
        raise ValueError(f"the blocks and scales of {name} are not those of one MXFP4 weight")
    num_blocks, inputs = shape[-1], shape[-1] * BLOCK

    def read(first: int, last: int) -> Blocks:
        pairs = codes_file.read_bytes(codes_key, slice(first * inputs // 2, last * inputs // 2))
        powers = scales_file.read_bytes(scales_key, slice(first * num_blocks, last * num_blocks))
        codes = np.stack([pairs & 15, pairs >> 4], -1)
        scales = np.ldexp(np.float32(1), powers.astype(np.int32) - EXPONENT_BIAS)
        return Blocks(codes.reshape(-1, inputs), scales.reshape(-1, num_blocks))

    return QuantizedWeight(FORMAT, (*shape[:-1], inputs), read)
