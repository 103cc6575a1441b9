"""What a device must provide. Tensors go in and come out; packed forms are the device's own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

PAGE_SIZE = 32  # tokens

Weight = TypeVar("Weight")
Adapter = TypeVar("Adapter")
Plan = TypeVar("Plan")
Cache = TypeVar("Cache")


class Factors(NamedTuple):
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank], with the scale folded in


@dataclass(frozen=True)
class Span(Generic[Adapter]):
    """Consecutive tokens of one sequence. A step's rows are its spans, end to end."""

    start: int  # the first token's position; all before it are in the cache
    length: int
    pages: Sequence[int]  # enough for start + length tokens
    adapter: Adapter | None


class Kernels(Protocol[Weight, Adapter, Plan, Cache]):
    """`pack_adapter` may be called from any thread, the rest from one thread at a time."""

    def pack_weight(self, weight: Tensor) -> Weight:
        """Copy an [out, in] matrix, losing nothing."""

    def pack_adapter(self, factors: Sequence[Factors | None]) -> Adapter:
        """Copy an adapter, given by module number. Each module keeps its own rank."""

    def new_cache(self, num_pages: int, num_heads: int, head_size: int) -> Cache:
        """Make room for one layer's keys and values."""

    def step(self, spans: Sequence[Span[Adapter]]) -> AbstractContextManager[Plan]:
        """Work out what the layers of one forward pass share. The plan is valid inside."""

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        """Return those rows of W, so that a tied embedding and head are stored once."""

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        """Return x Wᵀ: [..., in] to [..., out]."""

    def lora_linear(self, x: Tensor, weight: Weight, module: int, plan: Plan) -> Tensor:
        """Return x Wᵀ + x Aᵀ Bᵀ, where each row has its own span's factors, or none."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, cache: Cache, plan: Plan
    ) -> Tensor:
        """Write keys and values to the cache, then attend causally. All are [rows, heads, size]."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Return weight * x / sqrt(mean(x²) + epsilon), over the last dimension."""

    def close(self) -> None:
        """End any threads."""
