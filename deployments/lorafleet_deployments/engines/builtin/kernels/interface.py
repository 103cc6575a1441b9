"""The interface that each device's kernels implement, and the operations of a traced step.

Tensors go in and come out. Packed weights and adapters are in each device's own format.

In an operation, each of the `ROW_FIELDS` has the step's rows as its first dimension. Its last is
contiguous, except in an `ElementwiseOp`. Only an operation with a cache reads other rows.

All caches lie in one pool of equal blocks. A block holds a page of several layers, or a part of one
sequence's state.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from math import inf
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lorafleet_deployments.models.quantized import QuantizedWeight

PAGE_SIZE = 32  # tokens in a page of the KV cache
# The most in a step, by device. More is no faster, and stalls decoding for longer.
STEP_TOKENS = {"cpu": 288, "cuda": 2048}
CONV_CHANNELS = 256  # in one piece of a convolution's state
ElementwiseFunction = Literal[
    "add", "subtract", "multiply", "minimum", "maximum", "sigmoid", "silu", "gelu", "softplus"
]  # GELU by its tanh form
ROW_FIELDS = ("x", "a", "b", "query", "key", "value", "expert_ids", "log_decay", "beta", "y")
ROW_SLACK = 32  # values after each row of a linear layer's output, which kernels may overwrite

Weight = Tensor | QuantizedWeight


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
    # Each page table's blocks, equally many and enough for start + length tokens.
    pages: Sequence[Sequence[int]]
    # The blocks of its state after so many of these tokens, from none to all. The first is read
    # unless `start` is 0, and the others are written.
    states: Sequence[tuple[int, Sequence[int]]] = ()


class PagedCache(NamedTuple):
    """One layer's keys and values."""

    pages: Tensor  # [blocks, PAGE_SIZE * heads * (key size + value size)], in the kernels' order
    table: int  # which of a span's page tables it goes by


class StateCache(NamedTuple):
    """One layer's part of each sequence's state, in pieces that each lie within a block."""

    blocks: Tensor  # the whole pool, as float32
    places: Tensor  # [pieces, 2]: which of a state's blocks each is in, and at which value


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
class ExpertLinearOp:
    """A linear layer with LoRA, where each of a row's choices has its own expert's weight."""

    x: Tensor  # [rows, choices, in]
    expert_ids: Tensor  # [rows, choices]
    y: Tensor  # [rows, choices, out]
    weights: Any  # packed
    module: int  # the first expert's index in each adapter. The others' follow it
    bias: Tensor | None = None  # [experts, out]


@dataclass(frozen=True)
class NormOp:
    """RMS norm, or layer norm if it is centred."""

    x: Tensor  # [rows, groups, width]
    y: Tensor
    weight: Tensor  # [width], or [groups, width]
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
    value: Tensor  # its size may differ from the keys'
    y: Tensor
    params: AttentionParams
    sinks: Tensor | None = None  # [heads]: a score that takes part in the softmax, with no value
    is_stored: bool = False  # an earlier layer has written these keys and values to this cache
    cache: Any = None  # a `PagedCache`, once the trace has shown how much the model needs


@dataclass(frozen=True)
class ConvolutionOp:
    """A causal convolution of each channel. A piece of its state is some channels' last inputs."""

    x: Tensor  # [rows, channels]
    y: Tensor
    weight: Tensor  # [taps, channels], with the newest token's last
    bias: Tensor | None
    cache: Any = None  # a `StateCache`, likewise

    @property
    def piece_sizes(self) -> list[int]:
        taps, channels = self.weight.shape
        return [(taps - 1) * CONV_CHANNELS] * -(-channels // CONV_CHANNELS)


@dataclass(frozen=True)
class RecurrenceOp:
    """Linear attention, as in Mamba 2 and the gated delta rule. A piece is one head's matrix S.

    Each token does  S = exp(log_decay) * S;  S += beta * key ⊗ value;  y = query · S.  The delta
    rule first takes key · S from the value.
    """

    query: Tensor  # [rows, groups, key size]. Each group serves as many consecutive heads
    key: Tensor
    value: Tensor  # [rows, heads, value size]
    log_decay: Tensor  # [rows, heads]
    beta: Tensor
    y: Tensor
    is_delta_rule: bool
    cache: Any = None

    @property
    def piece_sizes(self) -> list[int]:
        _, num_heads, value_size = self.value.shape
        return [self.key.shape[2] * value_size] * num_heads


@dataclass(frozen=True)
class ElementwiseOp:
    """An elementwise function. One that takes a single value ignores `b`."""

    function: ElementwiseFunction
    a: Tensor  # [rows, groups, width]
    b: Tensor
    y: Tensor
    lifetime: float = inf  # how many operations later y's memory is last used


Operation = (
    LinearGroup
    | ExpertLinearOp
    | NormOp
    | AttentionOp
    | ConvolutionOp
    | RecurrenceOp
    | ElementwiseOp
)
Graph = Callable[[Any, Any], None]  # takes a step's segments and attention metadata

T = TypeVar("T")
WeightT = TypeVar("WeightT")
AdapterT = TypeVar("AdapterT")
SegmentsT = TypeVar("SegmentsT")
MetadataT = TypeVar("MetadataT")


class KernelProgram(Protocol):
    """Operations that `Kernels.compile` has made ready to run."""

    def run(self, operations: range, rows: int, segments: Any, metadata: Any) -> None:
        """Run a range of the operations, on the first `rows` rows of their tensors."""


class Kernels(Protocol[WeightT, AdapterT, SegmentsT, MetadataT]):
    """One device's kernels. Packing is done on the host, and `to_device` takes it from there.

    Any thread may do those two, but only one at a time may call the rest. The rest never wait for
    the device, so the host can run a step ahead of it.
    """

    # Of activations. Norms' weights and biases are on that device too, but in float32.
    device: torch.device
    dtype: torch.dtype
    step_tokens: int
    graph_sizes: tuple[int, ...]  # the ascending numbers of rows that steps are padded to, if any

    def loading_base(self) -> AbstractContextManager[None]:
        """Say that the weights which are packed meanwhile will all be kept equally long."""
        return nullcontext()

    def pack_weight(self, weight: Weight) -> WeightT:
        """Lay out an [out, in] matrix, with all the precision of `dtype`, or still quantized."""

    def pack_experts(self, weights: Weight) -> Any:
        """Lay out [experts, out, in], for an `ExpertLinearOp`."""

    def quantize(self, weight: Weight, bits: int, input_scales: Tensor | None = None) -> Any:
        """Lay out a matrix or experts in 4 or 8 bits. Products with it may round their inputs too.

        Its columns are multiplied by `input_scales` first, and its inputs are divided by them.
        """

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

    def allocate(self, num_bytes: int) -> Tensor:
        """Return bytes for the caches, with any content."""

    def step(self, spans: Sequence[TokenSpan]) -> AbstractContextManager[MetadataT]:
        """Begin a forward pass, and give the metadata by which its layers find their caches."""

    def segment(self, adapters: Sequence[AdapterT | None]) -> SegmentsT:
        """Group rows by adapter, for `lora_linear`. The caller must keep the adapters alive."""

    def embed(self, ids: Tensor, weight: WeightT) -> Tensor:
        """Return those rows of W, so that a tied embedding and head are stored once."""

    def linear(self, x: Tensor, weight: WeightT) -> Tensor:
        """Return x Wᵀ: [..., in] to [..., out]."""

    def lora_linear(self, x: Tensor, weight: WeightT, module: int, segments: SegmentsT) -> Tensor:
        """Return x Wᵀ with each row's own LoRA for that module applied, if it has any."""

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


AnyKernels = Kernels[Any, Any, Any, Any]


def read_rows(weight: Weight, rows: range) -> Tensor:
    """Return some of a weight's rows in float32. Experts' rows are end to end."""
    if isinstance(weight, QuantizedWeight):
        return torch.from_numpy(weight.dequantize(rows))
    if weight.ndim == 2:
        return weight[rows.start : rows.stop].float()
    indices = torch.arange(rows.start, rows.stop)
    return weight[indices // weight.shape[1], indices % weight.shape[1]].float()
