"""Maps a trainer's modules to the base's, since models fuse and split their layers."""

import re
from dataclasses import dataclass
from functools import partial
from types import EllipsisType

import numpy as np

from lorafleet_deployments.intake.parsed_adapter import LazyTensor
from lorafleet_deployments.models.families import get_family
from lorafleet_deployments.models.module_names import MAMBA_PARTS, PARTS_OF_FUSED, ModuleNames
from lorafleet_deployments.models.weights import BaseWeights
from lorafleet_store.records import Base, Module
from lorafleet_store.tensors.module_update import Floats

ONE_EXPERT = re.compile(r"(?P<parent>.+\.experts)\.(?P<number>[0-9]{1,6})\.(?P<name>\w+)")
# Unsloth's 4-bit gpt-oss has a list of linear layers for each stack.
LISTED_EXPERT = re.compile(r"(?P<parent>.+\.experts)\.(?P<name>\w+_proj)s\.(?P<number>[0-9]{1,6})")
FUSED_OF_PART = {part: fused for fused, parts in PARTS_OF_FUSED.items() for part in parts}


@dataclass(frozen=True)
class TargetModule:
    """A module that a trainer adapted, and where it lies in the base."""

    module: Module  # its kind and shape, as the trainer saw them
    paths: tuple[str, ...]  # the base's modules. Several, if the trainer's stacks their rows
    outputs: slice | None = None  # if the trainer's is only a part of the base's
    expert: int | None = None  # likewise

    @property
    def experts(self) -> int | EllipsisType:
        """The index of its expert in a stack, or of all of them."""
        return ... if self.expert is None else self.expert

    def weight(self, weights: BaseWeights) -> LazyTensor:
        """Returns the base's weight of this module, in the trainer's shape."""
        path, shape = self.paths[0], self.module.shape
        if len(self.paths) > 1 or self.outputs or self.module.is_transposed:
            return LazyTensor(path, shape, partial(self._read_weight, weights))
        read_rows = partial(weights.weight, path)
        return LazyTensor(path, shape, partial(read_rows, slice(shape[0])), read_rows)

    def bias(self, weights: BaseWeights) -> Floats:
        """Returns the base's bias of this module."""
        stacked = np.concatenate([weights.bias(path) for path in self.paths])
        return stacked[self.outputs or slice(None)]

    def _read_weight(self, weights: BaseWeights) -> Floats:
        if self.expert is None:
            whole = np.concatenate([weights.weight(path) for path in self.paths], axis=-2)
        else:
            (whole,) = weights.weight(self.paths[0], slice(self.expert, self.expert + 1))
        return whole[..., self.outputs or slice(None), :]


class ModuleMap:
    """Finds a trainer's modules in one base."""

    def __init__(self, base: Base) -> None:
        self._base = base
        self._names = ModuleNames(base)
        self._fused_rows = get_family(base.model_type).fused_rows

    def find(self, saved_path: str) -> TargetModule | None:
        """Returns where a module lies in the base, or None if it is not there."""
        if path := self._names.find(saved_path):
            return TargetModule(self._base.modules[path], (path,))
        normalized = self._names.normalize(saved_path)
        if expert := ONE_EXPERT.fullmatch(normalized) or LISTED_EXPERT.fullmatch(normalized):
            return self._find_expert(f"{expert['parent']}.{expert['name']}", int(expert["number"]))
        if self._fused_rows is None:
            return None
        parent, _, name = normalized.rpartition(".")
        if name in MAMBA_PARTS and self._base.model_type == "nemotron_h":
            return self._find_mamba_part(parent, name)
        if name in PARTS_OF_FUSED:
            return self._find_fused([f"{parent}.{part}" for part in PARTS_OF_FUSED[name]])
        return self._find_part(parent, name) if name in FUSED_OF_PART else None

    def _find_fused(self, parts: list[str]) -> TargetModule | None:
        """Finds a fused layer whose parts the base keeps apart."""
        paths = tuple(filter(None, map(self._names.find, parts)))
        if len(paths) < len(parts):
            return None
        modules = [self._base.modules[path] for path in paths]
        return TargetModule(
            _with_outputs(modules[0], sum(module.shape[-2] for module in modules)), paths
        )

    def _find_part(self, parent: str, name: str) -> TargetModule | None:
        """Finds a layer that is a part of a fused one in the base."""
        fused = FUSED_OF_PART[name]
        if not (path := self._names.find(f"{parent}.{fused}")):
            return None
        module, shares = self._base.modules[path], self._row_shares(path)
        unit = module.shape[-2] // sum(shares)
        index = PARTS_OF_FUSED[fused].index(name)
        start, size = unit * sum(shares[:index]), unit * shares[index]
        is_alternating = self._fused_rows == "alternating"  # a row of gate, a row of up, and so on
        rows = slice(index, None, 2) if is_alternating else slice(start, start + size)
        return TargetModule(_with_outputs(module, size), (path,), rows)

    def _find_mamba_part(self, mixer: str, name: str) -> TargetModule | None:
        """Finds a part of a Mamba layer's in_proj. Both are as wide as out_proj's input."""
        path, out_proj = (self._names.find(f"{mixer}.{each}") for each in ("in_proj", "out_proj"))
        if not (path and out_proj):
            return None
        size = self._base.modules[out_proj].shape[-1]
        start = size * MAMBA_PARTS.index(name)
        module = _with_outputs(self._base.modules[path], size)
        return TargetModule(module, (path,), slice(start, start + size))

    def _row_shares(self, fused_path: str) -> list[int]:
        """Returns each part's share of a fused layer's rows."""
        base, (parent, _, name) = self._base, fused_path.rpartition(".")
        if name == "qkv_proj":
            return [base.num_heads, base.num_kv_heads, base.num_kv_heads]
        if name == "in_proj_qkv":  # Qwen3.5's linear attention, whose heads the record lacks
            values = base.modules[f"{parent}.out_proj"].shape[-1]
            keys = (base.modules[fused_path].shape[0] - values) // 2
            return [keys, keys, values]
        return [1, 1]

    def _find_expert(self, stack_path: str, number: int) -> TargetModule | None:
        """Finds one expert's layer in a stack of the base's."""
        target = self.find(stack_path)
        if not target or not target.module.is_stack or len(target.paths) > 1:
            return None
        count, outputs, inputs = target.module.shape
        module = Module(kind="linear", shape=(outputs, inputs))
        rows = target.outputs or slice(0, outputs)
        return TargetModule(module, target.paths, rows, number) if number < count else None


def _with_outputs(module: Module, outputs: int) -> Module:
    return module.model_copy(update={"shape": (*module.shape[:-2], outputs, module.shape[-1])})
