"""Opens a tenant's GGUF file: its settings at once, and its tensors when they are asked for."""

from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.draft import Stored
from lorafleet_store.formats.messages import damaged, quoted
from lorafleet_store.formats.update import Floats

CONVERT_AGAIN = "Convert it with llama.cpp's convert_lora_to_gguf.py, or push the PEFT folder."
TYPES = (Type.F32, Type.F16, Type.BF16, Type.Q8_0)  # all that the converter writes
MAX_HEADER_VALUES = 60_000  # a tensor takes six, and the largest adapters have 3,000 tensors


class _BoundedReader(gguf.GGUFReader):
    """The library believes every count in a header, and reads on past the end of the file."""

    _values = 0

    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        values = super()._get(offset, dtype, count, override_order)
        if len(values) != count:
            raise ValueError("it ends too early")
        if not hasattr(self, "data_offset"):  # which is set once the header is read
            self._values += 1 + values.nbytes // 256
        if self._values > MAX_HEADER_VALUES:
            raise AdapterRefusedError(
                "The GGUF file's header is far larger than an adapter's, so it is probably a "
                f"whole model. Push the adapter alone. {CONVERT_AGAIN}"
            )
        return values


def open_gguf(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    try:
        with np.errstate(over="raise"):
            reader = _BoundedReader(path)
        settings = {key: field.contents() for key, field in reader.fields.items()}
        if sum(tensor.n_bytes for tensor in reader.tensors) > len(reader.data):
            raise ValueError("its tensors overlap")
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise damaged(path.name, str(error)) from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise AdapterRefusedError(
            f"{quoted(path.name)} is big-endian. Convert it again without --bigendian."
        )
    return settings, {tensor.name: _stored(path, tensor) for tensor in reader.tensors}


def _stored(path: Path, tensor: gguf.ReaderTensor) -> Stored:
    if tensor.tensor_type not in TYPES:
        raise AdapterRefusedError(
            f"The tensor {quoted(tensor.name)} has the type {tensor.tensor_type.name}. Convert "
            "the adapter with --outtype f32, f16, bf16 or q8_0."
        )
    shape = tuple(reversed(tensor.shape.tolist()))
    place = (tensor.data_offset, tensor.n_bytes)
    return Stored(tensor.name, shape, partial(_read, path, *place, tensor.tensor_type, shape))


def _read(path: Path, offset: int, size: int, kind: Type, shape: tuple[int, ...]) -> Floats:
    # Not through the library's mapping, whose pages would stay in this process's memory.
    data = np.fromfile(path, np.uint8, size, offset=offset)
    with np.errstate(invalid="ignore"):
        values: Floats = gguf.dequantize(data, kind) if size else np.empty(0, np.float32)
    return values.reshape(shape)
