"""Products and look-ups with quantized weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cuda import device
from lorafleet_deployments.engines.builtin.kernels.cuda.device import multiply_add
from lorafleet_deployments.engines.builtin.kernels.cuda.panels import (
    PANEL,
    TILE_DEPTH,
    Panels,
    find_panel,
    widen,
)

TILE_HEIGHTS = 16, 64, 128  # rows of activations
# With more, each weight would be widened so often that it is quicker to do it once, for cuBLAS.
MAX_FUSED_ROWS = 256
SLAB_VALUES = 2**26  # widened at once
# About two for each of an H100's processors. A product with fewer tiles has its inputs split. Each
# split has a sum of its own, since atomic ones round differently from run to run.
MIN_PROGRAMS, MAX_SPLITS = 256, tl.constexpr(16)
OPTIONS = {"num_warps": 8}  # each takes 16 of a panel's rows
SUM_BLOCK, LOOK_UP_ROWS = tl.constexpr(256), tl.constexpr(32)


def multiply(x: Tensor, weight: Panels, y: Tensor) -> None:
    """Compute y = x Wᵀ."""
    if len(x) > MAX_FUSED_ROWS:
        _multiply_by_slabs(x, weight, y)
    else:
        height = next((each for each in TILE_HEIGHTS if len(x) <= each), TILE_HEIGHTS[-1])
        _multiply_fused(x, weight, y, height)


def compile_products(weight: Panels, dtype: torch.dtype) -> None:
    """Compile all that `multiply` may need for contiguous rows, by launching it on none."""
    x, y = (torch.empty(0, n, dtype=dtype, device=device.DEVICE) for n in weight.shape[::-1])
    for height in TILE_HEIGHTS:
        _multiply_fused(x, weight, y, height)
    _widen_rows(weight, None, 0, x)


def embed(ids: Tensor, weight: Panels, dtype: torch.dtype) -> Tensor:
    """Return those rows of W."""
    y = torch.empty(ids.numel(), weight.shape[1], dtype=dtype, device=device.DEVICE)
    _widen_rows(weight, ids.contiguous(), 0, y)
    return y.view(*ids.shape, weight.shape[1])


def _multiply_fused(x: Tensor, weight: Panels, y: Tensor, height: int) -> None:
    (rows, width), (num_panels, num_tiles, _) = y.shape, weight.words.shape
    num_blocks = triton.cdiv(rows, height)
    wanted = min(triton.cdiv(MIN_PROGRAMS, max(num_blocks * num_panels, 1)), MAX_SPLITS.value)
    share = triton.cdiv(num_tiles, wanted)  # tiles in a split
    num_splits = triton.cdiv(num_tiles, share)
    shape = num_splits if num_splits > 1 else 0, rows, width
    sums = torch.empty(shape, dtype=torch.float32, device=device.DEVICE)
    _quantized_product[num_blocks, num_panels, num_splits](
        *(x, x.stride(0), y, y.stride(0), sums, rows, width, share),
        *(weight.words, weight.layout, weight.shape[1], height),
        **OPTIONS,
    )
    if num_splits > 1:
        grid = rows, triton.cdiv(width, SUM_BLOCK.value)
        _add_splits[grid](sums, y, y.stride(0), width, num_splits)


def _multiply_by_slabs(x: Tensor, weight: Panels, y: Tensor) -> None:
    width, depth = weight.shape
    size = max(SLAB_VALUES // depth // PANEL.value, 1) * PANEL.value
    slab = x.new_empty(min(size, width), depth)
    for first in range(0, width, size):
        _widen_rows(weight, None, first, part := slab[: width - first])
        torch.mm(x, part.T, out=y[:, first : first + size])


def _widen_rows(weight: Panels, ids: Tensor | None, first: int, y: Tensor) -> None:
    """Fill y with the rows that `ids` names, or else with those from the first on."""
    grid = triton.cdiv(len(y), LOOK_UP_ROWS.value), weight.words.shape[1]
    _look_up[grid](ids, first, y, len(y), weight.words, weight.layout, weight.shape[1])


@triton.jit
def multiply_panel(
    inputs: tl.tensor,
    is_row: tl.tensor,
    panel: tl.tensor,
    layout: tl.constexpr,
    depth: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
) -> tl.tensor:
    """Return [rows, PANEL]: the rows that a column of pointers starts, times a panel.

    It takes the inputs from `start`, where a tile begins, up to `end`.
    """
    # The weights are on the left, which is the operand that an H100 can take from registers.
    total = tl.zeros((PANEL, inputs.shape[0]), tl.float32)
    for tile in range(start // TILE_DEPTH, tl.cdiv(tl.minimum(end, depth), TILE_DEPTH)):
        across = tile * TILE_DEPTH + tl.arange(0, TILE_DEPTH)[None, :]
        values = tl.load(inputs + across, is_row & (across < depth), 0.0)
        weights = widen(panel, tl.arange(0, PANEL)[:, None], tile, layout)
        total = multiply_add(weights.to(values.dtype), tl.trans(values), total)
    return tl.trans(total)


@triton.jit(do_not_specialize=["num_rows", "share"])
def _quantized_product(
    x: tl.tensor,
    x_row: tl.tensor,
    y: tl.tensor,
    y_row: tl.tensor,
    sums: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    share: tl.tensor,
    words: tl.tensor,
    layout: tl.constexpr,
    depth: tl.tensor,
    height: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    panel = find_panel(words, layout, depth, tl.program_id(1))
    split, is_row = tl.program_id(2), rows < num_rows
    start, end = split * share * TILE_DEPTH, (split + 1) * share * TILE_DEPTH
    total = multiply_panel(x + rows * x_row, is_row, panel, layout, depth, start, end)
    columns = tl.program_id(1) * PANEL + tl.arange(0, PANEL)[None, :]
    is_output = is_row & (columns < width)
    if tl.num_programs(2) == 1:
        tl.store(y + rows * y_row + columns, total.to(y.dtype.element_ty), is_output)
    else:
        tl.store(sums + (rows * tl.num_programs(2) + split) * width + columns, total, is_output)


@triton.jit(do_not_specialize=["num_splits"])
def _add_splits(
    sums: tl.tensor, y: tl.tensor, y_row: tl.tensor, width: tl.tensor, num_splits: tl.tensor
) -> None:
    row, splits = tl.program_id(0), tl.arange(0, MAX_SPLITS)[:, None]
    columns = tl.program_id(1) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    places = (row * num_splits + splits) * width + columns
    total = tl.sum(tl.load(sums + places, (splits < num_splits) & (columns < width), 0.0), 0)
    tl.store(y + row * y_row + columns, total.to(y.dtype.element_ty), columns < width)


@triton.jit(do_not_specialize=["first", "count"])
def _look_up(
    ids: tl.tensor,
    first: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    words: tl.tensor,
    layout: tl.constexpr,
    depth: tl.tensor,
) -> None:
    places = tl.program_id(0) * LOOK_UP_ROWS + tl.arange(0, LOOK_UP_ROWS)[:, None]
    rows = first + places if ids is None else tl.load(ids + places, places < count, 0).to(tl.int32)
    panels = find_panel(words, layout, depth, rows // PANEL)
    weights = widen(panels, rows % PANEL, tl.program_id(1), layout)
    across = tl.program_id(1) * TILE_DEPTH + tl.arange(0, TILE_DEPTH)[None, :]
    is_output = (places < count) & (across < depth)
    tl.store(y + places * depth + across, weights.to(y.dtype.element_ty), is_output)
