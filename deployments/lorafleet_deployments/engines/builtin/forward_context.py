"""What a model's layers share in a step: the kernels, the KV cache, and each row's adapter.

An adapter changes a layer in one of two ways. Its LoRA weights (factors, gain and bias) are applied
by the kernels, to all rows at once. An override, such as a replaced weight or an added token's row,
is applied in Python afterwards, to that adapter's rows only. Both are found by the layer's index.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.interface import (
    AnyKernels,
    AttentionParams,
    LoraWeights,
    TokenSpan,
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


class ForwardContext:
    """The state that one model's layers share, since transformers passes a layer only its input."""

    # Set for the length of a step.
    batch: LoraBatch
    attention_metadata: Any

    def __init__(self, kernels: AnyKernels) -> None:
        self.kernels = kernels
        self.kv_caches: list[Any] = []  # by decoder layer
        self.num_modules = 0

    def next_index(self, count: int = 1) -> int:
        """Return the first of the indices under which a new layer finds its part of an adapter."""
        self.num_modules += count
        return self.num_modules - count

    def load_weight(self, weight: Tensor) -> Any:
        """Put one of the base's matrices on the device."""
        return self.kernels.to_device(self.kernels.pack_weight(weight))

    def load_vector(self, values: Tensor) -> Tensor:
        """Put one of the base's biases or norms' weights on the device, in float32."""
        return self.kernels.to_device(values.to(torch.float32, copy=True))

    @contextmanager
    def step(
        self, adapters: list[PreparedAdapter | None], spans: list[TokenSpan]
    ) -> Iterator[LoraBatch]:
        """Set up a forward pass, with an adapter for each row."""
        self.batch = LoraBatch(self.kernels, adapters)
        with self.kernels.step(spans) as self.attention_metadata:
            yield self.batch
        del self.batch  # an idle engine must not keep its last adapters in memory

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, layer: int
    ) -> Tensor:
        cache = self.kv_caches[layer]
        return self.kernels.attend(query, key, value, params, cache, self.attention_metadata)
