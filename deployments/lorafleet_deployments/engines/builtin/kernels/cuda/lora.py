"""Segmented LoRA: each tile of rows reads its own adapter where that lies, at its true rank.

For all the linear layers that share an input, one launch multiplies by A (shrink), and a second by
B (expand), adding that to the base's products.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cuda import device
from lorafleet_deployments.engines.builtin.kernels.cuda.device import (
    array_at,
    integer_at,
    multiply_add,
)
from lorafleet_deployments.engines.builtin.kernels.interface import LoraWeights

ROWS, RANKS = tl.constexpr(16), tl.constexpr(16)  # of a tile: the least that tensor cores take
DEPTH, WIDTH = tl.constexpr(128), tl.constexpr(256)  # its inputs, and its outputs
# A small step's few tiles would leave most of a GPU idle, so their inputs are split between
# programs. Each split has a sum of its own, since atomic ones round differently from run to run.
MAX_SPLITS, SPLIT_ROWS = tl.constexpr(8), 2048
MAX_LINEARS = tl.constexpr(8)  # in one launch
# About eight for each of an H100's processors. A prime, so that none gets only the low ranks.
NUM_PROGRAMS = 1051
ALIGNMENT = tl.constexpr(16)  # bytes

# The words of a step's header.
NUM_ROWS, MAX_RANK, NUM_SPLITS, SUMS, NUM_TILES, NUM_EXPERT_TILES = map(tl.constexpr, range(6))
TILES, EXPERT_TILES = map(tl.constexpr, range(6, 8))
# Of a tile.
FIRST_ROW, COUNT, ADAPTER, TILE_WORDS = map(tl.constexpr, range(4))
# Of a module in an adapter. Its tensors are given as bytes from the adapter's start, or 0 for none.
RANK, A, B, GAIN, BIAS, MODULE_WORDS = map(tl.constexpr, range(6))
# Of a block of one output's columns.
LINEAR, COLUMN, OFFSET, STRIDE, NUM_COLUMNS, BLOCK_WORDS = map(tl.constexpr, range(6))


class PackedAdapter(NamedTuple):
    # The modules' words. Then A as [rank, in] and B as [rank, out] in 16 bits, and float32 vectors.
    storage: Tensor
    rank: int  # the largest
    has_expert_lora: bool


@dataclass(frozen=True)
class Segments:
    """A step's rows that have an adapter, in tiles of one adapter each."""

    header: Tensor
    sums: Tensor | None  # scratch for x Aᵀ, which `header` points to. None if no row has an adapter


class Output(NamedTuple):
    """Where one linear layer's LoRA is added."""

    y: Tensor  # [rows, out]
    module: int


def pack_adapter(
    weights: Sequence[LoraWeights], dtype: torch.dtype, has_expert_lora: bool
) -> PackedAdapter:
    """Copy an adapter into one buffer on the host, which works wherever it is copied to."""
    modules = torch.zeros(len(weights), MODULE_WORDS.value, dtype=torch.int64)
    words, parts, size = modules.numpy(), [(modules, torch.int64, 0)], modules.nbytes
    placed: dict[int, int] = {}  # by identity, since the heads of latent attention share a factor
    for index, (a, b, gain, bias) in enumerate(weights):
        words[index, RANK.value] = 0 if a is None else len(a)
        factors = [(A, a, dtype), (B, b, dtype)]
        for word, part, kind in [
            *factors,
            (GAIN, gain, torch.float32),
            (BIAS, bias, torch.float32),
        ]:
            if part is not None and id(part) not in placed:
                placed[id(part)] = start = size + -size % ALIGNMENT.value
                parts.append((part.T if word is B else part, kind, start))
                size = start + part.numel() * kind.itemsize
            words[index, word.value] = placed.get(id(part), 0)
    storage = torch.empty(size, dtype=torch.uint8)
    for part, kind, start in parts:
        storage[start : start + part.numel() * kind.itemsize].view(kind).view(part.shape).copy_(
            part
        )
    return PackedAdapter(storage, int(words[:, RANK.value].max()), has_expert_lora)


def segment(adapters: Sequence[PackedAdapter | None]) -> Segments:
    """Cut each run of rows that share an adapter into tiles."""
    addresses = np.array([each.storage.data_ptr() if each else 0 for each in adapters], np.int64)
    tiles = _cut_tiles(addresses, ROWS.value)
    # Neighbouring rows choose different experts, so there a tile is one row.
    has_expert_lora = [each is not None and each.has_expert_lora for each in adapters]
    expert_tiles = _cut_tiles(addresses * has_expert_lora, 1) if any(has_expert_lora) else tiles[:0]

    rank = max([each.rank for each in adapters if each], default=0)
    rank += -rank % RANKS.value
    num_splits = min(max(SPLIT_ROWS // len(adapters), 1), MAX_SPLITS.value)
    shape = len(adapters), MAX_LINEARS.value, num_splits, rank
    sums = torch.empty(shape, dtype=torch.float32, device=device.DEVICE)
    counts = len(adapters), rank, num_splits, sums.data_ptr(), len(tiles), len(expert_tiles)
    header = device.upload_table(counts, [tiles, expert_tiles])
    return Segments(header, sums if len(tiles) else None)


def _cut_tiles(addresses: NDArray[np.int64], height: int) -> NDArray[np.int64]:
    rows = np.arange(len(addresses))
    run_starts = np.maximum.accumulate(rows * (addresses != addresses[rows - 1]))
    firsts = np.flatnonzero((rows - run_starts) % height == 0)
    counts = np.append(firsts[1:], len(rows)) - firsts
    return np.column_stack([firsts, counts, addresses[firsts]]).compress(addresses[firsts], axis=0)


def add_lora(
    x: Tensor, outputs: Sequence[Output], segments: Segments, expert_ids: Tensor | None = None
) -> None:
    """Compute y = gain * y + B A x + bias in place, for each output. x is [rows, outputs, in].

    `expert_ids` is [rows, outputs], and is added to the outputs' module indices.
    """
    if segments.sums is None:
        return
    for first in range(0, len(outputs), MAX_LINEARS.value):
        some = slice(first, first + MAX_LINEARS.value)
        ids = None if expert_ids is None else expert_ids[:, some]
        _launch(x[:, some], outputs[some], segments.header, ids)


def _launch(x: Tensor, outputs: Sequence[Output], header: Tensor, ids: Tensor | None) -> None:
    y, depth = outputs[0].y, x.shape[2]
    places = (
        ((o.data_ptr() - y.data_ptr()) // y.itemsize, o.stride(0), o.shape[1]) for o, _ in outputs
    )
    modules, blocks, unit = _lay_out(tuple(places), tuple(module for _, module in outputs))
    shared = header, modules, ids, 0 if ids is None else ids.stride(0), depth
    grid = device.grid(NUM_PROGRAMS)
    _shrink[grid](x, x.stride(0), x.stride(1), len(outputs), *shared, num_warps=2)
    _expand[grid](y, blocks, len(blocks), *shared, unit)


@cache  # a graph reads these tables for as long as it lives, and cannot upload them itself
def _lay_out(
    places: tuple[tuple[int, int, int], ...], modules: tuple[int, ...]
) -> tuple[Tensor, Tensor, int]:
    """Return tables of outputs' modules and blocks of columns, and the unit of the blocks' sizes.

    Each output's place is its offset from the first, its stride and its width. Counting those in
    units of 8, where they allow it, shows the compiler that it may move 16 bytes at a time.
    """
    unit = 1 if np.any(np.array(places) % 8) else 8
    blocks = [
        (linear, column // unit, offset // unit, stride // unit, width // unit)
        for linear, (offset, stride, width) in enumerate(places)
        for column in range(0, width, WIDTH.value)
    ]
    return device.upload(np.array(modules)), device.upload(np.array(blocks)), unit


@triton.jit
def _find_tiles(header: tl.tensor, expert_ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    tiles = array_at(header + (TILES if expert_ids is None else EXPERT_TILES))
    return tiles, integer_at(header + (NUM_TILES if expert_ids is None else NUM_EXPERT_TILES))


@triton.jit
def _find_module(
    tile: tl.tensor,
    linear: tl.tensor,
    modules: tl.tensor,
    expert_ids: tl.tensor,
    ids_stride: tl.tensor,
) -> tl.tensor:
    """Return the words of a linear layer's module in a tile's adapter."""
    module = tl.load(modules + linear)
    if expert_ids is not None:
        module += tl.load(expert_ids + tl.load(tile + FIRST_ROW) * ids_stride + linear)
    return array_at(tile + ADAPTER) + module * MODULE_WORDS


@triton.jit
def _find_tensor(tile: tl.tensor, word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    address = tl.load(tile + ADAPTER) + tl.load(word)
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), ALIGNMENT)


@triton.jit
def _find_sums(header: tl.tensor, depth: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the scratch, which is [rows, MAX_LINEARS, splits, rank], and its last two sizes."""
    sums = tl.multiple_of(tl.load(header + SUMS).to(tl.pointer_type(tl.float32)), ALIGNMENT)
    num_splits = tl.minimum(integer_at(header + NUM_SPLITS), tl.cdiv(depth, DEPTH))
    return sums, num_splits, tl.multiple_of(integer_at(header + MAX_RANK), RANKS)


@triton.jit(do_not_specialize=["num_linears", "ids_stride"])
def _shrink(
    x: tl.tensor,
    x_row: tl.tensor,
    x_linear: tl.tensor,
    num_linears: tl.tensor,
    header: tl.tensor,
    modules: tl.tensor,
    expert_ids: tl.tensor,
    ids_stride: tl.tensor,
    depth: tl.tensor,
) -> None:
    tiles, num_tiles = _find_tiles(header, expert_ids)
    sums, num_splits, max_rank = _find_sums(header, depth)
    share = tl.cdiv(depth, num_splits * DEPTH) * DEPTH
    per_linear = num_splits * (max_rank // RANKS)
    for work in range(tl.program_id(0), num_tiles * num_linears * per_linear, tl.num_programs(0)):
        split, first_rank = work % num_splits, work % per_linear // num_splits * RANKS
        linear = work // per_linear % num_linears
        tile = tiles + work // (per_linear * num_linears) * TILE_WORDS
        module = _find_module(tile, linear, modules, expert_ids, ids_stride)
        rank = integer_at(module + RANK)
        if first_rank < rank:
            rows = integer_at(tile + FIRST_ROW) + tl.arange(0, ROWS)[:, None]
            is_row = tl.arange(0, ROWS)[:, None] < integer_at(tile + COUNT)
            ranks = first_rank + tl.arange(0, RANKS)[None, :]
            inputs = x + rows * x_row + linear * x_linear
            a = _find_tensor(tile, module + A, x.dtype.element_ty) + ranks * depth
            total = tl.zeros((ROWS, RANKS), tl.float32)
            for start in range(split * share, tl.minimum(split * share + share, depth), DEPTH):
                across = start + tl.arange(0, DEPTH)[None, :]
                down = start + tl.arange(0, DEPTH)[:, None]
                values = tl.load(inputs + across, is_row & (across < depth), 0.0)
                factors = tl.load(a + down, (ranks < rank) & (down < depth), 0.0)
                total = multiply_add(values, factors, total)
            places = ((rows * MAX_LINEARS + linear) * num_splits + split) * max_rank + ranks
            tl.store(sums + places, total, is_row)


@triton.jit(do_not_specialize=["num_blocks", "ids_stride"])
def _expand(
    y: tl.tensor,
    blocks: tl.tensor,
    num_blocks: tl.tensor,
    header: tl.tensor,
    modules: tl.tensor,
    expert_ids: tl.tensor,
    ids_stride: tl.tensor,
    depth: tl.tensor,
    unit: tl.constexpr,
) -> None:
    tiles, num_tiles = _find_tiles(header, expert_ids)
    sums, num_splits, max_rank = _find_sums(header, depth)
    for work in range(tl.program_id(0), num_tiles * num_blocks, tl.num_programs(0)):
        tile, block = (
            tiles + work // num_blocks * TILE_WORDS,
            blocks + work % num_blocks * BLOCK_WORDS,
        )
        linear = integer_at(block + LINEAR)
        module = _find_module(tile, linear, modules, expert_ids, ids_stride)
        rank = integer_at(module + RANK)
        has_gain, has_bias = tl.load(module + GAIN) != 0, tl.load(module + BIAS) != 0
        if (rank > 0) | has_gain | has_bias:
            rows = integer_at(tile + FIRST_ROW) + tl.arange(0, ROWS)[:, None]
            is_row = tl.arange(0, ROWS)[:, None] < integer_at(tile + COUNT)
            width = integer_at(block + NUM_COLUMNS) * unit
            columns = integer_at(block + COLUMN) * unit + tl.arange(0, WIDTH)[None, :]
            is_column = columns < width
            outputs = (
                y + (tl.load(block + OFFSET) + rows * tl.load(block + STRIDE)) * unit + columns
            )
            total = tl.load(outputs, is_row & is_column, 0.0).to(tl.float32)
            if has_gain:
                total *= tl.load(_find_tensor(tile, module + GAIN, tl.float32) + columns, is_column)
            if has_bias:
                total += tl.load(_find_tensor(tile, module + BIAS, tl.float32) + columns, is_column)

            b = _find_tensor(tile, module + B, y.dtype.element_ty) + columns
            splits = tl.arange(0, MAX_SPLITS)[:, None, None]
            row_sums = sums + ((rows * MAX_LINEARS + linear) * num_splits + splits) * max_rank
            for start in range(0, rank, RANKS):
                across = start + tl.arange(0, RANKS)[None, :]
                down = start + tl.arange(0, RANKS)[:, None]
                values = tl.sum(tl.load(row_sums + across, is_row & (splits < num_splits), 0.0), 0)
                factors = tl.load(b + down * width, (down < rank) & is_column, 0.0)
                total = multiply_add(values.to(factors.dtype), factors, total)
            tl.store(outputs, total.to(y.dtype.element_ty), is_row & is_column)
