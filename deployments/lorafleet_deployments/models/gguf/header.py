"""Parses a GGUF file's settings and its table of tensors.

The gguf package's own reader believes every count, and takes many seconds over a vocabulary.
"""

import os
import struct
from dataclasses import dataclass
from itertools import pairwise
from math import inf, prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType, dequantize
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from lorafleet_deployments.models.gguf.source import MAGIC
from lorafleet_store.names import quoted
from lorafleet_store.tensors.module_update import Floats

VERSIONS = (2, 3)
MAX_DIMENSIONS = 4
STRUCT_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class DamagedFileError(ValueError):
    """The file is truncated, or is not laid out as GGUF."""


class UnsupportedFileError(ValueError):
    """The file may be sound, but cannot be used. The message is a clause about "it"."""


class HeaderTooLargeError(ValueError):
    """The header has more values than its reader allowed."""


@dataclass(frozen=True)
class TensorEntry:
    """Where a tensor lies."""

    file: Path
    offset: int
    type: TensorType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's

    @property
    def num_rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return prod(self.shape[-1:]) // weights * size

    @property
    def num_bytes(self) -> int:
        return self.num_rows * self.row_bytes

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.uint8]:
        """Returns the bytes of these rows. A mapping's pages would stay in the process's memory."""
        count = (self.num_rows if last is None else last) - first
        start = self.offset + first * self.row_bytes
        data = np.fromfile(self.file, np.uint8, count * self.row_bytes, offset=start)
        return data.reshape(count, self.row_bytes)

    def dequantize(self) -> Floats:
        """Returns the whole tensor as float32."""
        if not self.num_bytes:
            return np.empty(self.shape, np.float32)
        with np.errstate(invalid="ignore"):
            values: Floats = dequantize(self.read(), self.type)
        return values.reshape(self.shape)


class Header(NamedTuple):
    """What a file says of itself."""

    settings: dict[str, Any]
    tensors: dict[str, TensorEntry]


def read_header(path: Path, max_values: float = inf) -> Header:
    """Returns a file's header, having checked that each tensor lies whole within the file."""
    with path.open("rb") as file:
        try:
            return _Parser(file, max_values).header(path)
        except (UnicodeDecodeError, RecursionError) as error:
            raise DamagedFileError(str(error)) from error


class _Parser:
    def __init__(self, file: BinaryIO, max_values: float) -> None:
        self._file = file
        self._size = self._bytes_left = os.fstat(file.fileno()).st_size
        self._values_left = max_values

    def header(self, path: Path) -> Header:
        self._check_version()
        num_tensors, num_settings = self._unpack("QQ")
        settings = [(self._text(), self._value(*self._unpack("I"))) for _ in range(num_settings)]
        table = [(self._text(), self._table_row()) for _ in range(num_tensors)]
        if len(dict(settings)) < num_settings or len(dict(table)) < num_tensors:
            raise DamagedFileError("it has a name twice")

        alignment = dict(settings).get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise DamagedFileError("its alignment is no power of two")
        start = -(-self._file.tell() // alignment) * alignment
        tensors = {name: TensorEntry(path, start + at, *rest) for name, (at, *rest) in table}
        self._check_places(list(tensors.values()), alignment)
        return Header(dict(settings), tensors)

    def _check_version(self) -> None:
        if self._take(len(MAGIC)) != MAGIC:
            raise DamagedFileError("it does not begin with GGUF")
        version = self._take(4)
        if int.from_bytes(version, "big") in VERSIONS:
            raise UnsupportedFileError("it is big-endian. Convert it again without --bigendian")
        if (number := int.from_bytes(version, "little")) not in VERSIONS:
            raise UnsupportedFileError(f"it is in version {number} of GGUF. Convert it again")

    def _table_row(self) -> tuple[Any, ...]:
        (num_dimensions,) = self._unpack("I")
        if num_dimensions > MAX_DIMENSIONS:
            raise DamagedFileError(f"a tensor has {num_dimensions} dimensions")
        *sizes, number, offset = self._unpack(f"{num_dimensions}QIQ")
        if number not in GGML_QUANT_SIZES:
            raise UnsupportedFileError(f"it has a tensor of the unknown type {number}")
        if prod(sizes[:1]) % GGML_QUANT_SIZES[number][0] or max(sizes, default=0) > self._size * 8:
            raise DamagedFileError(f"no tensor of its type has the shape {quoted(sizes[::-1])}")
        return offset, TensorType(number), tuple(reversed(sizes))

    def _check_places(self, tensors: list[TensorEntry], alignment: int) -> None:
        places = sorted((each.offset, each.offset + each.num_bytes) for each in tensors)
        if (end := max((stop for _, stop in places), default=0)) > self._size:
            raise DamagedFileError(f"it has {self._size:,} of {end:,} bytes")
        if any(stop > start for (_, stop), (start, _) in pairwise(places)):
            raise DamagedFileError("its tensors overlap")
        if any(start % alignment for start, _ in places):
            raise DamagedFileError("a tensor is not aligned")

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._text()
        if kind == GGUFValueType.ARRAY:
            return self._list(*self._unpack("IQ"))
        return self._list(kind, 1)[0]

    def _list(self, kind: int, count: int) -> list[Any]:
        if count > self._bytes_left:
            raise DamagedFileError("it ends too early")
        if kind in (GGUFValueType.STRING, GGUFValueType.ARRAY):
            return [self._value(kind) for _ in range(count)]
        if kind not in STRUCT_CODES:
            raise DamagedFileError(f"a value has the unknown type {kind}")
        self._count_values(count)
        return list(self._unpack(f"{count}{STRUCT_CODES[kind]}"))

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode()

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def _take(self, size: int) -> bytes:
        if size > self._bytes_left:
            raise DamagedFileError("it ends too early")
        self._count_values(1 + size // 256)
        self._bytes_left -= size
        return self._file.read(size)

    def _count_values(self, count: int) -> None:
        self._values_left -= count
        if self._values_left < 0:
            raise HeaderTooLargeError
