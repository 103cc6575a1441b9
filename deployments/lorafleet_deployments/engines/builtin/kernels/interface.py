"""What a device must provide. Tensors go in and come out; packed forms are the device's own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.operations import Operation, Scoring

PAGE_SIZE = 32  # tokens

Weight = TypeVar("Weight")
Adapter = TypeVar("Adapter")
Segments = TypeVar("Segments")
Plan = TypeVar("Plan")
Cache = TypeVar("Cache")


class Terms(NamedTuple):
    """An adapter's share of  y = gain * (W x) + B A x + bias.  A and B come together."""

    a: Tensor | None = None  # [rank, in]
    b: Tensor | None = None  # [out, rank], with the scale folded in
    gain: Tensor | None = None  # [out]
    bias: Tensor | None = None  # [out]


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence. A step's rows are its spans, end to end."""

    start: int  # the first token's position; all before it are in the cache
    length: int
    pages: Sequence[int]  # enough for start + length tokens


class Program(Protocol):
    def run(self, operations: range, rows: int, segments: Any, plan: Any) -> None:
        """Carry out some of its operations, on the first rows of their tensors."""


class Kernels(Protocol[Weight, Adapter, Segments, Plan, Cache]):
    """Any thread may pack. The rest are called from one thread at a time."""

    # Of activations. Norms' weights and biases are on that device too, but in float32.
    device: torch.device
    dtype: torch.dtype
    step_tokens: int  # enough for full speed. More would lengthen the pause that a prompt causes

    def pack_weight(self, weight: Tensor) -> Weight:
        """Copy an [out, in] matrix, with all the precision of `dtype`. The result is hashable."""

    def pack_adapter(self, terms: Sequence[Terms]) -> Adapter:
        """Copy an adapter, given by module number. Each module keeps its own rank."""

    def room_for_caches(self, adapter_bytes: int) -> int | None:
        """Bytes, beside the packed weights and so many of adapters' files. None on the host."""

    def new_cache(self, num_pages: int, num_heads: int, head_size: int) -> Cache:
        """Make room for one layer's keys and values."""

    def step(self, spans: Sequence[Span]) -> AbstractContextManager[Plan]:
        """Begin a forward pass, and work out what its attention layers share."""

    def segment(self, adapters: Sequence[Adapter | None]) -> Segments:
        """Work out what linear layers share, from each row's adapter, which the caller keeps."""

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        """Return those rows of W, so that a tied embedding and head are stored once."""

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        """Return x Wᵀ: [..., in] to [..., out]."""

    def lora_linear(self, x: Tensor, weight: Weight, module: int, segments: Segments) -> Tensor:
        """As `linear`, and each row has its own adapter's terms for that module, or none."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, cache: Cache, plan: Plan
    ) -> Tensor:
        """Write keys and values to the cache, then attend causally. All are [rows, heads, size]."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Return weight * x / sqrt(mean(x²) + epsilon), over the last dimension."""

    def compile(self, operations: Sequence[Operation]) -> Program:
        """Make operations ready to be run many times, with no Python between them."""

    def close(self) -> None:
        """End any threads."""


AnyKernels = Kernels[Any, Any, Any, Any, Any]
