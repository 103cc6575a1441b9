"""Norms, in float32 whatever their inputs are. A program has one row."""

import triton
import triton.language as tl

from lorafleet_deployments.engines.builtin.kernels.interface import NormOp


def normalise(op: NormOp, rows: int) -> None:
    _, num_groups, width = op.x.shape
    _normalise[rows,](
        *(op.x, *op.x.stride()[:2], op.y, *op.y.stride()[:2], op.weight, op.bias),
        *(op.epsilon, op.is_centred, num_groups, width),
        *map(triton.next_power_of_2, (num_groups, width)),
    )


@triton.jit
def _normalise(
    x: tl.tensor,
    x_row: tl.tensor,
    x_group: tl.tensor,
    y: tl.tensor,
    y_row: tl.tensor,
    y_group: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    is_centred: tl.constexpr,
    num_groups: tl.constexpr,
    width: tl.constexpr,
    padded_groups: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    groups, across = tl.arange(0, padded_groups)[:, None], tl.arange(0, padded_width)[None, :]
    row, is_value = tl.program_id(0), (groups < num_groups) & (across < width)
    values = tl.load(x + row * x_row + groups * x_group + across, is_value, 0.0).to(tl.float32)
    if is_centred:
        values = tl.where(is_value, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + epsilon)
    values *= tl.load(weight + across, across < width, 0.0)
    if bias is not None:
        values += tl.load(bias + across, across < width, 0.0)
    tl.store(y + row * y_row + groups * y_group + across, values.to(y.dtype.element_ty), is_value)
