"""A base's weights, laid out in the order that the inner loop reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    FLOAT,
    HAS_FLOAT16,
    LANES,
    bytes_at,
    entry_point,
    integers_at,
    stack_floats,
    unpack,
    words_at,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.formats import (
    FloatRows,
    IntegerProducts,
    PairedBfloat16,
    Quantized,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.matmul import (
    PANEL,
    WeightFormat,
    kernel_for,
    multiply,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.rounding import GROUP_BYTES, round_identity
from lorafleet_deployments.engines.builtin.kernels.cpu.rowwise import copy
from lorafleet_deployments.models.quantized import RUN, Blocks, QuantizedWeight

FLOAT_FORMATS: dict[torch.dtype, WeightFormat] = {
    torch.bfloat16: PairedBfloat16(),
    **({torch.float16: FloatRows("float16")} if HAS_FLOAT16 else {}),
    torch.float32: FloatRows("float32"),
}
KERNELS = [*map(kernel_for, FLOAT_FORMATS.values())]  # now, since any adapter may bring a weight
WEIGHT_WORDS = 6

Allocate = Callable[[int], Tensor]  # takes a number of bytes


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A matrix, or experts' matrices one after another, each in whole panels."""

    panels: Tensor  # [panels, ...]
    format: WeightFormat
    num_inputs: int
    num_outputs: int  # of each expert
    input_factors: Tensor | None = None  # if it takes rounded inputs: for `round_row`

    @property
    def num_panels(self) -> int:
        return -(-self.num_outputs // PANEL)

    @cached_property
    def words(self) -> tuple[int, ...]:
        """For kernels: its address, a panel's bytes and steps, a step's bytes, and its loop."""
        form = self.format
        steps = -(-self.num_inputs // form.step_inputs), -(-form.block_bytes // form.block_steps)
        place = self.panels.data_ptr(), self.panels[0].nbytes
        return *place, *steps, kernel_for(form), form.tile_rows


def pack_floats(weight: Tensor, allocate: Allocate) -> PackedWeight:
    """Copy [..., out, in] into panels of columns, in the narrowest dtype that loses nothing."""
    *_, num_outputs, num_inputs = weight.shape
    source = _narrowest(weight)
    if padding := -num_outputs % PANEL:
        source = torch.nn.functional.pad(source, (0, 0, 0, padding))
    source = source.unflatten(-2, (-1, PANEL)).mT
    if source.dtype == torch.bfloat16:
        source = source.unflatten(-1, (2, LANES)).mT
    panels = allocate(source.nbytes).view(source.dtype)
    panels.view(source.shape).copy_(source)
    form = FLOAT_FORMATS[source.dtype]
    return PackedWeight(panels.view(-1, num_inputs, PANEL), form, num_inputs, num_outputs)


def _narrowest(weight: Tensor) -> Tensor:
    if weight.dtype in (halves := list(FLOAT_FORMATS)[:-1]):
        return weight
    for dtype in halves:
        narrowed = weight.to(dtype)
        if torch.equal(narrowed.float(), weight.float()):
            return narrowed
    return weight.float()


def pack_blocks(
    weight: QuantizedWeight, form: Quantized, num_inputs: int, allocate: Allocate, threads: int
) -> PackedWeight:
    """Copy a quantized weight into panels of blocks. Its last inputs may be padding."""
    *experts, num_outputs, depth = weight.shape
    shape = prod(experts), -(-num_outputs // PANEL), depth // form.blocks.block
    memory = allocate(prod(shape) * form.block_bytes)
    panels = memory.numpy().view(form.layout).reshape(shape)

    def fill(expert: int, first: int, blocks: Blocks) -> None:
        _fill_panels(panels[expert, first:][: -(-len(blocks.codes) // PANEL)], blocks, form)

    weight.read_panels(PANEL, threads, fill)
    return PackedWeight(memory.view(shape[0] * shape[1], -1), form, num_inputs, num_outputs)


def _fill_panels(panels: NDArray[np.void], blocks: Blocks, form: Quantized) -> None:
    def fill(field: NDArray[Any], rows: NDArray[Any] | None) -> None:
        """Write [rows, values] to [panels, ..., PANEL]."""
        if rows is not None:
            padded = np.pad(rows, ((0, -len(rows) % PANEL), (0, 0)))
            field[...] = np.moveaxis(padded.reshape(len(field), PANEL, *field.shape[1:-1]), 1, -1)

    for name, values in (("scales", blocks.scales), ("offsets", blocks.offsets)):
        if values is not None:
            stored = torch.tensor(values).to(getattr(torch, form.scale_dtype)).contiguous()
            fill(panels[name], stored.view(torch.uint8).numpy().view(panels[name].dtype))
    runs, codes = panels["runs"], np.ascontiguousarray(blocks.codes)
    fill(runs["scale_multipliers"], blocks.scale_multipliers)
    fill(runs["offset_multipliers"], blocks.offset_multipliers)
    bits, first_bits = form.blocks.bits, np.array(form.first_bits, np.int64)
    words = np.empty((len(codes), codes.shape[1] // RUN * bits), np.uint32)
    _pack_runs(
        codes.ctypes.data, codes.size // RUN, first_bits.ctypes.data, bits, words.ctypes.data
    )
    fill(runs["words"], words)


@entry_point
def _pack_runs(codes: int, num_runs: int, first_bits: int, bits: int, words: int) -> None:
    """Write each run's codes to `bits` words. Their first words must be in order."""
    for run in range(num_runs):
        values, into = bytes_at(codes + RUN * run), words_at(words + 4 * bits * run)
        word, pending = 0, 0
        for index in range(RUN):
            first_bit = integers_at(first_bits)[index]
            if first_bit >= 32 * (word + 1):
                into[word], word, pending = pending, word + 1, pending >> 32
            pending |= values[index] << (first_bit & 31)
        into[word] = pending


def unpack_rows(weight: PackedWeight, ids: Tensor) -> Tensor:
    """Return rows of a weight that has no input scales, in float32.

    It multiplies each of a row's blocks by an identity matrix, and so needs no second decoder.
    """
    form, wanted = weight.format, np.ascontiguousarray(ids.numpy(), np.int64)
    if wanted.size and not 0 <= wanted.min() <= wanted.max() < weight.num_outputs:
        raise IndexError(f"A weight of {weight.num_outputs} rows lacks one that was asked for.")
    identity = _identity(form)
    y = np.empty((*ids.shape, weight.num_inputs), np.float32)
    blocks = identity.ctypes.data, identity.strides[0], len(identity), form.block_steps
    table = np.array([*weight.words, *blocks, form.block_bytes, weight.num_inputs], np.int64)
    _unpack_rows(table.ctypes.data, wanted.ctypes.data, wanted.size, y.ctypes.data)
    return torch.from_numpy(y)


@cache
def _identity(form: WeightFormat) -> NDArray[Any]:
    """Return the identity matrix of one block, as the format takes its inputs."""
    size = form.step_inputs * form.block_steps
    identity = np.eye(size, dtype=np.float32)
    if not isinstance(form, IntegerProducts):
        return identity
    ones, rounded = np.ones(size, np.float32), np.empty((size, GROUP_BYTES), np.uint8)
    round_identity(identity.ctypes.data, ones.ctypes.data, rounded.ctypes.data)
    return rounded


@entry_point
def _unpack_rows(table: int, ids: int, count: int, y: int) -> None:
    weight, panel_bytes, _, step_bytes, kernel, _ = unpack(integers_at(table), 0, WEIGHT_WORDS)
    x, x_stride, size, steps, block_bytes, width = unpack(integers_at(table), WEIGHT_WORDS, 6)
    columns, stride = stack_floats(size * PANEL), FLOAT * PANEL
    for index in range(count):
        panel, column = divmod(integers_at(ids)[index], PANEL)
        for first in range(0, width, size):
            w = weight + panel * panel_bytes + first // size * block_bytes
            inputs = size, x, x_stride, w, step_bytes, steps
            multiply(kernel, inputs, (columns, stride, 0), (w, 0, w, 0))
            row = y + FLOAT * (width * index + first)
            copy(columns + FLOAT * column, stride, row, FLOAT, min(size, width - first))
