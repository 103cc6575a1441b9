"""Quantized weights, in one form that describes every checkpoint's blocks without loss.

Each checkpoint's reader unpacks its bits into this form, and each device's kernels pack it again
in the order that they read it. So a kernel needs no code for any one checkpoint's format.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorafleet_store.tensors.module_update import Floats

RUN = 32  # codes. So many fill whole 32-bit words, whatever their width
CHUNK_VALUES = 2**22  # unpacked at once


@dataclass(frozen=True)
class BlockFormat:
    """How a row's weights follow from its codes.

    weight = (scale * scale multiplier) * level of the code + (offset * offset multiplier)
    """

    bits: int  # of a code, at most 8
    block: int  # consecutive inputs that share a scale and an offset: a multiple of RUN
    scale_dtype: Literal["float16", "bfloat16", "float32"]  # holds scales and offsets exactly
    levels: tuple[float, ...] | None = None  # of 4-bit codes. None: the code less `zero_point`
    zero_point: int = 0
    has_offsets: bool = False
    group: int = 0  # inputs that share multipliers, 16 or 32. 0: there are none


class Blocks(NamedTuple):
    """Some rows of a quantized weight, unpacked. What their format lacks is None."""

    codes: NDArray[np.uint8]  # [rows, in]
    scales: Floats  # [rows, in / block]
    offsets: Floats | None = None
    scale_multipliers: NDArray[np.int8] | None = None  # [rows, in / group]
    offset_multipliers: NDArray[np.int8] | None = None


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix, or a stack of experts' matrices, that is unpacked a few rows at a time."""

    format: BlockFormat
    shape: tuple[int, ...]  # [out, in] or [experts, out, in], where `in` is whole blocks
    read: Callable[[int, int], Blocks]  # from one row up to another. Experts' rows are end to end

    @property
    def num_rows(self) -> int:
        return prod(self.shape[:-1])

    def read_panels(
        self, height: int, threads: int, take: Callable[[int, int, Blocks], None]
    ) -> None:
        """Give `take` each chunk's expert, first panel and blocks, from that many threads.

        A panel is `height` rows, except for each expert's last.
        """
        *experts, width, depth = self.shape
        size = max(1, CHUNK_VALUES // (depth * height * threads)) * height

        def read(place: tuple[int, int]) -> None:
            expert, first = place
            start, end = expert * width + first, expert * width + min(first + size, width)
            take(expert, first // height, self.read(start, end))

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, product(range(prod(experts)), range(0, width, size))))

    def dequantize(self, rows: range | None = None) -> Floats:
        """Return the whole weight in its shape, or these rows of it as [rows, in]."""
        wanted = range(self.num_rows) if rows is None else rows
        values = np.empty((len(wanted), self.shape[-1]), np.float32)
        size = max(1, CHUNK_VALUES // self.shape[-1])
        for first in wanted[::size]:
            blocks = self.read(first, min(first + size, wanted.stop))
            values[first - wanted.start :][: len(blocks.codes)] = _widen(self.format, blocks)
        return values.reshape(self.shape) if rows is None else values


def _widen(form: BlockFormat, blocks: Blocks) -> Floats:
    def for_each_input(values: Floats, multipliers: NDArray[np.int8] | None) -> Floats:
        spread = values.repeat(form.block, 1)
        return spread if multipliers is None else spread * multipliers.repeat(form.group, 1)

    levels = np.array(form.levels or np.arange(2**form.bits) - form.zero_point, np.float32)
    weights = levels[blocks.codes] * for_each_input(blocks.scales, blocks.scale_multipliers)
    if blocks.offsets is not None:
        weights += for_each_input(blocks.offsets, blocks.offset_multipliers)
    return weights
