"""Kernels that treat each row alone, in float32 whatever their inputs are.

Their tensors are [rows, groups, width]. An output may lie where an input did, in the same row.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.interface import ElementwiseOp, NormOp

GATE_BLOCK = tl.constexpr(1024)
Strided = tuple[Tensor | None, int, int]


def normalise(op: NormOp, rows: int, residual: ElementwiseOp | None = None) -> None:
    """Run a norm, after the addition that gives its input if there is one."""
    a, b = (residual.a, residual.b) if residual else (None, None)
    _normalise[rows,](
        *(*_strided(op.x), *_strided(a), *_strided(b), *_strided(op.y)),
        *(op.weight, op.bias, op.weight.dim() == 2, op.epsilon, op.is_centred, *_sizes(op.x)),
    )


def rotate(x: Tensor, cos: Tensor, sin: Tensor, y: Tensor, rows: int) -> None:
    """Apply rotary embeddings, which pair each value with the one half a head away."""
    _rotate[rows,](*_strided(x), *_strided(cos), *_strided(sin), *_strided(y), *_sizes(x))


def gate(activation: ElementwiseOp, up: Tensor, y: Tensor, rows: int) -> None:
    """Multiply an activation's result by `up`. There is one group."""
    x, width = activation.a, y.shape[2]
    _gate[rows, triton.cdiv(width, GATE_BLOCK.value)](
        x, x.stride(0), up, up.stride(0), y, y.stride(0), activation.function == "gelu", width
    )


def _strided(x: Tensor | None) -> Strided:
    return (None, 0, 0) if x is None else (x, x.stride(0), x.stride(1))


def _sizes(x: Tensor) -> tuple[int, ...]:
    return *x.shape[1:], *map(triton.next_power_of_2, x.shape[1:])


@triton.jit
def _normalise(
    x: tl.tensor,
    x_row: tl.tensor,
    x_group: tl.tensor,
    a: tl.tensor,
    a_row: tl.tensor,
    a_group: tl.tensor,
    b: tl.tensor,
    b_row: tl.tensor,
    b_group: tl.tensor,
    y: tl.tensor,
    y_row: tl.tensor,
    y_group: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    has_group_weights: tl.constexpr,
    epsilon: tl.tensor,
    is_centred: tl.constexpr,
    num_groups: tl.constexpr,
    width: tl.constexpr,
    padded_groups: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    groups, across = tl.arange(0, padded_groups)[:, None], tl.arange(0, padded_width)[None, :]
    row, is_value = tl.program_id(0), (groups < num_groups) & (across < width)
    inputs = x + row * x_row + groups * x_group + across
    if a is None:
        values = _load(inputs, is_value)
    else:
        values = _load(a + row * a_row + groups * a_group + across, is_value)
        values += _load(b + row * b_row + groups * b_group + across, is_value)
        tl.store(inputs, values.to(x.dtype.element_ty), is_value)
    if is_centred:
        values = tl.where(is_value, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + epsilon)
    places = groups * (width if has_group_weights else 0) + across
    values *= tl.load(weight + places, is_value, 0.0)
    if bias is not None:
        values += tl.load(bias + places, is_value, 0.0)
    tl.store(y + row * y_row + groups * y_group + across, values.to(y.dtype.element_ty), is_value)


@triton.jit
def _rotate(
    x: tl.tensor,
    x_row: tl.tensor,
    x_group: tl.tensor,
    cos: tl.tensor,
    cos_row: tl.tensor,
    cos_group: tl.tensor,
    sin: tl.tensor,
    sin_row: tl.tensor,
    sin_group: tl.tensor,
    y: tl.tensor,
    y_row: tl.tensor,
    y_group: tl.tensor,
    num_groups: tl.constexpr,
    width: tl.constexpr,
    padded_groups: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    groups, across = tl.arange(0, padded_groups)[:, None], tl.arange(0, padded_width)[None, :]
    row, is_value = tl.program_id(0), (groups < num_groups) & (across < width)
    inputs = x + row * x_row + groups * x_group
    partners = _load(inputs + (across + width // 2) % width, is_value)
    partners = tl.where(across < width // 2, -partners, partners)
    values = partners * _load(sin + row * sin_row + groups * sin_group + across, is_value)
    cosines = _load(cos + row * cos_row + groups * cos_group + across, is_value)
    values += _load(inputs + across, is_value) * cosines
    tl.debug_barrier()  # if y lies where x did, another thread may still have to read this value
    tl.store(y + row * y_row + groups * y_group + across, values.to(y.dtype.element_ty), is_value)


@triton.jit
def _gate(
    x: tl.tensor,
    x_row: tl.tensor,
    up: tl.tensor,
    up_row: tl.tensor,
    y: tl.tensor,
    y_row: tl.tensor,
    is_gelu: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row, across = tl.program_id(0), tl.program_id(1) * GATE_BLOCK + tl.arange(0, GATE_BLOCK)
    values = _load(x + row * x_row + across, across < width)
    # GELU's tanh form is a sigmoid too. The factor is twice the root of 2 / pi.
    inner = 1.5957691216057308 * values * (1 + 0.044715 * values * values) if is_gelu else values
    values *= tl.sigmoid(inner) * _load(up + row * up_row + across, across < width)
    tl.store(y + row * y_row + across, values.to(y.dtype.element_ty), across < width)


@triton.jit
def _load(pointers: tl.tensor, is_value: tl.tensor) -> tl.tensor:
    return tl.load(pointers, is_value, 0.0).to(tl.float32)
