"""What every device's kernels are tried on."""

import torch

from lorafleet_deployments.engines.builtin.kernels.interface import AttentionParams, LoraWeights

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


def random_matrix(rows, columns):
    return torch.randn(rows, columns) / columns**0.5


def random_lora(rank, outputs, inputs):
    """For three modules: at most one vector, plain LoRA, and everything."""
    factors = random_matrix(rank, inputs), random_matrix(outputs, rank)
    gain, bias = torch.randn(2, outputs)
    first = [LoraWeights(), LoraWeights(gain=gain), LoraWeights(bias=bias)][rank % 3]
    return [first, LoraWeights(*factors), LoraWeights(*factors, gain, bias)]
