"""Turns a canonical file into an adapter that is packed for the layers.

Checking a file and sorting its tensors by layer takes longer than copying them. But most adapters
on a fleet have one of a few layouts, so the result is remembered for each.
"""

import threading
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.engines.builtin.kernels.interface import LoraWeights
from lorafleet_deployments.engines.builtin.lora_batch import AdapterBuilder, PreparedAdapter
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner
from lorafleet_deployments.engines.checks import checked_updates
from lorafleet_store.records import Module
from lorafleet_store.tensors.canonical import CanonicalAdapter

MAX_REMEMBERED_LAYERS = 20_000  # over all layouts


class _View(NamedTuple):
    """Where a tensor lies among a file's floats."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


_Plan = dict[int, list[_View | None]]  # each layer's `LoraWeights`, by its index


class AdapterReader:
    """Reads adapters for one model, on any threads."""

    def __init__(self, model: ModelRunner) -> None:
        self._model = model
        self._modules = {
            path: Module(kind=layer.kind, shape=layer.shape) for path, layer in model.layers.items()
        }
        self._plans: LRUCache[Hashable, _Plan] = LRUCache(MAX_REMEMBERED_LAYERS, getsizeof=len)
        self._lock = threading.Lock()

    def read(self, file: Path) -> PreparedAdapter:
        """Check a file against the base, and pack it. Blocks."""
        stored = CanonicalAdapter(file, is_mapped=True)
        if activation_tokens := stored.header.activation_tokens:
            self._check_switchable(stored)
        layout = stored.file.layout
        with self._lock:
            plan = self._plans.get(layout)
        if plan:
            builder = _follow(plan, _floats(stored), self._model.vocab_size)
        else:
            builder = self._model.gather(checked_updates(stored, self._modules))
            if plan := _make_plan(builder, stored):
                with self._lock:
                    self._plans[layout] = plan
        return replace(self._model.finish(builder), activation_tokens=activation_tokens)

    def _check_switchable(self, adapter: CanonicalAdapter) -> None:
        """Reject LoRA that activation tokens cannot turn on part of the way into a sequence."""
        for path, layer in self._model.layers.items():
            if not layer.is_switchable and adapter.shapes.get(path, {}).keys() & {"a", "gain"}:
                raise AdapterRefusedError(f"Activation tokens cannot switch the LoRA on {path}.")


def _floats(stored: CanonicalAdapter) -> Tensor:
    return torch.from_numpy(stored.file.data.view("<f4"))


def _make_plan(builder: AdapterBuilder, stored: CanonicalAdapter) -> _Plan | None:
    """Return where an adapter's weights lie, if they are all that it has and all in its file."""
    is_plain = not (builder.overrides or builder.has_expert_lora)
    if not (is_plain and 0 < len(builder.lora) <= MAX_REMEMBERED_LAYERS):
        return None
    floats, plan = _floats(stored), _Plan()
    for index, weights in builder.lora.items():
        plan[index] = [None if part is None else _view_of(part, floats) for part in weights]
        if not all(0 <= view.offset < len(floats) for view in plan[index] if view):
            return None
    return plan


def _view_of(part: Tensor, floats: Tensor) -> _View:
    return _View(part.shape, part.stride(), (part.data_ptr() - floats.data_ptr()) // part.itemsize)


def _follow(plan: _Plan, floats: Tensor, vocab_size: int) -> AdapterBuilder:
    lora = {
        index: LoraWeights(*[floats.as_strided(*view) if view else None for view in views])
        for index, views in plan.items()
    }
    return AdapterBuilder(vocab_size, lora)
