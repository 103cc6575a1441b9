"""What every device's kernels are tried on."""

import torch

from benchmarks.gpu.computations import random_matrix
from lorafleet_deployments.engines.builtin.kernels.interface import (
    PAGE_SIZE,
    AttentionOp,
    AttentionParams,
    LoraWeights,
    PagedCache,
    TokenSpan,
)

RANKS = [1, 2, 7, 8, 9, 16, 17, 31, 32, 33, 64, 128]
# Each run's number of rows, and its adapter's index in RANKS.
TRAFFIC = {
    "one row": [(1, 5)],
    "base": [(5, None), (90, None)],
    "distinct": [(1, i) for i in range(len(RANKS))],
    "identical": [(1, 6)] * 33,
    "skewed": [(101, 0), (1, 0), (1, None), (1, 0), (30, 11), (2, None), (1, 4), (1, 9)],
    "ragged": [(i + 1, i) for i in range(len(RANKS))],
}
ATTENTION_PARAMS = [
    AttentionParams(0.1),
    AttentionParams(1.0),
    AttentionParams(0.5, cap=3),
    AttentionParams(0.1, 2, 40),
    AttentionParams(1, None, 1),
]
STEPS = [(1, 7, 2), (1, 1, 1), (5, 3, 1)]  # rows, by sequence


def random_lora(rank, outputs, inputs):
    """For three modules: at most one vector, plain LoRA, and everything."""
    factors = random_matrix(rank, inputs), random_matrix(outputs, rank)
    gain, bias = torch.randn(2, outputs)
    first = [LoraWeights(), LoraWeights(gain=gain), LoraWeights(bias=bias)][rank % 3]
    return [first, LoraWeights(*factors), LoraWeights(*factors, gain, bias)]


def attend_to(kernels, keys):
    """What the last of three tokens gives, if their values are 0, 1 and 2."""
    tensors = torch.tensor([[1, 1, 1], keys, [0, 1, 2], [0, 0, 0]]).view(4, 3, 1, 1)
    tensors = tensors.to(kernels.device, kernels.dtype)
    page = kernels.allocate(2 * PAGE_SIZE * kernels.dtype.itemsize).view(kernels.dtype)[None]
    op = AttentionOp(*tensors, AttentionParams(1), cache=PagedCache(page, 0))
    with kernels.step([TokenSpan(0, 3, [[0]])]) as metadata:
        kernels.compile([op]).run(range(1), 3, None, metadata)
    return float(op.y[-1])
