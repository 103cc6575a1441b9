"""A mixture's experts as one grouped product, with no return to the host.

An assignment is one of a row's choices of expert. Sorting them puts each expert's side by side.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cuda import lora
from lorafleet_deployments.engines.builtin.kernels.cuda.device import integer_at, multiply_add

# A program's assignments, outputs and inputs. Few assignments are bound by reading the weights.
SMALL_TILE, LARGE_TILE = (16, 64, 128), (64, 128, 64)
MAX_LANES = 8  # programs that take turns over one expert's assignments


class Routing(NamedTuple):
    expert_ids: Tensor  # [rows, choices]
    order: Tensor  # the assignments' flat indices, by expert
    starts: Tensor  # [experts + 1]: where each expert's begin in `order`
    segments: lora.Segments


def route(expert_ids: Tensor, num_experts: int, segments: lora.Segments) -> Routing:
    """Sort the assignments. A graph's padding goes to no expert, whose weights it would fetch."""
    expert_ids = expert_ids.contiguous()
    rows, bounds = (
        torch.arange(n, device=expert_ids.device) for n in (len(expert_ids), num_experts + 1)
    )
    real_ids = torch.where(rows[:, None] < segments.num_rows, expert_ids, num_experts)
    sorted_ids, order = real_ids.flatten().sort(stable=True)
    return Routing(expert_ids, order, torch.searchsorted(sorted_ids, bounds), segments)


def expert_linear(x: Tensor, weights: Tensor, module: int, routing: Routing) -> Tensor:
    """Multiply [rows, choices, in] by each choice's expert of [experts, out, in], with its LoRA."""
    (rows, num_choices, depth), (num_experts, width, _) = x.shape, weights.shape
    y = x.new_empty(rows, num_choices, width)
    per_expert = triton.cdiv(rows * num_choices, num_experts)
    tile = SMALL_TILE if per_expert <= SMALL_TILE[0] else LARGE_TILE
    num_lanes = min(triton.cdiv(per_expert, tile[0]), MAX_LANES)
    _grouped_product[num_lanes, triton.cdiv(width, tile[1]), num_experts](
        *(x, x.stride(0), x.stride(1), weights, y, routing.order, routing.starts),
        *(num_choices, width, depth, *tile),
    )
    outputs = [lora.Output(each, module) for each in y.unbind(1)]
    lora.add_lora(x, outputs, routing.segments, routing.expert_ids)
    return y


@triton.jit
def _grouped_product(
    x: tl.tensor,
    x_row: tl.tensor,
    x_choice: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    num_choices: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    tile_height: tl.constexpr,
    tile_width: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    columns = tl.program_id(1) * tile_width + tl.arange(0, tile_width)[None, :]
    weight = weights + (expert.to(tl.int64) * width + columns) * depth
    start, end = integer_at(starts + expert), integer_at(starts + expert + 1)
    for first in range(
        start + tl.program_id(0) * tile_height, end, tl.num_programs(0) * tile_height
    ):
        places = first + tl.arange(0, tile_height)[:, None]
        assignments = tl.load(order + places, places < end, 0)
        inputs = x + assignments // num_choices * x_row + assignments % num_choices * x_choice
        total = tl.zeros((tile_height, tile_width), tl.float32)
        for done in range(0, depth, tile_depth):
            across = done + tl.arange(0, tile_depth)[None, :]
            down = done + tl.arange(0, tile_depth)[:, None]
            values = tl.load(inputs + across, (places < end) & (across < depth), 0.0)
            factors = tl.load(weight + down, (columns < width) & (down < depth), 0.0)
            total = multiply_add(values, factors, total)
        is_output = (places < end) & (columns < width)
        tl.store(y + assignments * width + columns, total.to(y.dtype.element_ty), is_output)
