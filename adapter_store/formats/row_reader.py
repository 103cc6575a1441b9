"""Reads part of a safetensors tensor, since a whole embedding in float32 takes gigabytes."""

from copy import copy

import numpy as np

from adapter_store.formats.canonical import Floats
from adapter_store.formats.safetensors_io import Safetensors

FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class RowReader(Safetensors):
    def read_rows(self, key: str, rows: slice) -> Floats:
        """A run along the first axis, of a tensor whose type is in FLOAT_TYPES."""
        length, *rest = self.shapes[key]
        first, last, _ = rows.indices(length)
        start, end = self._entries[key]["data_offsets"]
        offsets = [start + (end - start) * row // max(length, 1) for row in (first, last)]
        window = copy(self)
        window.shapes = {key: (last - first, *rest)}
        window._entries = {key: self._entries[key] | {"data_offsets": offsets}}
        return window.read(key).astype(np.float32, copy=False)
