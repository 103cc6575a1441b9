"""Writes tensors as a LiteRT flatbuffer without operators, which is built whole in memory."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from flatbuffers import Builder

from lorafleet_store.formats.containers.tflite_file import Buffer, Metadata, Model, SubGraph, Tensor
from lorafleet_store.formats.update import Floats

SCHEMA_VERSION = 3
ALIGNMENT = 16  # of a buffer's data
TABLE_BYTES = 2**20  # room for everything but the values
MAX_BYTES = Builder.MAX_BUFFER_SIZE - TABLE_BYTES


def write_tflite(tensors: Iterable[tuple[str, Floats]], size: int, rank: int, path: Path) -> None:
    """`size` is the bytes of all the tensors."""
    builder = Builder(size + TABLE_BYTES)
    buffers = [_table(builder, {})]  # by convention, the first is empty
    described = []
    for name, tensor in tensors:
        offsets: dict[int, int] = {
            Tensor.NAME: builder.CreateString(name),
            Tensor.SHAPE: builder.CreateNumpyVector(np.array(tensor.shape, np.int32)),
        }
        described.append(_table(builder, offsets, {Tensor.BUFFER: len(buffers)}))
        builder.Prep(ALIGNMENT, tensor.nbytes)
        buffers.append(_table(builder, {Buffer.DATA: builder.CreateByteVector(tensor.tobytes())}))

    title = builder.CreateString("lora_params")
    graph = _table(builder, {SubGraph.NAME: title, SubGraph.TENSORS: _list(builder, described)})
    # LiteRT keeps the rank itself where a buffer's index belongs.
    label = builder.CreateString("lora_rank")
    metadata = _table(builder, {Metadata.NAME: label}, {Metadata.BUFFER: rank})
    offsets = {
        Model.DESCRIPTION: title,
        Model.SUBGRAPHS: _list(builder, [graph]),
        Model.BUFFERS: _list(builder, buffers),
        Model.METADATA: _list(builder, [metadata]),
    }
    builder.Finish(_table(builder, offsets, {Model.VERSION: SCHEMA_VERSION}), b"TFL3")
    path.write_bytes(memoryview(builder.Bytes)[builder.Head() :])


def _table(
    builder: Builder, offsets: Mapping[int, int], numbers: Mapping[int, int] | None = None
) -> int:
    numbers = numbers or {}
    builder.StartObject(1 + max([0, *offsets, *numbers]))
    for field, offset in offsets.items():
        builder.PrependUOffsetTRelativeSlot(field, offset, 0)
    for field, number in numbers.items():
        builder.PrependUint32Slot(field, number, 0)
    return int(builder.EndObject())


def _list(builder: Builder, offsets: list[int]) -> int:
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return int(builder.EndVector())
