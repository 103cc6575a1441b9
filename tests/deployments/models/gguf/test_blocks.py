"""Unpacked blocks must widen to the very floats that the gguf package gives."""

import gguf
import numpy as np
import pytest
import torch

from lorafleet_deployments.models.gguf.blocks import BLOCK_TYPES, unpack_rows
from lorafleet_deployments.models.quantized import QuantizedWeight


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales may be infinite
@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
@pytest.mark.parametrize("seed", range(4))
def test_any_bytes_unpack_without_loss(kind, seed):
    random = np.random.default_rng(seed)
    rows, blocks = (1, 1) if seed == 0 else random.integers(2, 70, 2)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    data = random.integers(256, size=(rows, blocks * size), dtype=np.uint8)
    form = BLOCK_TYPES[kind].format
    weight = QuantizedWeight(
        form, (rows, blocks * weights), lambda first, last: unpack_rows(kind, data[first:last])
    )
    np.testing.assert_array_equal(weight.dequantize(), gguf.dequantize(data, kind))

    unpacked = weight.read(0, rows)
    assert unpacked.codes.max() < 2**form.bits
    assert (unpacked.offsets is not None) == form.has_offsets
    stored = torch.from_numpy(unpacked.scales).to(getattr(torch, form.scale_dtype))
    np.testing.assert_array_equal(stored.float(), unpacked.scales)
    dtypes = [np.uint8, np.float32, np.float32, np.int8, np.int8]
    assert all(part is None or part.dtype == t for part, t in zip(unpacked, dtypes, strict=True))
