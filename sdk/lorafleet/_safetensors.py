"""Streams torch tensors and numpy arrays as a safetensors file, and imports neither library."""

import json
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from lorafleet.errors import InvalidRequestError

# By the name that both torch and numpy use: safetensors' name, and the bytes of one element.
_DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}
# What DTensor, ShardedTensor, FSDP's two forms of parameter, and DeepSpeed's ZeRO-3 are known by.
_SHARD_MARKS = ("placements", "local_shards", "_is_flat_param", "_fsdp_flattened", "ds_id")


class SafetensorsStream:
    """The file's size and bytes. A tensor is read, and leaves its device, only when it is due."""

    def __init__(self, state_dict: Mapping[Any, Any]) -> None:
        tensors = [_wrap(name, value) for name, value in state_dict.items()]
        self._tensors = sorted(tensors, key=lambda each: -each.element_bytes)  # which aligns each
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        for tensor in self._tensors:
            start, end = end, end + tensor.size_bytes
            entry = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (start, end)}
            entries[tensor.name] = entry
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        self._header = len(header).to_bytes(8, "little") + header
        self.size_bytes = len(self._header) + end

    def chunks(self, chunk_bytes: int) -> Iterator[bytes]:
        """Yields full chunks, however small the tensors are. Making a chunk is the only copy."""
        pieces: list[memoryview] = []
        room = chunk_bytes
        for buffer in self._buffers():
            while buffer:
                if not room:
                    yield b"".join(pieces)
                    pieces, room = [], chunk_bytes
                pieces.append(buffer[:room])
                buffer, room = buffer[room:], room - len(pieces[-1])
        last = b"".join(pieces)
        # Checked before the last chunk, so that the fleet never gets a blend of two steps.
        if changed := next((each for each in self._tensors if each.has_changed()), None):
            raise InvalidRequestError(
                f"{changed.name} changed while it was being uploaded. Let the push return before "
                "the optimizer's next step, or push a copy of the tensors."
            )
        yield last

    def _buffers(self) -> Iterator[memoryview]:
        yield memoryview(self._header)
        yield from (tensor.read() for tensor in self._tensors if tensor.size_bytes)


class _Array:
    """A numpy array, or anything that can become one."""

    def __init__(self, name: str, value: Any) -> None:
        dtype = getattr(value.dtype, "name", None) or str(value.dtype).removeprefix("torch.")
        if dtype not in _DTYPES:
            raise InvalidRequestError(f"{name} is of type {dtype}, which no adapter's file holds.")
        self.name = name
        self.dtype, self.element_bytes = _DTYPES[dtype]
        self.shape = tuple(map(int, value.shape))
        self.size_bytes = math.prod(self.shape) * self.element_bytes
        self._value = value

    def read(self) -> memoryview:
        """Returns its bytes in row order. If they lie so in host memory, they are not copied."""
        array = self._value.__array__()
        packed = array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)
        return memoryview(packed.reshape(-1).view("u1"))

    def has_changed(self) -> bool:
        return False  # numpy keeps no count of writes


class _TorchTensor(_Array):
    def __init__(self, name: str, value: Any) -> None:
        check_not_sharded(name, value)
        if value.is_meta:
            raise InvalidRequestError(
                f"{name} is on the meta device, so it has no values. Load the adapter's weights "
                "first, or keep them from being offloaded."
            )
        if str(value.layout) != "torch.strided":
            raise InvalidRequestError(f"{name} is sparse. Push its to_dense().")
        super().__init__(name, value.detach())
        self._writes = self._count_writes()

    def read(self) -> memoryview:
        packed = self._value.resolve_neg().contiguous().cpu()
        flat = packed.as_strided((packed.numel(),), (1,))
        return memoryview(flat.view(sys.modules["torch"].uint8).numpy())  # numpy has no bfloat16

    def has_changed(self) -> bool:
        return self._count_writes() != self._writes

    def _count_writes(self) -> int:
        return 0 if self._value.is_inference() else int(self._value._version)


def check_not_sharded(name: str, tensor: object) -> None:
    """Refuses a tensor of which this process has only a part. To gather it takes every rank."""
    if any(hasattr(tensor, mark) for mark in _SHARD_MARKS):
        raise InvalidRequestError(
            f"{name} is sharded across processes. Have every rank gather the adapter's whole "
            "tensors, and then push that state dict with its config from one of them."
        )


def _wrap(name: object, value: object) -> _Array:
    if not isinstance(name, str) or name == "__metadata__":
        raise InvalidRequestError(f"A state dict's keys are tensors' names, not {name!r:.200}.")
    if hasattr(value, "is_meta"):
        return _TorchTensor(name, value)
    if all(hasattr(value, each) for each in ("__array__", "dtype", "shape")):
        return _Array(name, value)
    raise InvalidRequestError(
        f"{name} is a {type(value).__name__}. A state dict holds torch tensors or numpy arrays."
    )
