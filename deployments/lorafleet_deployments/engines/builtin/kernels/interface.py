"""The interface that each device's kernels implement, and the operations of a traced step.

Tensors go in and come out. Packed weights and adapters are in each device's own format.

In an operation, each tensor's first dimension is the step's rows, and its last is contiguous. Only
attention reads other rows than its own.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch
from numpy.typing import ArrayLike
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


@dataclass(slots=True)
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
Graph = Callable[[Any, Any], None]  # takes a step's segments and attention metadata

T = TypeVar("T")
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
    """One device's kernels. Packing is done on the host, and `to_device` takes it from there.

    Any thread may do those two, but only one at a time may call the rest. The rest never wait for
    the device, so the host can run a step ahead of it.
    """

    # Of activations. Norms' weights and biases are on that device too, but in float32.
    device: torch.device
    dtype: torch.dtype
    step_tokens: int  # the most in a step. More is no faster, and stalls decoding for longer
    graph_sizes: tuple[int, ...]  # the ascending numbers of rows that steps are padded to, if any

    def pack_weight(self, weight: Tensor) -> WeightT:
        """Lay out an [out, in] matrix, with all the precision of `dtype`."""

    def pack_experts(self, weights: Tensor) -> Any:
        """Lay out [experts, out, in], for `expert_linear`."""

    def pack_adapter(
        self, weights: Sequence[LoraWeights], has_expert_lora: bool = False
    ) -> AdapterT:
        """Copy an adapter, given by module index. Each module keeps its own rank."""

    def to_device(self, packed: T) -> T:
        """Return tensors or what was packed, nested in any tuples and dicts, on the device."""

    def upload(self, integers: ArrayLike) -> Tensor:
        """Return a step's token ids or indices on the device."""

    def memory(self) -> tuple[int, int] | None:
        """Return the device's total bytes and those in use, or None on the host."""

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

    def route(self, expert_ids: Tensor, num_experts: int, segments: SegmentsT) -> Any:
        """Group rows by the experts that they chose, which are [rows, choices]."""

    def expert_linear(self, x: Tensor, weights: Any, module: int, routing: Any) -> Tensor:
        """Apply `lora_linear` to [rows, choices, in], each choice with its own expert's weight.

        The first expert's module index is `module`, and the others' follow it.
        """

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

    def capture(
        self, launch: Callable[[], None], segments: SegmentsT, metadata: MetadataT
    ) -> Graph:
        """Record what `launch` runs with these segments and metadata, to repeat it with others.

        Those may have any spans and adapters within the rows that were launched. But a graph
        applies adapters only if it was captured with one.
        """

    def close(self) -> None:
        """End any threads."""


AnyKernels = Kernels[Any, Any, Any, Any, Any]
