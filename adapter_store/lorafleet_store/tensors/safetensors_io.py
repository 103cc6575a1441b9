"""Reads and writes safetensors files in bounded memory.

The safetensors library validates each file, but does not read or write it. In 0.8, its `mmap`
backend keeps all that it has read resident, its `pread` backend reads a whole tensor for every
slice, and its writer holds all of a file's tensors.
"""

import json
import math
import mmap
import tempfile
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from lorafleet_store.blobs.hashing import write_hashed

NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8"}
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
TYPE_NAMES = {np.dtype(storage): name for name, storage in NUMPY_TYPES.items() if name != "BF16"}
COPY_BYTES = 16 << 20


class SafetensorsFile:
    """A validated safetensors file, whose tensors are read on demand."""

    def __init__(self, path: Path, *, is_mapped: bool = False) -> None:
        """`is_mapped` reads more quickly, but keeps all that has been read resident."""
        # Opening proves that the header is sound and that its offsets tile the file.
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            self._mapped = _map(file) if is_mapped else None
            self.metadata: dict[str, str] = checked.metadata() or {}
            self._entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._data_start = file.tell()
            self.shapes = {key: tuple(self._entries[key]["shape"]) for key in checked.keys()}  # noqa: SIM118
        self.path = path

    @property
    def layout(self) -> Hashable:
        """Equal for files whose tensors have the same names, types, shapes and places."""
        entries = self._entries
        return tuple(
            (key, entries[key]["dtype"], shape, entries[key]["data_offsets"][0])
            for key, shape in self.shapes.items()
        )

    @property
    def data(self) -> NDArray[np.uint8]:
        """All of a mapped file's tensors, end to end."""
        assert self._mapped
        return np.frombuffer(self._mapped, np.uint8, offset=self._data_start)

    def dtype(self, key: str) -> str:
        """Returns a tensor's type as the file names it, such as BF16."""
        return str(self._entries[key]["dtype"])

    def read(self, key: str) -> NDArray[Any]:
        """Reads a tensor of one of NUMPY_TYPES. NumPy has no bfloat16, so that comes as float32."""
        return self._read(key, self.shapes[key], skipped=0)

    def read_rows(self, key: str, rows: slice) -> NDArray[np.float32]:
        """Reads some rows of a float tensor as float32, since a whole embedding takes gigabytes."""
        length, *row = self.shapes[key]
        first, last, _ = rows.indices(length)
        values = self._read(key, (last - first, *row), skipped=first * math.prod(row))
        return values.astype(np.float32, copy=False)

    def num_bytes(self, key: str) -> int:
        start, end = self._entries[key]["data_offsets"]
        return int(end - start)

    def read_bytes(self, key: str, part: slice = slice(None)) -> NDArray[np.uint8]:
        """Reads some of the bytes of a tensor of any type, such as packed codes."""
        first, last, _ = part.indices(self.num_bytes(key))
        return self._load(key, np.dtype(np.uint8), last - first, skipped=first)

    def _read(self, key: str, shape: tuple[int, ...], skipped: int) -> NDArray[Any]:
        values = self._load(key, np.dtype(NUMPY_TYPES[self.dtype(key)]), math.prod(shape), skipped)
        if self.dtype(key) == "BF16":  # the upper half of a float32
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.reshape(shape)

    def _load(self, key: str, storage: np.dtype[Any], count: int, skipped: int) -> NDArray[Any]:
        start = self._data_start + self._entries[key]["data_offsets"][0]
        offset = start + skipped * storage.itemsize
        if self._mapped is not None:
            return np.frombuffer(self._mapped, storage, count, offset)
        values = np.empty(count, storage)
        with self.path.open("rb") as file:  # `np.fromfile` takes twice as long on a small tensor
            file.seek(offset)
            return values[: file.readinto(values.data) // storage.itemsize]


def _map(file: BinaryIO) -> mmap.mmap:
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    mapped.madvise(mmap.MADV_WILLNEED)  # so that the disk works while the header is parsed
    return mapped


class TensorSpec(NamedTuple):
    """What a file's header says of a tensor."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


NamedTensors = Iterable[tuple[str, NDArray[Any]]]


def write_safetensors(tensors: NamedTensors, metadata: Mapping[str, str], path: Path) -> str:
    """Writes tensors one at a time, and returns the file's SHA-256.

    The bytes do not depend on the order that the tensors come in. Adapters' digests are taken of
    these bytes, so they must never change.
    """

    def chunks() -> Iterator[bytes]:
        for spec in layout:
            spool.seek(starts[spec])
            for done in range(0, spec.num_bytes, COPY_BYTES):
                yield spool.read(min(COPY_BYTES, spec.num_bytes - done))

    with tempfile.TemporaryFile(dir=path.parent) as spool:
        starts = {}
        for name, tensor in tensors:
            starts[TensorSpec(name, tensor.dtype, tensor.shape)] = spool.tell()
            spool.write(_bytes_of(tensor))
        layout = _in_file_order(starts)
        return _write(layout, chunks(), metadata, path)


def stream_safetensors(
    specs: Iterable[TensorSpec], tensors: NamedTensors, metadata: Mapping[str, str], path: Path
) -> str:
    """Like `write_safetensors` without its spool, for tensors that come in the file's order."""

    def chunks() -> Iterator[memoryview]:
        for spec, (name, tensor) in zip(layout, tensors, strict=True):
            if spec != (name, tensor.dtype, tensor.shape):
                raise ValueError(f"The header has {spec} in the place of {name}.")
            yield _bytes_of(tensor)

    layout = _in_file_order(specs)
    try:
        return _write(layout, chunks(), metadata, path)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _in_file_order(specs: Iterable[TensorSpec]) -> list[TensorSpec]:
    """Puts the widest types first, so that all tensors are aligned."""
    return sorted(specs, key=lambda spec: (-spec.dtype.itemsize, spec.name))


def _bytes_of(tensor: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data


def _write(
    layout: Iterable[TensorSpec],
    chunks: Iterable[bytes | memoryview],
    metadata: Mapping[str, str],
    path: Path,
) -> str:
    entries: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for spec in layout:
        offsets = (end, end := end + spec.num_bytes)
        entry = {"dtype": TYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": offsets}
        entries[spec.name] = entry
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return write_hashed(chain([len(header).to_bytes(8, "little") + header], chunks), path)
