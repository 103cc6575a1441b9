"""Quantized tensors are read as their own libraries dequantize them, bit for bit."""

import json
import random

import numpy as np
import pytest
import torch
from bitsandbytes.functional import quantize_4bit
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lorafleet_deployments.models.checkpoint import stored_tensors
from lorafleet_deployments.models.quantized import QuantizedWeight
from lorafleet_deployments.models.stored import concatenate, read_floats, stack
from tests.quantized_bases import WEIGHTS, dequantize

STATE = "w.quant_state.bitsandbytes__nf4"


def save_4_bits(folder, shape, **options):
    """Returns the weight as it is read, and as bitsandbytes has it."""
    packed, state = quantize_4bit(torch.randn(shape).bfloat16(), **{"quant_type": "nf4"} | options)
    parts = {f"w.{key}": each for key, each in state.as_dict(packed=True).items()}
    folder.mkdir(exist_ok=True)
    save_file({"w": packed} | parts, folder / WEIGHTS)
    (found,) = stored_tensors(folder).values()
    return found, dequantize(packed, state).numpy().reshape(shape)


def assert_any_rows_equal(found, expected):
    np.testing.assert_array_equal(read_floats(found), expected)
    for _ in range(5):
        first = random.randrange(len(expected))
        rows = slice(first, random.randint(first + 1, len(expected)))
        np.testing.assert_array_equal(read_floats(found, rows), expected[rows])


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    torch.manual_seed(0)


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "block_size", "block"),
    [
        ((301, 128), 64, 64),
        ((301, 96), 64, 32),  # blocks straddle rows, and the last is cut short
        ((77, 384), 256, 128),
        ((33, 64), 1024, 64),
        ((301, 60), 64, None),
        ((7, 33), 64, None),  # and so do bytes
    ],
)
def test_bitsandbytes(tmp_path, quant_type, is_nested, shape, block_size, block):
    options = {"quant_type": quant_type, "compress_statistics": is_nested, "blocksize": block_size}
    found, expected = save_4_bits(tmp_path, shape, **options)
    assert (found.format.block if isinstance(found, QuantizedWeight) else None) == block
    assert_any_rows_equal(found, expected)


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16, torch.float32, torch.int8])
def test_codes_may_be_stored_as_any_type(tmp_path, storage):
    assert_any_rows_equal(*save_4_bits(tmp_path, (40, 64), quant_storage=storage))


def restated(**changes):
    def change(tensors):
        state = json.loads(bytes(tensors[STATE].tolist())) | changes
        return tensors | {STATE: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)}

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda all_: {k: t for k, t in all_.items() if k != "w.absmax"}, "lacks 'w.absmax'"),
        (lambda all_: all_ | {"w": all_["w"][1:]}, "do not fill"),
        (lambda all_: all_ | {"w.quant_map": all_["w.quant_map"][1:]}, "16 values"),
        (lambda all_: all_ | {"w.absmax": all_["w.absmax"].float()}, "w.absmax"),
        (lambda all_: all_ | {"w.quant_map": all_["w.quant_map"].int()}, "w.quant_map"),
        (lambda all_: all_ | {STATE: all_[STATE][1:]}, "damaged"),
        (restated(blocksize=128), "w.absmax"),
        (restated(blocksize=0), "its state"),
        (restated(shape=None), "damaged"),
    ],
)
def test_a_damaged_weight_is_named(tmp_path, change, cause):
    save_4_bits(tmp_path, (40, 64), compress_statistics=True)
    tensors = {key: each.clone() for key, each in change(load_file(tmp_path / WEIGHTS)).items()}
    save_file(tensors, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match="the 4-bit weight w is damaged") as error:
        stored_tensors(tmp_path)
    assert cause in str(error.value)


def test_mxfp4(tmp_path):
    blocks = torch.randint(256, (5, 14, 3, 16), dtype=torch.uint8)
    scales = torch.randint(10, 250, (5, 14, 3), dtype=torch.uint8)
    save_file({"w_blocks": blocks, "w_scales": scales}, tmp_path / WEIGHTS)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    (found,) = stored_tensors(tmp_path).values()
    assert_any_rows_equal(found, expected.numpy())

    save_file({"w_blocks": blocks, "w_scales": scales[1:]}, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match="not those of one MXFP4 weight"):
        stored_tensors(tmp_path)


def test_joined_weights_have_their_parts_rows(tmp_path):
    def experts(outputs):
        parts = [save_4_bits(tmp_path / f"{outputs}-{n}", (outputs, 64)) for n in range(3)]
        return stack([found for found, _ in parts]), np.stack([values for _, values in parts])

    found, expected = zip(experts(5), experts(2), strict=True)
    joined, rows = concatenate(found), np.concatenate(expected, 1).reshape(-1, 64)
    assert joined.shape == (3, 7, 64)
    for last in range(1, len(rows) + 1):
        for first in range(last):
            np.testing.assert_array_equal(joined.dequantize(range(first, last)), rows[first:last])
