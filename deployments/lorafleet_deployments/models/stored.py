"""The tensors that a base's files hold, each plain or quantized, and read on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lorafleet_deployments.models.quantized import Blocks, QuantizedWeight
from lorafleet_store.tensors.module_update import Floats

ALL_ROWS = slice(None)


@dataclass(frozen=True, eq=False)
class PlainTensor:
    """A tensor that has a number for each of its values."""

    dtype: str  # one that holds them exactly, as safetensors names it
    shape: tuple[int, ...]
    read: Callable[[slice], Floats]  # a part of the first dimension
    file: Path | None = None  # a safetensors file that has it as it is, under the same name
    is_out_by_in: bool = False  # as a quantized weight is, even if its module has it transposed
    read_bytes: Callable[[], NDArray[np.uint8]] | None = None  # all of it, in its own dtype
    stays_wide: bool = False  # a small float32 parameter, for which the others are not widened


StoredTensor = PlainTensor | QuantizedWeight


def read_floats(tensor: StoredTensor, rows: slice = ALL_ROWS) -> Floats:
    """Returns a part of a tensor's first dimension, in float32."""
    if isinstance(tensor, PlainTensor):
        return tensor.read(rows)
    first, last, _ = rows.indices(tensor.shape[0])
    each = prod(tensor.shape[1:-1])
    return tensor.dequantize(range(first * each, last * each)).reshape(-1, *tensor.shape[1:])


def is_out_by_in(tensor: StoredTensor) -> bool:
    """Whether a matrix has a row for each output, whichever way round its module keeps it."""
    return isinstance(tensor, QuantizedWeight) or tensor.is_out_by_in


def stack(matrices: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Makes a stack of experts from matrices of one format and shape."""
    joined = concatenate(matrices)
    return QuantizedWeight(joined.format, (len(matrices), *matrices[0].shape), joined.read)


def concatenate(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Joins the outputs of weights of one format. Stacks are joined expert by expert."""
    *experts, _, inputs = parts[0].shape
    outputs = sum(part.shape[-2] for part in parts)

    def read(first: int, last: int) -> Blocks:
        pieces = []
        for expert in range(first // outputs, -(-last // outputs)):
            start = expert * outputs
            for part in parts:
                size = part.shape[-2]
                low, high = max(first - start, 0), min(last - start, size)
                if low < high:
                    pieces.append(part.read(expert * size + low, expert * size + high))
                start += size
        fields = zip(*pieces, strict=True)
        return Blocks._make(None if each[0] is None else np.concatenate(each) for each in fields)

    return QuantizedWeight(parts[0].format, (*experts, outputs, inputs), read)
