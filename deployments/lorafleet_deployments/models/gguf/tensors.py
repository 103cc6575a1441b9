"""Lists a GGUF model's tensors as transformers has them, undoing what llama.cpp's converter did.

Rows are moved as the bytes that they are stored in, so a quantized one stays as it is.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from types import SimpleNamespace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from lorafleet_deployments.models.families import GgufArchitecture, get_family
from lorafleet_deployments.models.gguf.architectures import ROPE_DIVISORS, Translation
from lorafleet_deployments.models.gguf.blocks import BLOCK_TYPES, Bytes, unpack_rows
from lorafleet_deployments.models.gguf.header import (
    DamagedFileError,
    TensorEntry,
    UnsupportedFileError,
)
from lorafleet_deployments.models.gguf.model import GgufModel
from lorafleet_deployments.models.gguf.names import module_names, split_experts
from lorafleet_deployments.models.quantized import QuantizedWeight
from lorafleet_deployments.models.rotary_layout import deinterleave, interleaved_heads
from lorafleet_deployments.models.stored import PlainTensor, StoredTensor, read_floats
from lorafleet_store.names import quoted
from lorafleet_store.tensors.module_update import Floats

PLAIN_TYPES = (TensorType.F32, TensorType.F16, TensorType.BF16)
# What the converter keeps in float32, whatever type it is asked for.
WIDENED = re.compile(r"(bias|sinks|(norm|\.gate|\.router|\.conv\.conv)\.weight)$")
PARAMETER = re.compile(r"(?P<path>.+?)([._](?P<kind>weight|bias))?")


@dataclass(frozen=True)
class _Rows:
    """A tensor whose rows are read as bytes. Those of a bias are its single values."""

    type: TensorType
    shape: tuple[int, ...]
    read: Callable[[int, int], Bytes]


def list_tensors(model: GgufModel, translation: Translation) -> dict[str, StoredTensor]:
    """Returns the tensors by transformers' names. The files must have these and no others."""
    config = translation.config
    family = get_family(config["model_type"])
    architecture = family.gguf or GgufArchitecture(model.architecture)
    heads = SimpleNamespace(
        num_heads=config["num_attention_heads"], num_kv_heads=config["num_key_value_heads"]
    )
    tensors = {}
    for name, entries in _find_entries(model, translation, architecture).items():
        path, kind = _split_name(name)
        parts = [_rows_of(entry, is_bias=kind == "bias") for entry in entries]
        rows = parts[0] if len(parts) == 1 else _fuse(name, parts, family.fused_rows == "stacked")
        if num_heads := interleaved_heads(path, heads, architecture.rotary):
            rows = _deinterleave(name, rows, num_heads)
        tensor = _as_stored(rows)
        if kind == "bias":
            tensor = _as_floats(tensor, rows.shape[:-1])
        elif path.endswith("norm"):
            tensor = _as_floats(tensor, rows.shape, less=architecture.norm_offset)
        elif path.endswith(".conv.conv"):
            tensor = _as_floats(tensor, (*rows.shape[:-1], 1, rows.shape[-1]))
        if isinstance(tensor, PlainTensor) and tensor.dtype == "F32" and WIDENED.search(name):
            tensor = replace(tensor, stays_wide=True)
        tensors[name] = tensor
    return tensors


def _split_name(parameter: str) -> tuple[str, str]:
    match = PARAMETER.fullmatch(parameter)
    assert match
    return match["path"], match["kind"] or "weight"


def _find_entries(
    model: GgufModel, translation: Translation, architecture: GgufArchitecture
) -> dict[str, list[TensorEntry]]:
    """Returns the one or two stored tensors that make each parameter."""
    split = {name: _split_name(name) for name in translation.parameters}
    paths = [path for path, _ in split.values()]
    names = module_names(architecture, paths, translation.config["num_hidden_layers"])
    wanted = {
        name: [f"{names[part]}.{kind}" for part in split_experts(path)]
        for name, (path, kind) in split.items()
    }
    keys = {key for each in wanted.values() for key in each}
    if unknown := model.tensors.keys() - keys - {ROPE_DIVISORS}:
        raise UnsupportedFileError(f"it has the tensor {quoted(min(unknown))}, which is not read")
    if missing := keys - model.tensors.keys():
        raise DamagedFileError(f"it lacks the tensor {min(missing)}")
    for key, entry in model.tensors.items():
        if entry.type not in (*PLAIN_TYPES, *BLOCK_TYPES):
            raise UnsupportedFileError(
                f"its tensor {key} has the type {entry.type.name}, and only these are read: "
                f"{', '.join(each.name for each in (*PLAIN_TYPES, *BLOCK_TYPES))}. Choose another "
                "quantization, such as Q4_K_M"
            )
        if not entry.shape or not entry.num_bytes:
            raise DamagedFileError(f"its tensor {key} is empty")
    return {name: [model.tensors[key] for key in each] for name, each in wanted.items()}


def _rows_of(entry: TensorEntry, is_bias: bool) -> _Rows:
    if is_bias and entry.type not in PLAIN_TYPES:
        raise UnsupportedFileError(f"it has a bias of the type {entry.type.name}")
    entry = replace(entry, shape=(*entry.shape, 1)) if is_bias else entry
    return _Rows(entry.type, entry.shape, entry.read)


def _deinterleave(name: str, rows: _Rows, num_heads: int) -> _Rows:
    if len(rows.shape) != 2 or rows.shape[0] % (2 * num_heads):
        raise DamagedFileError(f"the rows of {name} do not divide among {num_heads} heads")
    size = rows.shape[0] // num_heads

    def read_heads(first: int, last: int) -> Bytes:
        return deinterleave(rows.read(first * size, last * size), last - first)

    return replace(rows, read=_by_groups(size, read_heads))


def _fuse(name: str, parts: list[_Rows], is_stacked: bool) -> _Rows:
    """Joins the experts' gate and up projections, one after the other or row by row."""
    gate, up = parts
    if len(gate.shape) != 3 or gate.shape != up.shape:
        raise DamagedFileError(f"the halves of {name} do not fit together")
    if gate.type != up.type:
        raise UnsupportedFileError(
            f"it has the halves of {name} in two types, {gate.type.name} and {up.type.name}"
        )
    experts, size, inputs = gate.shape

    def read_experts(first: int, last: int) -> Bytes:
        halves = [p.read(first * size, last * size).reshape(last - first, size, -1) for p in parts]
        return np.stack(halves, 1 if is_stacked else 2).reshape((last - first) * 2 * size, -1)

    return _Rows(gate.type, (experts, 2 * size, inputs), _by_groups(2 * size, read_experts))


def _by_groups(size: int, read: Callable[[int, int], Bytes]) -> Callable[[int, int], Bytes]:
    """Makes a reader of any rows from one of whole groups of rows."""
    return lambda first, last: read(first // size, -(-last // size))[first % size :][: last - first]


def _as_stored(rows: _Rows) -> StoredTensor:
    kind, shape = rows.type, rows.shape
    if kind in BLOCK_TYPES:
        form = BLOCK_TYPES[kind].format
        return QuantizedWeight(form, shape, lambda *span: unpack_rows(kind, rows.read(*span)))

    def read(part: slice) -> Floats:
        if len(shape) == 1:
            whole: Floats = gguf.dequantize(rows.read(0, 1), kind)[0]
            return whole[part]
        first, last = (end * prod(shape[1:-1]) for end in part.indices(shape[0])[:2])
        if first >= last:
            return np.empty((0, *shape[1:]), np.float32)
        values: Floats = gguf.dequantize(rows.read(first, last), kind)
        return values.reshape(-1, *shape[1:])

    read_bytes = partial(rows.read, 0, prod(shape[:-1]))
    return PlainTensor(kind.name, shape, read, is_out_by_in=True, read_bytes=read_bytes)


def _as_floats(tensor: StoredTensor, shape: tuple[int, ...], less: float = 0) -> PlainTensor:
    """Returns a small tensor in another shape, or with a constant taken off."""
    return PlainTensor("F32", shape, lambda part: read_floats(tensor).reshape(shape)[part] - less)
