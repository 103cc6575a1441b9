"""Quantized weights as a GPU holds them, and the one decoder that widens them in registers.

A matrix is cut into panels of rows, and a panel into tiles. A tile is one run of memory, in fields
of [PANEL, words]: its codes in planes of 8, 4, 2 or 1 bits, its scales, and any multipliers.

The decoder makes its values from loads and constants alone, by elementwise operations and views.
Only then does Triton compute them in the registers that tensor cores read. Anything else, even a
range of shifts or a table in memory, sends every weight through shared memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cuda.device import IS_INTERPRETED
from lorafleet_deployments.models.quantized import BlockFormat, Blocks, QuantizedWeight

PANEL, TILE_DEPTH = tl.constexpr(128), tl.constexpr(128)  # a tile's outputs, and its inputs
# Tensor cores take a row from four threads, which have a pair of inputs each in turn. A tile's
# codes are stored by thread, so that no thread loads a word that has another's.
THREADS = tl.constexpr(4)
WORD_BITS = tl.constexpr(32)


@dataclass(frozen=True)
class Field:
    """A tile's values of one kind."""

    start: int  # words into the tile
    bits: int  # of a value
    words: int  # in each row


@dataclass(frozen=True)
class Layout:
    """All that the decoder is compiled for. An offset follows its scale, in both fields."""

    format: BlockFormat
    scale_dtype: str
    planes: tuple[Field, ...]  # from the lowest bits
    scales: Field
    multipliers: Field | None
    tile_words: int
    look_up: str | None  # PTX that turns a code into its level


class Panels(NamedTuple):
    """A packed `QuantizedWeight`. Each expert starts a panel, and padding has a scale of 0."""

    words: Tensor  # [panels, tiles, words]
    layout: Layout
    shape: tuple[int, ...]


def pack(weight: QuantizedWeight, threads: int) -> Panels:
    """Lay a weight out on the host, a chunk at a time."""
    (*experts, width, depth), layout = weight.shape, _lay_out(weight.format)
    num_panels, num_tiles = triton.cdiv(width, PANEL.value), triton.cdiv(depth, TILE_DEPTH.value)
    words = np.empty((prod(experts), num_panels, num_tiles, layout.tile_words), np.int32)

    def fill(expert: int, first: int, blocks: Blocks) -> None:
        for field, values in _field_values(layout, blocks):
            _write(words[expert, first:], field, values)

    weight.read_panels(PANEL.value, threads, fill)
    return Panels(torch.from_numpy(words).flatten(0, 1), layout, weight.shape)


def _lay_out(form: BlockFormat) -> Layout:
    size, depth, kinds = 0, TILE_DEPTH.value, 1 + form.has_offsets

    def place(bits: int, count: int) -> Field:
        nonlocal size
        field = Field(size, bits, bits * count // WORD_BITS.value)
        size += PANEL.value * field.words
        return field

    planes = tuple(place(bits, depth) for bits in (8, 4, 2, 1) if form.bits & bits)
    num_scales = kinds * depth // gcd(form.block, depth)  # a block that crosses tiles is repeated
    dtype = form.scale_dtype if num_scales > 1 else "float32"  # so that it fills a word
    scales = place(8 * getattr(torch, dtype).itemsize, num_scales)
    multipliers = place(8, kinds * depth // form.group) if form.group else None
    look_up = _shuffle_from(form.levels) if form.levels else None
    return Layout(form, dtype, planes, scales, multipliers, size, look_up)


def _shuffle_from(levels: tuple[float, ...]) -> str:
    """Return PTX in which a warp's nth thread holds level n, and each asks the one that it needs.

    Only a word's lowest five bits count. The assembler merges all codes' choices of level.
    """
    choices = "".join(
        f"setp.eq.u32 is_own, lane, {code}; selp.b32 level, {level:#x}, level, is_own;"
        for code, level in enumerate(np.array(levels, np.float32).view(np.uint32))
    )
    return (
        "{ .reg .b32 lane, level; .reg .pred is_own; mov.u32 lane, %laneid; mov.b32 level, 0;"
        f"{choices} shfl.sync.idx.b32 $0, level, $1, 31, -1; }}"
    )


def _field_values(layout: Layout, blocks: Blocks) -> Iterator[tuple[Field, NDArray[np.uint8]]]:
    """Yield each field's rows, as bytes."""
    depth, block = TILE_DEPTH.value, layout.format.block
    pairs = _pad(blocks.codes, depth).view(np.uint16)
    by_thread = pairs.reshape(-1, depth // 2 // THREADS.value, THREADS.value).swapaxes(1, 2)
    codes = np.ascontiguousarray(by_thread).view(np.uint8).reshape(len(pairs), -1)
    for plane in layout.planes:
        words, bits = (codes & (2**plane.bits - 1)).view(np.uint32), plane.bits
        while bits < 8:  # a plane's bytes are filled from the next words' bytes
            words, bits = words[:, ::2] | words[:, 1::2] << bits, 2 * bits
        yield plane, words.view(np.uint8)
        codes >>= plane.bits

    scales = _paired(blocks.scales, blocks.offsets).repeat(block // gcd(block, depth), 1)
    stored = torch.from_numpy(scales).flatten(1).to(getattr(torch, layout.scale_dtype))
    yield layout.scales, stored.view(torch.uint8).numpy()
    if layout.multipliers:
        multipliers = _paired(blocks.scale_multipliers, blocks.offset_multipliers)
        yield layout.multipliers, multipliers.reshape(len(pairs), -1).view(np.uint8)


def _paired(*parts: NDArray[Any] | None) -> NDArray[Any]:
    return np.stack([part for part in parts if part is not None], 2)


def _pad(rows: NDArray[np.uint8], width: int, height: int = 1) -> NDArray[np.uint8]:
    """Return a contiguous copy with zeros up to multiples of these sizes."""
    count, size = rows.shape
    padded = np.zeros((count + -count % height, size + -size % width), np.uint8)
    padded[:count, :size] = rows
    return padded


def _write(panels: NDArray[np.int32], field: Field, values: NDArray[np.uint8]) -> None:
    """Fill a field in as many panels as these rows need."""
    words = _pad(values, field.words * panels.itemsize, PANEL.value).view(np.int32)
    tiles = words.reshape(-1, PANEL.value, panels.shape[1], field.words).swapaxes(1, 2)
    places = slice(field.start, field.start + PANEL.value * field.words)
    panels[: len(tiles), :, places] = tiles.reshape(*tiles.shape[:2], -1)


@triton.jit
def find_panel(
    words: tl.tensor, layout: tl.constexpr, depth: tl.tensor, panel: tl.tensor
) -> tl.tensor:
    return words + panel.to(tl.int64) * tl.cdiv(depth, TILE_DEPTH) * layout.tile_words


@triton.jit
def widen(panel: tl.tensor, rows: tl.tensor, number: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """Return some rows of a panel's tile with that number, as [rows, TILE_DEPTH] in float32.

    `rows` is a column. `panel` may be one too.
    """
    tile = panel + number * layout.tile_words
    by_thread = _spread(_read_codes(tile, rows, layout, 0, 0), WORD_BITS, 8)
    pairs = tl.reshape(by_thread, (rows.shape[0], THREADS, TILE_DEPTH // 2 // THREADS, 2))
    levels = _levels_of(tl.reshape(tl.permute(pairs, (0, 2, 1, 3)), by_thread.shape), layout)
    scales, offsets = _for_each_input(_read_scales(tile, rows, layout), layout)
    if layout.multipliers is not None:
        of_scales, of_offsets = _for_each_input(_read_multipliers(tile, rows, layout), layout)
        scales, offsets = scales * of_scales, offsets * of_offsets
    return levels * scales + offsets if layout.format.has_offsets else levels * scales


@triton.jit
def _read(tile: tl.tensor, rows: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(tile + field.start + rows * field.words + tl.arange(0, field.words)[None, :])


@triton.jit
def _spread(words: tl.tensor, bits: tl.constexpr, part: tl.constexpr) -> tl.tensor:
    """Give each part of so many bits a word of its own, whose lowest bits it is."""
    if bits > part:
        words = _spread(tl.interleave(words, words >> bits // 2), bits // 2, part)
    return words


@triton.jit
def _read_codes(
    tile: tl.tensor, rows: tl.tensor, layout: tl.constexpr, plane: tl.constexpr, done: tl.constexpr
) -> tl.tensor:
    """Return four codes to a word, with their bits from this plane on. So many lie below it."""
    field: tl.constexpr = layout.planes[plane]
    codes = _spread(_read(tile, rows, field), 8, field.bits)
    if field.bits < 8:
        codes = (codes & (2**field.bits - 1) * 0x01010101) << done
    if done + field.bits < layout.format.bits:
        codes |= _read_codes(tile, rows, layout, plane + 1, done + field.bits)
    return codes


@triton.jit
def _read_scales(tile: tl.tensor, rows: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    field: tl.constexpr = layout.scales
    bits = _spread(_read(tile, rows, field), WORD_BITS, field.bits)
    if layout.scale_dtype == "float16":
        scales = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:  # bfloat16 is the upper half of float32
        scales = (bits << (WORD_BITS - field.bits)).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def _read_multipliers(tile: tl.tensor, rows: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    field: tl.constexpr = layout.multipliers
    return _spread(_read(tile, rows, field), WORD_BITS, field.bits).to(tl.int8).to(tl.float32)


@triton.jit
def _for_each_input(values: tl.tensor, layout: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the scales' values and the offsets'. If there are no offsets, the two are the same."""
    if layout.format.has_offsets:
        first, second = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
    else:
        first, second = values, values
    return _repeat(first), _repeat(second)


@triton.jit
def _repeat(values: tl.tensor) -> tl.tensor:
    repeated = tl.broadcast_to(
        values[:, :, None], (values.shape[0], values.shape[1], TILE_DEPTH // values.shape[1])
    )
    return tl.reshape(repeated, (values.shape[0], TILE_DEPTH))


@triton.jit
def _levels_of(codes: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """Return the level of each word's lowest byte."""
    if layout.look_up is None:
        # The code becomes the last digits of 2**23, which is quicker than a conversion.
        raised = (codes & 255 | 0x4B000000).to(tl.float32, bitcast=True)
        levels = raised - (2.0**23 + layout.format.zero_point)
    elif IS_INTERPRETED:  # it runs no assembly
        levels = tl.zeros(codes.shape, tl.float32)
        for code in tl.static_range(2**layout.format.bits):
            levels = tl.where(codes & 31 == code, layout.format.levels[code], levels)
    else:
        levels = tl.inline_asm_elementwise(layout.look_up, "=r,r", [codes], tl.float32, True, 1)
    return levels
