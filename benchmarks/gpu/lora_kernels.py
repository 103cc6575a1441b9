"""One decoder layer's LoRA for rows of distinct adapters: our kernels beside vLLM's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.computations import random_lora
from benchmarks.gpu.engine_loop import time_graph
from benchmarks.gpu.models import RANKS
from lorafleet_deployments.engines.builtin.kernels.cuda import lora
from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels
from lorafleet_deployments.engines.builtin.kernels.interface import LoraWeights

TARGET = 2  # times vLLM's speed


class Group(NamedTuple):
    """Linear layers that share an input, with their outputs side by side."""

    x: Tensor
    y: Tensor
    widths: list[int]
    weights: list[list[LoraWeights]]  # by rank, and then by layer


def time_lora_kernels(config: Any, dtype: torch.dtype, rows: int, bandwidth: float) -> None:
    kernels, hidden, inner = CudaKernels(dtype), config.hidden_size, config.intermediate_size
    kv = config.num_key_value_heads * config.head_dim
    shapes = (
        (hidden, [hidden, kv, kv]),
        (hidden, [hidden]),
        (hidden, [inner] * 2),
        (inner, [hidden]),
    )
    groups = [
        Group(
            torch.randn(rows, depth).to(kernels.device, dtype),
            torch.zeros(rows, sum(widths)).to(kernels.device, dtype),
            widths,
            [[random_lora(rank, width, depth) for width in widths] for rank in RANKS],
        )
        for depth, widths in shapes
    ]
    by_rank = [
        kernels.pack_adapter([weights for group in groups for weights in group.weights[rank]])
        for rank in range(len(RANKS))
    ]
    adapters = [kernels.to_device(by_rank[row % len(RANKS)]) for row in range(rows)]
    ours = partial(_launch_ours, groups, kernels.segment(adapters))
    expected = _outputs_of(ours, groups)

    limit_s, ours_s = sum(each.storage.nbytes for each in adapters) / bandwidth, time_graph(ours)
    print(f"| {rows} adapters | Microseconds a layer | Of the memory-bound limit |\n|---|---|---|")
    print(f"| lorafleet | {1e6 * ours_s:,.0f} | {limit_s / ours_s:.0%} |")
    try:
        theirs = _prepare_vllm(groups)
    except ImportError as error:
        print(f"\nvLLM's kernels cannot be imported: {error}")
        return
    tolerance = 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        _outputs_of(theirs, groups), expected, atol=tolerance, rtol=tolerance
    )
    theirs_s = time_graph(theirs)
    print(f"| vLLM, at rank {max(RANKS)} | {1e6 * theirs_s:,.0f} | {limit_s / theirs_s:.0%} |")
    print(f"\nOurs have {theirs_s / ours_s:.2f} times vLLM's speed. The target is {TARGET}.")


def _outputs_of(launch: Callable[[], None], groups: list[Group]) -> list[Tensor]:
    for group in groups:
        group.y.zero_()
    launch()
    return [group.y.clone() for group in groups]


def _launch_ours(groups: list[Group], segments: lora.Segments) -> None:
    first = 0
    for x, y, widths, _ in groups:
        parts = y.split_with_sizes(widths, 1)
        outputs = [lora.Output(part, module) for module, part in enumerate(parts, first)]
        lora.add_lora(x[:, None].expand(-1, len(widths), -1), outputs, segments)
        first += len(widths)


def _prepare_vllm(groups: list[Group]) -> Callable[[], None]:
    """Fill a slot for each row, padded to the largest rank as vLLM's are. Return the launches."""
    from vllm.lora.ops.triton_ops.lora_expand_op import _lora_expand
    from vllm.lora.ops.triton_ops.lora_kernel_metadata import LoRAKernelMeta
    from vllm.lora.ops.triton_ops.lora_shrink_op import _lora_shrink

    like, rank = groups[0].x, max(RANKS)
    rows = len(like)
    meta = LoRAKernelMeta.make(rows, rows, like.device)
    meta.prepare_tensors(torch.arange(rows, dtype=torch.int32, device=like.device))
    arguments, slots = meta.meta_args(rows, False), []
    for x, _, widths, weights in groups:
        a = [like.new_zeros(rows, 1, rank, x.shape[1]) for _ in widths]
        b = [like.new_zeros(rows, 1, width, rank) for width in widths]
        for first, (own_rank, layers) in enumerate(zip(RANKS, weights, strict=True)):
            for a_slots, b_slots, layer in zip(a, b, layers, strict=True):
                assert layer.a is not None
                assert layer.b is not None
                a_slots[first :: len(RANKS), 0, :own_rank].copy_(layer.a)
                b_slots[first :: len(RANKS), 0, :, :own_rank].copy_(layer.b)
        slots.append((a, b, like.new_empty((len(widths), rows, rank), dtype=torch.float32)))

    def launch() -> None:
        for group, (a, b, sums) in zip(groups, slots, strict=True):
            _lora_shrink(group.x, a, sums, *arguments, 1.0)
            _lora_expand(sums, b, group.y, *arguments, add_inputs=True)

    return launch
