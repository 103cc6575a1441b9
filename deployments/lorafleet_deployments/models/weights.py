"""Reads a base's weights, for the few adapters that cannot be converted without them."""

from functools import cached_property
from pathlib import Path

import numpy as np

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.models.checkpoint import READABLE_METHODS, stored_tensors
from lorafleet_deployments.models.files import WeightsNeededError
from lorafleet_deployments.models.module_names import PARTS_OF_FUSED, ModuleNames
from lorafleet_deployments.models.stored import (
    ALL_ROWS,
    PlainTensor,
    StoredTensor,
    is_out_by_in,
    read_floats,
)
from lorafleet_store.records import VOCABULARY_KINDS, Base
from lorafleet_store.tensors.module_update import Floats
from lorafleet_store.tensors.safetensors_io import FLOAT_TYPES


class BaseWeights:
    """Reads one tensor at a time, as float32. Without a folder, it raises WeightsNeededError."""

    def __init__(self, base: Base, folder: Path | None) -> None:
        self._base = base
        self._folder = folder
        self._names = ModuleNames(base)

    def weight(self, path: str, rows: slice = ALL_ROWS) -> Floats:
        """Returns a module's weight in the layout of `Module.shape`, or those rows of it."""
        module = self._base.modules[path]
        is_readable = self._base.quantization in (None, *READABLE_METHODS)
        if not is_readable and module.kind in ("linear", "experts"):
            raise self._unreadable_error(path)
        if module.is_stack:
            return self._experts(path, rows)
        name = f"{self._stored_under(path)}.weight"
        if module.is_transposed and not is_out_by_in(self._find(name)):
            return self._read(name).T[rows]
        return self._read(name, rows)

    def bias(self, path: str) -> Floats:
        """Returns the bias of a module that has one."""
        return self._read(f"{path}.bias")

    def parameter(self, path: str) -> Floats | None:
        """Returns a tensor that is no module's weight or bias, such as sinks, or None."""
        return self._read(path) if self._has(path) else None

    def _stored_under(self, path: str) -> str:
        """Returns the module that holds this one's weight: a tied pair is stored only once."""
        tied = VOCABULARY_KINDS if self._base.is_tied else ()
        if self._base.modules[path].kind not in tied or self._has(f"{path}.weight"):
            return path
        modules = self._base.modules.items()
        return next(other for other, module in modules if module.kind in tied and other != path)

    def _experts(self, path: str, rows: slice) -> Floats:
        """Returns a stack of experts, whether it is stored whole or as one tensor for each."""
        module = self._base.modules[path]
        if self._has(path):
            stacked = self._read(path, rows)
            if is_out_by_in(self._find(path)):
                return stacked
            # Qwen3-VL's checkpoints have them transposed, though its model does not.
            is_transposed = module.is_transposed or stacked.shape[1:] != module.shape[1:]
            return stacked.swapaxes(1, 2) if is_transposed else stacked
        parent, _, name = path.rpartition(".")
        parts = PARTS_OF_FUSED.get(name, (name,))
        return np.stack(
            [
                np.concatenate([self._read(f"{parent}.{expert}.{part}.weight") for part in parts])
                for expert in range(module.shape[0])[rows]
            ]
        )

    def _has(self, name: str) -> bool:
        return self._names.normalize(name) in self._tensors

    def _read(self, name: str, rows: slice = ALL_ROWS) -> Floats:
        return read_floats(self._find(name), rows)

    def _find(self, name: str) -> StoredTensor:
        tensor = self._tensors.get(self._names.normalize(name))
        if tensor is None or (isinstance(tensor, PlainTensor) and tensor.dtype not in FLOAT_TYPES):
            raise self._unreadable_error(name)
        return tensor

    @cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        if self._folder is None:
            raise WeightsNeededError(self._base.id)
        stored = stored_tensors(self._folder)
        return {self._names.normalize(name): tensor for name, tensor in stored.items()}

    def _unreadable_error(self, name: str) -> AdapterRefusedError:
        start = f"This adapter can be understood only with the base's own {name}, and"
        if self._base.quantization:
            return AdapterRefusedError(
                f"{start} {self._base.id} is quantized ({self._base.quantization}). Push it to an "
                "unquantized base, or train plain LoRA."
            )
        return AdapterRefusedError(
            f"{start} the files of {self._base.id} hold it in no layout that is known here. "
            "Train plain LoRA, or merge the adapter into its base and have that served as a base."
        )
