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
from lorafleet_deployments.intake.parsed_adapter import LazyTensor, ParsedAdapter, ParsedModule
from lorafleet_deployments.intake.readers.layout import num_layers
from lorafleet_deployments.intake.refusals import PUSH_TO_ITS_BASE, damaged
from lorafleet_store.names import quoted
from lorafleet_store.records import Base
from lorafleet_store.tensors.module_update import Floats

KEY = re.compile(r"lora_atten_([qkvo])_([ab])_prime_weight_(0|[1-9][0-9]*)")

MAX_ITEMS = 10_000  # of any list but a tensor's values; a layer has eight tensors
MAX_NAME_BYTES = 256
FLOAT32 = 0  # in the schema's TensorType

# The few tables of LiteRT's schema that a file of LoRA weights has, with their fields in order.
ModelField = IntEnum(
    "ModelField",
    "VERSION OPERATOR_CODES SUBGRAPHS DESCRIPTION BUFFERS METADATA_BUFFER METADATA",
    start=0,
)
SubGraphField = IntEnum("SubGraphField", "TENSORS INPUTS OUTPUTS OPERATORS NAME", start=0)
TensorField = IntEnum("TensorField", "SHAPE TYPE BUFFER NAME", start=0)
BufferField = IntEnum("BufferField", "DATA", start=0)
MetadataField = IntEnum("MetadataField", "NAME BUFFER", start=0)


def read(path: Path, base: Base) -> ParsedAdapter:
    """Parses a LiteRT adapter, whose factors are transposed and already scaled."""
    modules: defaultdict[str, ParsedModule] = defaultdict(ParsedModule)
    layers = set()
    for key, tensor in _open_tflite(path).items():
        if not (match := KEY.fullmatch(key)):
            raise AdapterRefusedError(
                f"The tensor {quoted(key)} is not one of litert-torch's LoRA weights. Push the "
                "file that its LoRA.to_tflite() writes, or the PEFT folder."
            )
        projection, factor, layer = match.groups()
        parsed = modules[f"model.layers.{layer}.self_attn.{projection}_proj"]
        setattr(parsed, factor, tensor.transposed())
        layers.add(layer)

    # The file names no architecture, but it always covers every layer.
    if len(layers) != num_layers(base):
        raise AdapterRefusedError(
            f"The adapter is for a model of {len(layers)} layers, which {base.id} is not. "
            f"{PUSH_TO_ITS_BASE}"
        )
    trained = {module: parsed for module, parsed in modules.items() if not _is_untrained(parsed)}
    return ParsedAdapter("LiteRT", trained or dict(modules))


def _is_untrained(parsed: ParsedModule) -> bool:
    """Returns whether both factors are zeros, which stand in for an untrained projection."""
    factors = (parsed.a, parsed.b)
    return all(each and len(each.shape) == 2 and not each.read().any() for each in factors)


# The flatbuffer


def _open_tflite(path: Path) -> dict[str, LazyTensor]:
    """Returns a .tflite file's tensors by name, to be read on demand."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            tensors = list(_list_tensors(path, Table(data, Table(data, 0).Get(UOffsetTFlags, 0))))
            if len({tensor.key for tensor in tensors}) < len(tensors):
                raise ValueError("two tensors have one name")
            if 4 * sum(math.prod(tensor.shape) for tensor in tensors) > len(data):
                raise ValueError("its tensors overlap")
        except (ValueError, TypeError, IndexError, struct.error) as error:
            raise damaged(path.name, str(error)) from error
    return {tensor.key: tensor for tensor in tensors}


def _list_tensors(path: Path, model: Table) -> Iterator[LazyTensor]:
    graphs = _tables(model, ModelField.SUBGRAPHS)
    if len(graphs) != 1 or graphs[0].Offset(_slot(SubGraphField.OPERATORS)):
        raise AdapterRefusedError(
            f"{quoted(path.name)} is a LiteRT model, not a file of LoRA weights. Push the one "
            "that litert-torch's LoRA.to_tflite() writes."
        )
    buffers = _tables(model, ModelField.BUFFERS)
    for tensor in _tables(graphs[0], SubGraphField.TENSORS):
        start, length = _vector(tensor, TensorField.NAME, MAX_NAME_BYTES)
        name = tensor.Bytes[start : start + length].decode()
        start, length = _vector(tensor, TensorField.SHAPE, 8)
        shape = struct.unpack_from(f"<{length}I", tensor.Bytes, start)
        if tensor.GetSlot(_slot(TensorField.TYPE), FLOAT32, Int8Flags) != FLOAT32:
            raise AdapterRefusedError(
                f"The tensor {quoted(name)} is not float32. Push the adapter unquantised."
            )
        buffer = buffers[tensor.GetSlot(_slot(TensorField.BUFFER), 0, Uint32Flags)]
        start, length = _vector(buffer, BufferField.DATA, len(model.Bytes))
        if length != 4 * math.prod(shape):
            raise ValueError(f"the values of {name} do not fit its shape")
        yield LazyTensor(name, shape, partial(_read_tensor, path, start, shape))


def _read_tensor(path: Path, offset: int, shape: tuple[int, ...]) -> Floats:
    return np.fromfile(path, "<f4", math.prod(shape), offset=offset).reshape(shape)


def _slot(field: int) -> int:
    """Returns the offset of a field in its table's vtable."""
    return 4 + 2 * field


def _vector(table: Table, field: int, limit: int) -> tuple[int, int]:
    """Returns where a list starts, and its length. An absent one is empty."""
    offset = table.Offset(_slot(field))
    start, length = (table.Vector(offset), table.VectorLen(offset)) if offset else (0, 0)
    if length > min(limit, len(table.Bytes) - start):
        raise ValueError("a list is too long")
    return start, length


def _tables(table: Table, field: int) -> list[Table]:
    """Returns the tables in a list."""
    start, length = _vector(table, field, MAX_ITEMS)
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(length)]
