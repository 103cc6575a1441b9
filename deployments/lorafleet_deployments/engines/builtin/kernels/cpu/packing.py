"""Weights and adapters, laid out in the order that the inner loop reads them."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    FLOAT,
    HAS_FLOAT16,
    LANES,
    entry_point,
    floats_at,
    integers_at,
    unpack,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.matmul import PANEL
from lorafleet_deployments.engines.builtin.kernels.interface import LoraWeights

MODULE_WORDS = 5  # a module's rank, and the addresses of its A, B, gain and bias; 0 for none
INTERLEAVED = np.arange(PANEL).reshape(LANES, 2).T.flatten()  # each bfloat16 column's place


@dataclass(frozen=True, eq=False)
class PackedWeight:
    panels: Tensor  # [panels, in, PANEL], of float32, float16 or interleaved bfloat16
    num_panels: int
    num_inputs: int
    num_outputs: int


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    # For each module: A as [in, rank], B as [panels, rank, PANEL], and vectors in whole panels.
    storage: Tensor
    modules: Tensor  # [modules, MODULE_WORDS]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def allocate(count: int, dtype: torch.dtype, *, huge_pages: bool = False) -> Tensor:
    """Return zeros that take no memory until written, and go back to the system when freed."""
    memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # the system may be built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)


def pack_weight(weight: Tensor) -> PackedWeight:
    """Copy an [out, in] matrix into panels of columns."""
    source = _as_panels(_narrowest(weight))
    if source.dtype == torch.bfloat16:
        source = source.unflatten(2, (2, LANES)).transpose(2, 3)
    panels = allocate(source.numel(), source.dtype, huge_pages=True)
    panels = panels.view(source.shape).copy_(source).flatten(2)
    return PackedWeight(panels, len(panels), weight.shape[1], len(weight))


def pack_experts(weights: Tensor) -> PackedWeight:
    """Copy [experts, out, in] into whole panels for each expert, one expert after another."""
    if padding := -weights.shape[1] % PANEL:
        weights = torch.nn.functional.pad(weights, (0, 0, 0, padding))
    return pack_weight(weights.flatten(0, 1))


def _narrowest(weight: Tensor) -> Tensor:
    """Return a weight in the narrowest dtype that loses nothing."""
    for dtype in (torch.bfloat16, torch.float16)[: 1 + HAS_FLOAT16]:
        narrowed = weight.to(dtype)
        if narrowed is weight or torch.equal(narrowed.float(), weight.float()):
            return narrowed
    return weight.float()


def unpack_rows(weight: PackedWeight, ids: Tensor) -> Tensor:
    """Return rows of a weight in float32. NumPy does this in a fraction of torch's time."""
    panels, columns = np.divmod(ids.numpy(), PANEL)
    if weight.panels.dtype != torch.bfloat16:
        return torch.from_numpy(weight.panels.numpy()[panels, :, columns].astype(np.float32))
    halves = weight.panels.view(torch.uint16).numpy()[panels, :, INTERLEAVED[columns]]
    return torch.from_numpy(np.left_shift(halves, 16, dtype=np.uint32).view(np.float32))


def pack_adapter(weights: Sequence[LoraWeights]) -> PackedAdapter:
    """Copy an adapter's tensors into one buffer, with a table of their addresses."""
    sources, copies, offsets, size = [], [], [], 0
    placed: dict[int, int] = {}  # by identity, since the heads of latent attention share a factor
    for module in weights:
        for name, part in zip(LoraWeights._fields, module, strict=True):
            is_new = part is not None and id(part) not in placed
            offsets.append(-1 if part is None else placed.setdefault(id(part), size))
            if part is not None and is_new:
                sources.append(source := part.contiguous())
                outputs = source.shape[0]
                inputs, width = source.numel() // outputs, outputs if name == "a" else PANEL
                copies.append((source.data_ptr(), size, outputs, inputs, width))
                size += FLOAT * round_up(round_up(outputs, width) * inputs, LANES)
    # A's rows are only as wide as its rank, so reading the last one runs up to a panel past it.
    storage = allocate(size // FLOAT + PANEL, torch.float32, huge_pages=True)
    table = np.array(copies, np.int64)
    _copy_to_panels(table.ctypes.data, len(copies), storage.data_ptr())

    starts = np.array(offsets, np.int64).reshape(len(weights), -1)
    ranks = [0 if module.a is None else module.a.shape[0] for module in weights]
    modules = np.column_stack([ranks, np.where(starts < 0, 0, storage.data_ptr() + starts)])
    return PackedAdapter(storage, torch.from_numpy(modules))


@entry_point
def _copy_to_panels(copies: int, count: int, storage: int) -> None:
    """Copy [outputs, inputs] to [panels, inputs, width], without the GIL so that decoding runs."""
    for index in range(count):
        source, offset, outputs, inputs, width = unpack(integers_at(copies), 5 * index, 5)
        for first in range(0, outputs, width):
            values = floats_at(source + FLOAT * first * inputs)
            panel = floats_at(storage + offset + FLOAT * first * inputs)
            for i in range(inputs):
                for output in range(min(width, outputs - first)):
                    panel[i * width + output] = values[output * inputs + i]


def _as_panels(matrix: Tensor) -> Tensor:
    """View [out, in] as [panels, in, PANEL], with zeros to fill the last panel."""
    if padding := -len(matrix) % PANEL:
        matrix = torch.nn.functional.pad(matrix, (0, 0, 0, padding))
    return torch.unflatten(matrix, 0, (-1, PANEL)).transpose(1, 2)
