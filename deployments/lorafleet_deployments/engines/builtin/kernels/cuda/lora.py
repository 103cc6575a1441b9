"""Segmented LoRA: each tile of rows reads its own adapter where that lies, at its true rank.

One kernel multiplies by A, and a second by B, adding that to the base's product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cuda.device import DEVICE, multiply_add, upload
from lorafleet_deployments.engines.builtin.kernels.interface import LoraWeights

ROWS, RANKS = tl.constexpr(16), tl.constexpr(16)  # of a tile: the least that tensor cores take
DEPTH, WIDTH = tl.constexpr(128), tl.constexpr(256)  # its inputs, and its outputs
MAX_SPLITS = 8  # of the inputs, or a decoding step's few tiles would leave most of a GPU idle
TILE_WORDS = tl.constexpr(3)  # its first row, its number of rows, and its adapter's `modules`
MODULE_WORDS = tl.constexpr(5)  # a rank, and the addresses of A, B, gain and bias; 0 for none
ALIGNMENT = tl.constexpr(16)  # bytes


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    storage: Tensor  # A as [rank, in] and B as [rank, out], in 16 bits; vectors in float32
    modules: Tensor  # [modules, MODULE_WORDS]
    rank: int  # the largest


@dataclass(frozen=True)
class Segments:
    """A step's rows that have an adapter, in tiles of one adapter each."""

    tiles: Tensor  # [tiles, TILE_WORDS]. One of no rows does nothing
    rank: int  # at least any adapter's, and one of a few values. 0 if there is no adapter


def pack_adapter(weights: Sequence[LoraWeights], dtype: torch.dtype) -> PackedAdapter:
    """Copy an adapter's tensors into one buffer on the device, with a table of their addresses."""
    parts, offsets, size = [], [], 0
    for a, b, gain, bias in weights:
        factors = [(a, dtype), (None if b is None else b.T, dtype)]
        for part, kind in [*factors, (gain, torch.float32), (bias, torch.float32)]:
            offsets.append(-1 if part is None else size)
            if part is not None:
                parts.append((part, kind, size, end := size + part.numel() * kind.itemsize))
                size = triton.cdiv(end, ALIGNMENT.value) * ALIGNMENT.value
    staged = torch.empty(size, dtype=torch.uint8)
    for part, kind, start, end in parts:
        staged[start:end].view(kind).view(part.shape).copy_(part)
    storage = staged.to(DEVICE)

    ranks = [0 if module.a is None else len(module.a) for module in weights]
    starts = torch.tensor(offsets).view(len(weights), -1)
    addresses = torch.where(starts < 0, 0, storage.data_ptr() + starts)
    modules = torch.column_stack([torch.tensor(ranks), addresses])
    return PackedAdapter(storage, modules.to(DEVICE), max(ranks))


def segment(adapters: Sequence[PackedAdapter | None]) -> Segments:
    """Cut each run of rows that share an adapter into tiles."""
    tiles, rank, end = [], 0, 0
    for adapter, run in groupby(adapters):
        first, end = end, end + len(list(run))
        if adapter:
            rank = max(rank, adapter.rank, RANKS.value)
            for row in range(first, end, ROWS.value):
                tiles.append((row, min(ROWS.value, end - row), adapter.modules.data_ptr()))
    return Segments(upload(tiles).view(-1, TILE_WORDS.value), rank and triton.next_power_of_2(rank))


def add_lora(x: Tensor, y: Tensor, module: int, segments: Segments) -> None:
    """Compute y = gain * y + B A x + bias, in place. Both are [rows, width]."""
    if not segments.rank:
        return
    (rows, depth), width, tiles, rank = x.shape, y.shape[1], segments.tiles, segments.rank
    splits = min(MAX_SPLITS, triton.cdiv(depth, DEPTH.value))
    # Each split has a sum of its own, since atomic ones would round differently from run to run.
    low = torch.empty(rows, splits, rank, dtype=torch.float32, device=DEVICE)
    grid = len(tiles), rank // RANKS.value, splits
    _shrink[grid](x, x.stride(0), depth, low, rank, tiles, module, splits)
    grid = len(tiles), triton.cdiv(width, WIDTH.value), 1
    _expand[grid](y, y.stride(0), width, low, rank, tiles, module, splits)


@triton.jit
def _tile(tiles: tl.tensor, module: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return this program's rows, which of them exist, its module's words, and whether any does."""
    tile = tiles + tl.program_id(0) * TILE_WORDS
    count = tl.load(tile + 1)
    words = tl.load(tile + 2).to(tl.pointer_type(tl.int64)) + module * MODULE_WORDS
    rows = tl.load(tile) + tl.arange(0, ROWS)[:, None]
    return rows, tl.arange(0, ROWS)[:, None] < count, words, count > 0


@triton.jit
def _matrix_at(word: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(word).to(tl.pointer_type(like.dtype.element_ty)), ALIGNMENT)


@triton.jit(do_not_specialize=["module"])
def _shrink(
    x: tl.tensor,
    x_stride: tl.tensor,
    depth: tl.tensor,
    low: tl.tensor,
    low_width: tl.tensor,
    tiles: tl.tensor,
    module: tl.tensor,
    splits: tl.constexpr,
) -> None:
    rows, is_row, words, has_rows = _tile(tiles, module)
    rank, split = tl.load(words, has_rows, 0), tl.program_id(2)
    if tl.program_id(1) * RANKS < rank:
        a, ranks = _matrix_at(words + 1, x), tl.program_id(1) * RANKS + tl.arange(0, RANKS)[None, :]
        total = tl.zeros((ROWS, RANKS), tl.float32)
        for start in range(split * DEPTH, depth, DEPTH * splits):
            across = start + tl.arange(0, DEPTH)[None, :]
            down = start + tl.arange(0, DEPTH)[:, None]
            inputs = tl.load(x + rows * x_stride + across, is_row & (across < depth), 0.0)
            factors = tl.load(a + ranks * depth + down, (ranks < rank) & (down < depth), 0.0)
            total = multiply_add(inputs, factors, total)
        tl.store(low + (rows * splits + split) * low_width + ranks, total, is_row)


@triton.jit(do_not_specialize=["module"])
def _expand(
    y: tl.tensor,
    y_stride: tl.tensor,
    width: tl.tensor,
    low: tl.tensor,
    low_width: tl.tensor,
    tiles: tl.tensor,
    module: tl.tensor,
    splits: tl.constexpr,
) -> None:
    rows, is_row, words, has_rows = _tile(tiles, module)
    rank = tl.load(words, has_rows, 0).to(tl.int32)
    gain, bias = tl.load(words + 3, has_rows, 0), tl.load(words + 4, has_rows, 0)
    if (rank | gain | bias) != 0:
        columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
        outputs, is_column = y + rows * y_stride + columns, columns < width
        total = tl.load(outputs, is_row & is_column, 0.0).to(tl.float32)
        if gain != 0:
            total *= tl.load(gain.to(tl.pointer_type(tl.float32)) + columns, is_column, 0.0)
        if bias != 0:
            total += tl.load(bias.to(tl.pointer_type(tl.float32)) + columns, is_column, 0.0)
        b = _matrix_at(words + 2, y)
        for start in range(0, rank, RANKS):
            across = start + tl.arange(0, RANKS)[None, :]
            down = start + tl.arange(0, RANKS)[:, None]
            inputs = tl.zeros((ROWS, RANKS), tl.float32)
            for split in tl.static_range(splits):
                sums = low + (rows * splits + split) * low_width + across
                inputs += tl.load(sums, is_row & (across < rank), 0.0)
            factors = tl.load(b + down * width + columns, (down < rank) & is_column, 0.0)
            total = multiply_add(inputs.to(factors.dtype), factors, total)
        tl.store(outputs, total.to(y.dtype.element_ty), is_row & is_column)
