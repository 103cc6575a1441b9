"""The ways in which a panel of weights is stored, each with its decoder for the inner loop."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from llvmlite import ir

from lorafleet_deployments.engines.builtin.kernels.cpu import simd
from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    HAS_FLOAT16,
    I8,
    I32,
    I64,
    LANES,
    VECTOR_REGISTERS,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.matmul import (
    PANEL,
    TILE_ROWS,
    Tile,
    WeightFormat,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.rounding import (
    GROUP,
    GROUP_BYTES,
    SCALE_AT,
    SUM_AT,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.simd import (
    BYTES,
    F32,
    FLOATS,
    VECTOR,
    WORDS,
    splat,
)
from lorafleet_deployments.models.quantized import RUN, BlockFormat

HALVES = range(2)  # of a panel: a vector each


@dataclass(frozen=True)
class FloatRows(WeightFormat):
    """Floats, with a row for each input and any stride between those."""

    dtype: str
    num_vectors: int = 2
    is_stacked: bool = False

    @property
    def block_bytes(self) -> int:
        return self.num_vectors * simd.size_of(simd.stored_floats(self.dtype))

    def multiply_step(self, tile: Tile, panel: Any, stride: Any, step: Any) -> None:
        builder, kind = tile.builder, simd.stored_floats(self.dtype)
        row, offsets = builder.add(panel, builder.mul(step, stride)), range(self.num_vectors)
        stored = [tile.read(row, simd.size_of(kind) * vector, kind) for vector in offsets]
        tile.add_products(0, [simd.widen(builder, each) for each in stored])


@dataclass(frozen=True)
class PairedBfloat16(WeightFormat):
    """Rows whose word i has column i in its low half, and LANES + i in its high half.

    Widening those takes half the instructions that `FloatRows` needs.
    """

    block_bytes = VECTOR

    def multiply_step(self, tile: Tile, panel: Any, stride: Any, step: Any) -> None:
        builder = tile.builder
        words = tile.read(builder.add(panel, builder.mul(step, stride)), 0, WORDS)
        low, high = (
            builder.shl(words, splat(WORDS, 16)),
            builder.and_(words, splat(WORDS, -(2**16))),
        )
        tile.add_products(0, [builder.bitcast(each, FLOATS) for each in (low, high)])


@dataclass(frozen=True)
class Quantized(WeightFormat):
    """Blocks of codes, which are widened to their exact weights. A step is one run."""

    blocks: BlockFormat

    step_inputs = RUN

    @cached_property
    def scale_dtype(self) -> str:
        dtype = self.blocks.scale_dtype
        return "float32" if dtype == "float16" and not HAS_FLOAT16 else dtype

    @cached_property
    def layout(self) -> np.dtype[np.void]:
        """A block of a panel. Each column's codes fill words of its own, from the lowest bit."""
        form, scale = self.blocks, "u4" if self.scale_dtype == "float32" else "u2"
        groups = RUN // form.group if form.group else 0
        run = [
            ("scale_multipliers", "i1", (groups, PANEL)),
            ("offset_multipliers", "i1", (groups * form.has_offsets, PANEL)),
            ("words", "u4", (form.bits, PANEL)),
        ]
        vectors = [
            ("scales", scale, (1, PANEL)),
            ("offsets", scale, (int(form.has_offsets), PANEL)),
        ]
        return np.dtype([*vectors, ("runs", run, (form.block // RUN,))])

    @property
    def block_bytes(self) -> int:
        return self.layout.itemsize

    @property
    def block_steps(self) -> int:  # type: ignore[override]
        return self.blocks.block // self.step_inputs

    @property
    def first_bits(self) -> list[int]:
        """Where each input's code starts in a run's words."""
        return [self.blocks.bits * index for index in range(RUN)]

    def multiply_step(self, tile: Tile, panel: Any, stride: Any, step: Any) -> None:
        builder, form, run_layout = tile.builder, self.blocks, self.layout["runs"].base
        count = I64(self.block_steps)
        index, rest = builder.udiv(step, count), builder.urem(step, count)
        block = builder.add(panel, builder.mul(index, I64(self.block_bytes)))
        run = builder.add(block, builder.mul(rest, I64(run_layout.itemsize)))
        run = builder.add(run, I64(_offset(self.layout, "runs")))

        def factors(name: str, group: int) -> list[Any]:
            """Return a group's scales or its offsets, with their multipliers applied."""
            values, kind = self._read_scales(tile, block, f"{name}s"), ir.VectorType(I8, LANES)
            for half in HALVES if form.group else ():
                at = _offset(run_layout, f"{name}_multipliers") + PANEL * group + LANES * half
                multipliers = builder.sitofp(tile.read(run, at, kind), FLOATS)
                values[half] = builder.fmul(values[half], multipliers)
            return values

        words: list[list[Any]] = [[], []]  # of each half, read as they are needed

        def code(half: int, first_bit: int) -> Any:
            """Return words whose lowest bits are a code."""
            word, shift = divmod(first_bit, 32)
            while 32 * len(words[half]) < first_bit + form.bits:
                at = _offset(run_layout, "words") + VECTOR * (2 * len(words[half]) + half)
                words[half].append(tile.read(run, at, WORDS))
            low = builder.lshr(words[half][word], splat(WORDS, shift))
            if shift + form.bits <= 32:
                return low
            return builder.or_(low, builder.shl(words[half][word + 1], splat(WORDS, 32 - shift)))

        for index, first_bit in enumerate(self.first_bits):
            if index % (form.group or RUN) == 0:
                group = index // (form.group or RUN)
                scales = factors("scale", group)
                offsets = factors("offset", group) if form.has_offsets else [None, None]
            codes = (code(half, first_bit) for half in HALVES)
            parts = zip(codes, scales, offsets, strict=True)
            tile.add_products(index, [self._widen(builder, *each) for each in parts])

    def _read_scales(self, tile: Tile, block: Any, field: str) -> list[Any]:
        kind, start = simd.stored_floats(self.scale_dtype), _offset(self.layout, field)
        stored = (tile.read(block, start + simd.size_of(kind) * half, kind) for half in HALVES)
        return [simd.widen(tile.builder, each) for each in stored]

    def _widen(self, builder: Any, words: Any, scale: Any, offset: Any) -> Any:
        form = self.blocks
        if form.levels:
            levels = simd.look_up_floats(builder, form.levels, words)
        else:
            codes = builder.and_(words, splat(WORDS, 2**form.bits - 1))
            levels = builder.sitofp(builder.sub(codes, splat(WORDS, form.zero_point)), FLOATS)
        if offset is None:
            return builder.fmul(levels, scale)
        return simd.multiply_add(builder, levels, scale, offset)


@dataclass(frozen=True)
class IntegerProducts(Quantized):
    """Blocks of rotated weights, which are multiplied as integers by a rounded x.

    They have 8 bits, or 4 with levels from -64 to 63. A step is one of `rounding`'s groups.
    """

    step_inputs, input_bytes = GROUP, GROUP_BYTES
    tile_rows = TILE_ROWS if VECTOR_REGISTERS == 32 else 4  # a dot product needs spare registers

    @property
    def first_bits(self) -> list[int]:
        """Four consecutive inputs have the same bits of a word's four bytes."""
        bits = self.blocks.bits
        return [(bits * i) // 32 * 32 + 8 * (i % 4) + bits * (i // 4) % 8 for i in range(RUN)]

    def multiply_step(self, tile: Tile, panel: Any, stride: Any, step: Any) -> None:
        builder, bits, is_narrow = tile.builder, self.blocks.bits, bool(self.blocks.levels)
        block, bias = builder.add(panel, builder.mul(step, stride)), simd.weight_bias(is_narrow)
        scales = self._read_scales(tile, block, "scales")
        # Each sum starts at minus what the weights' bias will add to it.
        x_sums = (simd.load(builder, row.inputs, SUM_AT, I32) for row in tile.rows)
        dots = [[simd.broadcast(builder, builder.mul(each, I32(-bias)))] * 2 for each in x_sums]

        for first in range(0, GROUP, 4):
            word, shift = divmod(bits * first, 32)
            if not shift:
                at = _offset(self.layout, "runs") + 2 * VECTOR * word
                words = [tile.read(block, at + VECTOR * half, WORDS) for half in HALVES]
            weights = [self._decode(builder, each, shift // 4, bias) for each in words]
            for row, sums in zip(tile.rows, dots, strict=True):
                four = simd.broadcast(builder, simd.load(builder, row.inputs, first, I32))
                x = builder.bitcast(four, BYTES)
                for half in HALVES:
                    sums[half] = simd.add_dots(builder, sums[half], weights[half], x, is_narrow)

        for row, sums in zip(tile.rows, dots, strict=True):
            x_scale = simd.broadcast(builder, simd.load(builder, row.inputs, SCALE_AT, F32))
            for dot, scale, total in zip(sums, scales, row.sums, strict=True):
                terms = builder.sitofp(dot, FLOATS), builder.fmul(scale, x_scale)
                builder.store(simd.multiply_add(builder, *terms, builder.load(total)), total)

    def _decode(self, builder: Any, words: Any, shift: int, bias: int) -> Any:
        """Return four inputs' weights as bytes, with the bias added."""
        if not (levels := self.blocks.levels):
            change = np.int8((bias - self.blocks.zero_point + 128) % 256 - 128)
            return builder.add(builder.bitcast(words, BYTES), splat(BYTES, int(change)))
        codes = builder.and_(builder.lshr(words, splat(WORDS, shift)), splat(WORDS, 0x0F0F0F0F))
        table = [int(level) + bias for level in levels]
        return simd.look_up_bytes(builder, table, builder.bitcast(codes, BYTES))


def _offset(layout: np.dtype[np.void], field: str) -> int:
    assert layout.fields
    return int(layout.fields[field][1])
