"""Reads a tenant's safetensors file, one tensor at a time, as float32."""

import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from adapter_store.formats.canonical import Floats
from adapter_store.formats.messages import quoted
from lorafleet.errors import AdapterRefusedError

# NumPy has no bfloat16, and importing ml_dtypes for it takes longer than a whole push.
STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class TensorFile:
    def __init__(self, path: Path) -> None:
        try:
            # Opening proves that the header is sound and that its offsets tile the file.
            with safe_open(path, framework="numpy") as tensors:
                self.keys: list[str] = sorted(tensors.keys())
        except SafetensorError as error:
            raise AdapterRefusedError(
                f"{quoted(path.name)} is truncated or damaged ({quoted(str(error))}). "
                "Save or copy it again."
            ) from error
        with path.open("rb") as file:
            self._entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._data_start = file.tell()
        self._path = path

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._entries[key]["shape"])

    def read(self, key: str) -> Floats:
        dtype = self._entries[key]["dtype"]
        if dtype not in STORAGE:
            raise AdapterRefusedError(
                f"The tensor {quoted(key)} has the type {dtype}. Save the adapter in float32, "
                "float16 or bfloat16."
            )
        start, end = self._entries[key]["data_offsets"]
        storage = np.dtype(STORAGE[dtype])
        count = (end - start) // storage.itemsize
        values = np.fromfile(self._path, storage, count, offset=self._data_start + start)
        if dtype == "BF16":  # the upper half of a float32
            values = (values.astype(np.uint32) << 16).view(np.float32)
        if not np.isfinite(values).all():
            raise AdapterRefusedError(
                f"The tensor {quoted(key)} holds NaN or infinite values, so training probably "
                "diverged. Push an earlier checkpoint."
            )
        return values.astype(np.float32, copy=False).reshape(self.shape(key))
