"""The interface that each device's kernels implement, and the operations of a traced step.

Tensors go in and come out. Packed weights and adapters are in each device's own format.

In an operation, each tensor's first dimension is the step's rows, and its last is contiguous. Only
attention reads other rows than its own.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

PAGE_SIZE = 32  # tokens in a page of the KV cache
ElementwiseFunction = Literal["add", "multiply", "silu", "gelu"]  # GELU by its tanh form
ROW_SLACK = 32  # values after each row of a linear layer's output, which kernels may overwrite


class LoraWeights(NamedTuple):
    """An adapter's part of one layer's  y = gain * (W x) + B A x + bias.  A and B come together."""

    a: Tensor | None = None  # [rank, in]
    b: Tensor | None = None  # [out, rank], with the scale folded in
    gain: Tensor | None = None  # [out]
    bias: Tensor | None = None  # [out]


@dataclass(frozen=True)
class TokenSpan:
    """Consecutive tokens of one sequence. A step's rows are its spans, end to end."""

    start: int  # the first token's position; all before it are in the cache
    length: int
    pages: Sequence[int]  # enough for start + length tokens


@dataclass(frozen=True)
class LinearOp:
    """One linear layer of a `LinearGroup`."""

    y: Tensor  # [rows, out]
    weight: Any  # packed
    module: int  # its index in each adapter
    bias: Tensor | None = None


@dataclass(frozen=True)
class LinearGroup:
    """Linear layers that share one input, each with every row's LoRA."""

    x: Tensor  # [rows, in]
    linears: list[LinearOp]


@dataclass(frozen=True)
class NormOp:
    """RMS norm, or layer norm if it is centred."""

    x: Tensor  # [rows, groups, width]
    y: Tensor
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    is_centred: bool = False


class AttentionParams(NamedTuple):
    """How an attention layer scores a key: cap * tanh(scale * q·k / cap), within its window."""

    scale: float
    cap: float | None = None
    window: int | None = None  # tokens, the query's own included


@dataclass(frozen=True)
class AttentionOp:
    """Paged causal attention, which also writes the keys and values to the cache."""

    query: Tensor  # [rows, heads, size], with each row's heads end to end
    key: Tensor
    value: Tensor
    y: Tensor
    params: AttentionParams
    cache: Any


@dataclass(frozen=True)
class ElementwiseOp:
    """An elementwise function. One that takes a single value ignores `b`."""

    function: ElementwiseFunction
    a: Tensor  # [rows, groups, width]
    b: Tensor
    y: Tensor


Operation = LinearGroup | NormOp | AttentionOp | ElementwiseOp


WeightT = TypeVar("WeightT")
AdapterT = TypeVar("AdapterT")
SegmentsT = TypeVar("SegmentsT")
MetadataT = TypeVar("MetadataT")
CacheT = TypeVar("CacheT")


class KernelProgram(Protocol):
    """Operations that `Kernels.compile` has made ready to run."""

    def run(self, operations: range, rows: int, segments: Any, metadata: Any) -> None:
        """Run a range of the operations, on the first `rows` rows of their tensors."""


class Kernels(Protocol[WeightT, AdapterT, SegmentsT, MetadataT, CacheT]):
    """One device's kernels. Any thread may pack, but only one at a time may call the rest."""

    # Of activations. Norms' weights and biases are on that device too, but in float32.
    device: torch.device
    dtype: torch.dtype
    step_tokens: int  # the most in a step. More is no faster, and stalls decoding for longer

    def pack_weight(self, weight: Tensor) -> WeightT:
        """Copy an [out, in] matrix, with all the precision of `dtype`. The result is hashable."""

    def pack_adapter(self, weights: Sequence[LoraWeights]) -> AdapterT:
        """Copy an adapter, given by module index. Each module keeps its own rank."""

    def kv_cache_budget(self, adapter_bytes: int) -> int | None:
        """Return the device's bytes that the KV cache may take, or None on the host.

        Room is left for adapters whose canonical files add up to `adapter_bytes`.
        """

    def new_kv_cache(self, num_pages: int, num_heads: int, head_size: int) -> CacheT:
        """Allocate one layer's keys and values."""

    def step(self, spans: Sequence[TokenSpan]) -> AbstractContextManager[MetadataT]:
        """Begin a forward pass, and give the metadata that its attention layers share."""

    def segment(self, adapters: Sequence[AdapterT | None]) -> SegmentsT:
        """Group rows by adapter, for `lora_linear`. The caller must keep the adapters alive."""

    def embed(self, ids: Tensor, weight: WeightT) -> Tensor:
        """Return those rows of W, so that a tied embedding and head are stored once."""

    def linear(self, x: Tensor, weight: WeightT) -> Tensor:
        """Return x Wᵀ: [..., in] to [..., out]."""

    def lora_linear(self, x: Tensor, weight: WeightT, module: int, segments: SegmentsT) -> Tensor:
        """Return x Wᵀ with each row's own LoRA for that module applied, if it has any."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        cache: CacheT,
        metadata: MetadataT,
    ) -> Tensor:
        """Write keys and values to the cache, then attend causally. All are [rows, heads, size]."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Return weight * x / sqrt(mean(x²) + epsilon), over the last dimension."""

    def compile(self, operations: Sequence[Operation]) -> KernelProgram:
        """Make operations ready to be run many times, with no Python between them."""

    def close(self) -> None:
        """End any threads."""


AnyKernels = Kernels[Any, Any, Any, Any, Any]
