"""Reads LiteRT's .tflite files of LoRA weights."""

import math
import mmap
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from functools import partial
from pathlib import Path

import numpy as np
from flatbuffers.number_types import Int8Flags, Uint32Flags, UOffsetTFlags
from flatbuffers.table import Table

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.parsed_adapter import LazyTensor, ModuleTensors, ParsedAdapter
from lorafleet_deployments.intake.readers.layout import num_layers
from lorafleet_deployments.intake.refusals import PUSH_TO_ITS_BASE, damaged
from lorafleet_store.names import quoted
from lorafleet_store.records import Base
from lorafleet_store.tensors.canonical import Floats

# The few tables of LiteRT's flatbuffer schema that a file of LoRA weights has.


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


def open_tflite(path: Path) -> dict[str, LazyTensor]:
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


def _tensors(path: Path, model: Table) -> Iterator[LazyTensor]:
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
        yield LazyTensor(name, shape, partial(_read, path, start, shape))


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


# Reads LiteRT's .tflite files of LoRA weights, whose factors are transposed and already scaled.


KEY = re.compile(r"lora_atten_([qkvo])_([ab])_prime_weight_(0|[1-9][0-9]*)")


def read(path: Path, base: Base) -> ParsedAdapter:
    drafts: defaultdict[str, ModuleTensors] = defaultdict(ModuleTensors)
    layers = set()
    for key, tensor in open_tflite(path).items():
        if not (match := KEY.fullmatch(key)):
            raise AdapterRefusedError(
                f"The tensor {quoted(key)} is not one of litert-torch's LoRA weights. Push the "
                "file that its LoRA.to_tflite() writes, or the PEFT folder."
            )
        projection, factor, layer = match.groups()
        draft = drafts[f"model.layers.{layer}.self_attn.{projection}_proj"]
        setattr(draft, factor, tensor.transposed())
        layers.add(layer)

    # The file names no architecture, but it always covers every layer.
    if len(layers) != num_layers(base):
        raise AdapterRefusedError(
            f"The adapter is for a model of {len(layers)} layers, which {base.id} is not. "
            f"{PUSH_TO_ITS_BASE}"
        )
    trained = {module: draft for module, draft in drafts.items() if not _is_filler(draft)}
    return ParsedAdapter("LiteRT", trained or dict(drafts))


def _is_filler(draft: ModuleTensors) -> bool:
    """Zeros stand in for the projections that were not trained."""
    factors = (draft.a, draft.b)
    return all(each and len(each.shape) == 2 and not each.read().any() for each in factors)
