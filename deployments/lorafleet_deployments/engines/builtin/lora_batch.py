"""Adapters as the layers apply them, and which one each row of a step has.

An adapter changes a layer in one of two ways. Its LoRA weights (factors, gain and bias) are applied
by the kernels, to all rows at once. An override, such as a replaced weight or an added token's row,
is applied in Python afterwards, to that adapter's rows only. Both are found by the layer's index.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from lorafleet_deployments.engines.builtin.kernels.interface import (
    AnyKernels,
    LoraWeights,
)


@dataclass(frozen=True, eq=False)
class PreparedAdapter:
    """An adapter in the form that the layers apply, once it is on their device."""

    lora: Any  # its linear layers' factors, gains and biases, as the kernels packed them
    overrides: dict[int, Any]  # by layer index: what it has in place of the base's
    vocab_size: int  # with its added tokens
    activation_tokens: tuple[int, ...] = ()

    @cached_property
    def before_activation(self) -> "PreparedAdapter":
        """What applies before its activation tokens: as in PEFT, all of it but `lora`."""
        return replace(self, lora=None)

    def to_device(self, kernels: AnyKernels) -> "PreparedAdapter":
        """Return a copy on the kernels' device. Any thread may call this, and it blocks."""
        lora, overrides = kernels.to_device((self.lora, self.overrides))
        return replace(self, lora=lora, overrides=overrides)


@dataclass
class AdapterBuilder:
    """Collects an adapter's updates from the layers, by layer index."""

    vocab_size: int  # with its added tokens
    lora: dict[int, LoraWeights] = field(default_factory=dict)
    overrides: dict[int, Any] = field(default_factory=dict)
    has_expert_lora: bool = False


class LoraBatch:
    """Which adapter each row of a batch has."""

    def __init__(self, kernels: AnyKernels, adapters: list[PreparedAdapter | None]) -> None:
        self.adapters = adapters  # by row
        packed = [adapter and adapter.lora for adapter in adapters]
        self.has_lora = any(packed)
        self.segments = kernels.segment(packed)
        # Runs of rows with their adapter's overrides. Plain adapters and the base have no entry.
        self.override_rows: list[tuple[slice, dict[int, Any]]] = []
        self._kernels = kernels
        end = 0
        for adapter, run in groupby(each if each and each.overrides else None for each in adapters):
            first, end = end, end + len(list(run))
            if adapter:
                self.override_rows.append((slice(first, end), adapter.overrides))

    def overrides_of(self, index: int) -> list[tuple[slice, Any]]:
        """Return the runs of rows that override a layer, each with its override."""
        return [(rows, each[index]) for rows, each in self.override_rows if index in each]

    def select(self, rows: slice | Iterable[int]) -> "LoraBatch":
        """Return a batch of only these rows."""
        if isinstance(rows, slice):
            return LoraBatch(self._kernels, self.adapters[rows])
        return LoraBatch(self._kernels, [self.adapters[row] for row in rows])
