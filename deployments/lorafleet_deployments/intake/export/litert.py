"""Writes LiteRT's .tflite file of LoRA weights.

It has all four attention projections of every layer, at one rank. Zeros fill in for untrained
projections and pad smaller ranks, which changes no answer.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path

import numpy as np
from flatbuffers import Builder

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.intake.export.limits import cannot_hold, require_supported
from lorafleet_deployments.intake.fold.module_map import ModuleMap
from lorafleet_deployments.intake.readers.layout import LAYER_PATH, num_layers
from lorafleet_deployments.intake.readers.litert import (
    BufferField,
    MetadataField,
    ModelField,
    SubGraphField,
    TensorField,
)
from lorafleet_store.records import Base
from lorafleet_store.tensors.canonical import CanonicalAdapter
from lorafleet_store.tensors.module_update import Floats

SCHEMA_VERSION = 3
ALIGNMENT = 16  # of a buffer's data
TABLE_BYTES = 2**20  # room for everything but the values
MAX_BYTES = Builder.MAX_BUFFER_SIZE - TABLE_BYTES

# By layer and LiteRT's letter for a projection: the module, and which of its rows.
Projections = dict[tuple[int, str], tuple[str, range]]


def write(adapter: CanonicalAdapter, base: Base, path: Path) -> None:
    """Writes the adapter to `path`, or raises InvalidRequestError."""
    projections = _find_projections(base)
    if not projections or len(projections) != 4 * num_layers(base):
        raise InvalidRequestError(
            f"LiteRT's LoRA needs query, key, value and output projections in every layer, which "
            f"{base.id} is not known to have. Pull the adapter as PEFT."
        )
    require_supported("LiteRT", set(), adapter, base)
    if others := sorted(adapter.keys() - {module for module, _ in projections.values()}):
        raise cannot_hold("LiteRT", f"LoRA outside attention (on {others[0]}, for one)")
    widths = (base.modules[module].shape[1] + len(rows) for module, rows in projections.values())
    size = 4 * adapter.rank * sum(widths)
    if size > MAX_BYTES:
        raise cannot_hold("LiteRT", f"{size:,} bytes of weights once padded to one rank")
    write_tflite(_tensors(adapter, base, projections), size, adapter.rank, path)


def _find_projections(base: Base) -> Projections:
    """Returns the attention projections that the base has."""
    matches = filter(None, map(LAYER_PATH.search, base.modules))
    layers = {int(match[1]): match.string.removesuffix(match[2]) for match in matches}
    module_map = ModuleMap(base)
    found: Projections = {}
    for (layer, prefix), letter in product(layers.items(), "qkvo"):
        if target := module_map.find(f"{prefix}self_attn.{letter}_proj"):
            (path,) = target.paths
            rows = range(base.modules[path].shape[0])
            found[layer, letter] = path, rows[target.outputs or slice(None)]
    return found


def _tensors(
    adapter: CanonicalAdapter, base: Base, projections: Projections
) -> Iterator[tuple[str, Floats]]:
    """Yields each factor under LiteRT's name, transposed and padded to the adapter's rank."""
    rank = adapter.rank
    for layer in range(num_layers(base)):
        for letter in "qkvo":
            module, rows = projections[layer, letter]
            a = np.zeros((base.modules[module].shape[1], rank), np.float32)
            b = np.zeros((rank, len(rows)), np.float32)
            if module in adapter:
                own_rank = adapter.shapes[module]["a"][0]
                a[:, :own_rank] = adapter.read(module, "a").T
                b[:own_rank] = adapter.read(module, "b")[rows.start : rows.stop].T
            yield f"lora_atten_{letter}_a_prime_weight_{layer}", a
            yield f"lora_atten_{letter}_b_prime_weight_{layer}", b


# The flatbuffer


def write_tflite(tensors: Iterable[tuple[str, Floats]], size: int, rank: int, path: Path) -> None:
    """Writes tensors as a flatbuffer without operators, which is built whole in memory.

    `size` is the bytes of all the tensors.
    """
    builder = Builder(size + TABLE_BYTES)
    buffers = [_add_table(builder, {})]  # by convention, the first is empty
    tensor_tables = []
    for name, tensor in tensors:
        offsets: dict[int, int] = {
            TensorField.NAME: builder.CreateString(name),
            TensorField.SHAPE: builder.CreateNumpyVector(np.array(tensor.shape, np.int32)),
        }
        tensor_tables.append(_add_table(builder, offsets, {TensorField.BUFFER: len(buffers)}))
        builder.Prep(ALIGNMENT, tensor.nbytes)
        buffers.append(
            _add_table(builder, {BufferField.DATA: builder.CreateByteVector(tensor.tobytes())})
        )

    title = builder.CreateString("lora_params")
    graph = _add_table(
        builder,
        {SubGraphField.NAME: title, SubGraphField.TENSORS: _add_list(builder, tensor_tables)},
    )
    # LiteRT keeps the rank itself where a buffer's index belongs.
    label = builder.CreateString("lora_rank")
    metadata = _add_table(builder, {MetadataField.NAME: label}, {MetadataField.BUFFER: rank})
    offsets = {
        ModelField.DESCRIPTION: title,
        ModelField.SUBGRAPHS: _add_list(builder, [graph]),
        ModelField.BUFFERS: _add_list(builder, buffers),
        ModelField.METADATA: _add_list(builder, [metadata]),
    }
    builder.Finish(_add_table(builder, offsets, {ModelField.VERSION: SCHEMA_VERSION}), b"TFL3")
    path.write_bytes(memoryview(builder.Bytes)[builder.Head() :])


def _add_table(
    builder: Builder, offsets: Mapping[int, int], numbers: Mapping[int, int] | None = None
) -> int:
    """Adds a table with these fields, and returns its offset."""
    numbers = numbers or {}
    builder.StartObject(1 + max([0, *offsets, *numbers]))
    for field, offset in offsets.items():
        builder.PrependUOffsetTRelativeSlot(field, offset, 0)
    for field, number in numbers.items():
        builder.PrependUint32Slot(field, number, 0)
    return int(builder.EndObject())


def _add_list(builder: Builder, offsets: list[int]) -> int:
    """Adds a list of tables, and returns its offset."""
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return int(builder.EndVector())
