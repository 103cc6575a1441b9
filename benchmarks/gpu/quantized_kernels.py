"""One linear layer with quantized weights, beside cuBLAS on 16 bits and the memory-bound limit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.gpu.block_formats import REAL_FORMATS, random_quantized
from benchmarks.gpu.computations import random_matrix
from benchmarks.gpu.engine_loop import time_graph
from lorafleet_deployments.engines.builtin.kernels.cuda import device
from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels, PackedWeight

TIMED_FORMATS = "NF4", "Q8_0", "Q4_K", "Q6_K"
# A model's weights come from memory, so a timed layer takes turns with copies that outgrow L2.
ROTATED_BYTES = 2**28 if device.IS_REAL else 1


def time_quantized_kernels(
    config: Any, dtype: torch.dtype, counts: Sequence[int], bandwidth: float
) -> None:
    """Time a square layer for each number of rows, and for a full step's."""
    kernels, size = CudaKernels(dtype), config.hidden_size + -config.hidden_size % 256
    plain = kernels.pack_weight(random_matrix(size, size))
    weights = {"16 bits, by cuBLAS": plain} | {
        name: kernels.pack_weight(random_quantized(REAL_FORMATS[name], size, size))
        for name in TIMED_FORMATS
    }
    print(
        f"| Weights, {size} by {size} | Rows | Microseconds | Times cuBLAS's speed | "
        "Of the memory-bound limit |\n|---|---|---|---|---|"
    )
    cublas_s: dict[int, float] = {}
    for name, weight in weights.items():
        num_bytes = sum(x.nbytes for x in tree_leaves(weight) if isinstance(x, torch.Tensor))
        loaded, count = kernels.to_device(weight), -(-ROTATED_BYTES // num_bytes)
        copies = [tree_map_only(torch.Tensor, torch.clone, loaded) for _ in range(count)]
        for rows in sorted({*counts, kernels.step_tokens}):
            seconds = _time_layer(kernels, copies, rows)
            speed, share = (
                cublas_s.setdefault(rows, seconds) / seconds,
                num_bytes / bandwidth / seconds,
            )
            print(f"| {name} | {rows} | {1e6 * seconds:,.1f} | {speed:.2f} | {share:.0%} |")


def _time_layer(kernels: CudaKernels, copies: list[PackedWeight], rows: int) -> float:
    x = torch.randn(rows, copies[0].shape[1]).to(kernels.device, kernels.dtype)

    def launch() -> None:
        for weight in copies:
            kernels.linear(x, weight)

    return time_graph(launch) / len(copies)
