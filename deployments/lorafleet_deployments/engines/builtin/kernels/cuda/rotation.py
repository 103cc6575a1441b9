"""Weights that were quantized at load, and the rotation of their inputs.

They are the CPU's quantizer's, which scales the columns and rotates each group of them by a
Hadamard matrix. Inputs are treated to match, but stay in 16 bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cuda import panels, quantized
from lorafleet_deployments.engines.builtin.kernels.cuda.device import multiply_add
from lorafleet_deployments.engines.builtin.kernels.cuda.panels import Panels
from lorafleet_deployments.engines.builtin.kernels.interface import Weight

ROWS = tl.constexpr(32)  # of a program


class Rotated(NamedTuple):
    panels: Panels  # with zeros up to whole groups of inputs, each of which is a block
    input_factors: Tensor
    shape: tuple[int, ...]


def quantize(weight: Weight, bits: int, input_scales: Tensor | None, threads: int) -> Rotated:
    """Quantize a matrix or experts on the host. The import is lazy, since it needs Numba."""
    from lorafleet_deployments.engines.builtin.kernels.cpu import quantizer

    packed = panels.pack(quantizer.quantize(weight, bits, input_scales), threads)
    factors = torch.ones(weight.shape[-1]) if input_scales is None else 1 / input_scales
    return Rotated(packed, factors, tuple(weight.shape))


def match_inputs(x: Tensor, weight: Tensor | Panels | Rotated) -> tuple[Tensor, Tensor | Panels]:
    """Return inputs and a weight with the same product, that need no more rotation."""
    if not isinstance(weight, Rotated):
        return x, weight
    return _rotate(x, weight.input_factors, weight.panels), weight.panels


def embed(ids: Tensor, weight: Rotated, dtype: torch.dtype) -> Tensor:
    """Return those rows of W. The rotation is its own inverse."""
    rows = _rotate(quantized.embed(ids, weight.panels, dtype), None, weight.panels)
    return (rows[..., : weight.shape[1]] * weight.input_factors).to(dtype)


def _rotate(x: Tensor, factors: Tensor | None, weight: Panels) -> Tensor:
    """Scale and rotate [rows, in] or [rows, choices, in], and pad it as the weight is."""
    width, group = weight.shape[-1], weight.layout.format.block
    y, x = x.new_empty(*x.shape[:-1], width), x if x.dim() == 3 else x[:, None]
    num_rows, num_choices, depth = x.shape
    _rotate_groups[triton.cdiv(num_rows, ROWS.value), width // group, num_choices](
        x, x.stride(0), x.stride(1), factors, y, num_rows, depth, group
    )
    return y


@triton.jit(do_not_specialize=["num_rows"])
def _rotate_groups(
    x: tl.tensor,
    x_row: tl.tensor,
    x_choice: tl.tensor,
    factors: tl.tensor,
    y: tl.tensor,
    num_rows: tl.tensor,
    depth: tl.tensor,
    group: tl.constexpr,
) -> None:
    rows, choice = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(2)
    across = tl.program_id(1) * group + tl.arange(0, group)[None, :]
    is_row, is_input = rows < num_rows, across < depth
    values = tl.load(x + rows * x_row + choice * x_choice + across, is_row & is_input, 0.0)
    if factors is not None:
        values = (values.to(tl.float32) * tl.load(factors + across, is_input, 0.0)).to(values.dtype)

    # An entry is negative if its row's and its column's numbers share an odd number of bits.
    shared = tl.arange(0, group)[:, None] & tl.arange(0, group)[None, :]
    for halving in tl.static_range(3):
        shared ^= shared >> (4 >> halving)
    signs = tl.where(shared & 1 == 1, -1.0, 1.0).to(values.dtype)
    rotated = multiply_add(values, signs, tl.zeros((ROWS, group), tl.float32)) * group**-0.5
    places = (rows * tl.num_programs(2) + choice) * tl.num_programs(1) * group + across
    tl.store(y + places, rotated.to(y.dtype.element_ty), is_row)
