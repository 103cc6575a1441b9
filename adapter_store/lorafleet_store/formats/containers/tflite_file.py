"""The few tables of LiteRT's flatbuffer schema that a file of LoRA weights has."""

import math
import mmap
import struct
from collections.abc import Iterator
from enum import IntEnum
from functools import partial
from pathlib import Path

import numpy as np
from flatbuffers.number_types import Int8Flags, Uint32Flags, UOffsetTFlags
from flatbuffers.table import Table

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.draft import Stored
from lorafleet_store.formats.messages import damaged, quoted
from lorafleet_store.formats.update import Floats

MAX_ITEMS = 10_000  # of any list but a tensor's values; a layer has eight tensors
MAX_NAME_BYTES = 256
FLOAT32 = 0

# Each table's fields, in the schema's order.
Model = IntEnum(
    "Model",
    "VERSION OPERATOR_CODES SUBGRAPHS DESCRIPTION BUFFERS METADATA_BUFFER METADATA",
    start=0,
)
SubGraph = IntEnum("SubGraph", "TENSORS INPUTS OUTPUTS OPERATORS NAME", start=0)
Tensor = IntEnum("Tensor", "SHAPE TYPE BUFFER NAME", start=0)
Buffer = IntEnum("Buffer", "DATA", start=0)
Metadata = IntEnum("Metadata", "NAME BUFFER", start=0)


def open_tflite(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            tensors = list(_tensors(path, Table(data, Table(data, 0).Get(UOffsetTFlags, 0))))
            if len({tensor.key for tensor in tensors}) < len(tensors):
                raise ValueError("two tensors have one name")
            if 4 * sum(math.prod(tensor.shape) for tensor in tensors) > len(data):
                raise ValueError("its tensors overlap")
        except (ValueError, TypeError, IndexError, struct.error) as error:
            raise damaged(path.name, str(error)) from error
    return {tensor.key: tensor for tensor in tensors}


def _tensors(path: Path, model: Table) -> Iterator[Stored]:
    graphs = _tables(model, Model.SUBGRAPHS)
    if len(graphs) != 1 or graphs[0].Offset(_slot(SubGraph.OPERATORS)):
        raise AdapterRefusedError(
            f"{quoted(path.name)} is a LiteRT model, not a file of LoRA weights. Push the one "
            "that litert-torch's LoRA.to_tflite() writes."
        )
    buffers = _tables(model, Model.BUFFERS)
    for tensor in _tables(graphs[0], SubGraph.TENSORS):
        start, length = _vector(tensor, Tensor.NAME, MAX_NAME_BYTES)
        name = tensor.Bytes[start : start + length].decode()
        start, length = _vector(tensor, Tensor.SHAPE, 8)
        shape = struct.unpack_from(f"<{length}I", tensor.Bytes, start)
        if tensor.GetSlot(_slot(Tensor.TYPE), FLOAT32, Int8Flags) != FLOAT32:
            raise AdapterRefusedError(
                f"The tensor {quoted(name)} is not float32. Push the adapter unquantised."
            )
        buffer = buffers[tensor.GetSlot(_slot(Tensor.BUFFER), 0, Uint32Flags)]
        start, length = _vector(buffer, Buffer.DATA, len(model.Bytes))
        if length != 4 * math.prod(shape):
            raise ValueError(f"the values of {name} do not fit its shape")
        yield Stored(name, shape, partial(_read, path, start, shape))


def _read(path: Path, offset: int, shape: tuple[int, ...]) -> Floats:
    return np.fromfile(path, "<f4", math.prod(shape), offset=offset).reshape(shape)


def _slot(field: int) -> int:
    return 4 + 2 * field


def _vector(table: Table, field: int, limit: int) -> tuple[int, int]:
    """Where a list starts, and its length. An absent one is empty."""
    offset = table.Offset(_slot(field))
    start, length = (table.Vector(offset), table.VectorLen(offset)) if offset else (0, 0)
    if length > min(limit, len(table.Bytes) - start):
        raise ValueError("a list is too long")
    return start, length


def _tables(table: Table, field: int) -> list[Table]:
    start, length = _vector(table, field, MAX_ITEMS)
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(length)]
