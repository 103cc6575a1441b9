"""A mixture's experts as one grouped product, with no return to the host.

An assignment is one of a row's choices of expert, by its index among all rows' choices.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cuda import device, lora, quantized
from lorafleet_deployments.engines.builtin.kernels.cuda.device import integer_at, multiply_add
from lorafleet_deployments.engines.builtin.kernels.cuda.lora import NUM_ROWS
from lorafleet_deployments.engines.builtin.kernels.cuda.panels import (
    PANEL,
    TILE_DEPTH,
    Panels,
    find_panel,
)
from lorafleet_deployments.engines.builtin.kernels.cuda.quantized import multiply_panel
from lorafleet_deployments.engines.builtin.kernels.cuda.rotation import match_inputs
from lorafleet_deployments.engines.builtin.kernels.interface import ExpertLinearOp

# A program's assignments, outputs and inputs. Few assignments are bound by reading the weights.
SMALL_TILE, LARGE_TILE = (16, 64, 128), (64, 128, 64)
MAX_LANES = 8  # programs that take turns over one expert's assignments
ROUTING_BLOCK = tl.constexpr(1024)


def expert_linear(op: ExpertLinearOp, rows: int, segments: lora.Segments) -> None:
    """Run the operation. The weights are [experts, out, in]."""
    num_choices, num_experts = op.x.shape[1], op.weights.shape[0]
    shape = num_experts, 1 + rows * num_choices
    members = torch.empty(shape, dtype=torch.int32, device=device.DEVICE)
    ids = op.expert_ids
    _route[num_experts,](ids, ids.stride(0), segments.header, members, shape[1], num_choices)

    per_expert = triton.cdiv(rows * num_choices, num_experts)
    tile = SMALL_TILE if per_expert <= SMALL_TILE[0] else LARGE_TILE
    x, weights = match_inputs(op.x[:rows], op.weights)
    _multiply(x, weights, op.y, members, tile, min(triton.cdiv(per_expert, tile[0]), MAX_LANES))
    y = op.y[:rows]
    lora.add_lora(op.x, [lora.Output(each, op.module) for each in y.unbind(1)], segments, ids)
    if op.bias is not None:
        y += op.bias[ids[:rows]]


def compile_replacements(op: ExpertLinearOp) -> None:
    """Compile what an adapter's own 16-bit experts need in place of quantized ones."""
    weights = op.x.new_empty(0, *op.weights.shape[1:])
    members = op.x.new_empty(0, 1, dtype=torch.int32)
    for tile in (SMALL_TILE, LARGE_TILE):
        _multiply(op.x, weights, op.y, members, tile, num_lanes=0)


def _multiply(
    x: Tensor,
    weights: Tensor | Panels,
    y: Tensor,
    members: Tensor,
    tile: tuple[int, ...],
    num_lanes: int,
) -> None:
    (num_experts, width, depth), layout, options = weights.shape, None, {}
    if isinstance(weights, Panels):
        weights, layout, _ = weights
        tile, options = (tile[0], PANEL.value, TILE_DEPTH.value), quantized.OPTIONS
    _grouped_product[num_lanes, triton.cdiv(width, tile[1]), num_experts](
        *(x, *x.stride()[:2], y, *y.stride()[:2], weights, layout),
        *(members, members.shape[1], x.shape[1], width, depth, *tile),
        **options,
    )


@triton.jit(do_not_specialize=["members_stride"])
def _route(
    ids: tl.tensor,
    ids_stride: tl.tensor,
    header: tl.tensor,
    members: tl.tensor,
    members_stride: tl.tensor,
    num_choices: tl.constexpr,
) -> None:
    """List one expert's assignments, after their number.

    A graph's padding goes to no expert, whose weights it would fetch.
    """
    members += tl.program_id(0) * members_stride
    total, count = integer_at(header + NUM_ROWS) * num_choices, tl.zeros((), tl.int32)
    for start in range(0, total, ROUTING_BLOCK):
        at = start + tl.arange(0, ROUTING_BLOCK)
        chosen = tl.load(ids + at // num_choices * ids_stride + at % num_choices, at < total, -1)
        is_member = chosen == tl.program_id(0)
        tl.store(members + count + tl.cumsum(is_member.to(tl.int32)), at, is_member)
        count += tl.sum(is_member.to(tl.int32))
    tl.store(members, count)


@triton.jit(do_not_specialize=["members_stride"])
def _grouped_product(
    x: tl.tensor,
    x_row: tl.tensor,
    x_choice: tl.tensor,
    y: tl.tensor,
    y_row: tl.tensor,
    y_choice: tl.tensor,
    weights: tl.tensor,
    layout: tl.constexpr,
    members: tl.tensor,
    members_stride: tl.tensor,
    num_choices: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    tile_height: tl.constexpr,
    tile_width: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    columns = tl.program_id(1) * tile_width + tl.arange(0, tile_width)[None, :]
    members += expert * members_stride
    end = tl.load(members)
    for first in range(tl.program_id(0) * tile_height, end, tl.num_programs(0) * tile_height):
        places = first + tl.arange(0, tile_height)[:, None]
        assignments = tl.load(members + 1 + places, places < end, 0)
        rows, choices = assignments // num_choices, assignments % num_choices
        inputs = x + rows * x_row + choices * x_choice
        if layout is None:
            weight = weights + (expert.to(tl.int64) * width + columns) * depth
            total = tl.zeros((tile_height, tile_width), tl.float32)
            for done in range(0, depth, tile_depth):
                across = done + tl.arange(0, tile_depth)[None, :]
                down = done + tl.arange(0, tile_depth)[:, None]
                values = tl.load(inputs + across, (places < end) & (across < depth), 0.0)
                factors = tl.load(weight + down, (columns < width) & (down < depth), 0.0)
                total = multiply_add(values, factors, total)
        else:
            number = expert * tl.num_programs(1) + tl.program_id(1)
            panel = find_panel(weights, layout, depth, number)
            total = multiply_panel(inputs, places < end, panel, layout, depth, 0, depth)
        is_output = (places < end) & (columns < width)
        tl.store(
            y + rows * y_row + choices * y_choice + columns, total.to(y.dtype.element_ty), is_output
        )
