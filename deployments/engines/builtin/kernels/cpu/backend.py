"""The CPU's kernels behind the common interface. Importing this compiles them, or loads them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from deployments.engines.builtin.kernels.cpu import attention, linear, packing, rowwise
from deployments.engines.builtin.kernels.cpu.attention import Blocks
from deployments.engines.builtin.kernels.cpu.linear import Segments
from deployments.engines.builtin.kernels.cpu.packing import PackedAdapter, PackedWeight
from deployments.engines.builtin.kernels.cpu.team import Team
from deployments.engines.builtin.kernels.interface import Kernels, Span, Terms


class CpuKernels(Kernels[PackedWeight, PackedAdapter, Segments, Blocks, Tensor]):
    """The kernels work by address: activations must be float32, and shapes must agree."""

    def __init__(self, threads: int) -> None:
        self._team = Team(threads)

    def pack_weight(self, weight: Tensor) -> PackedWeight:
        return packing.pack_weight(weight)

    def pack_adapter(self, terms: Sequence[Terms]) -> PackedAdapter:
        return packing.pack_adapter(terms)

    def new_cache(self, num_pages: int, num_heads: int, head_size: int) -> Tensor:
        return attention.new_cache(num_pages, num_heads, head_size)

    @contextmanager
    def step(self, spans: Sequence[Span]) -> Iterator[Blocks]:
        with self._team.awake():
            yield Blocks(spans)

    def segment(self, adapters: Sequence[PackedAdapter | None]) -> Segments:
        return Segments(adapters)

    def embed(self, ids: Tensor, weight: PackedWeight) -> Tensor:
        return packing.unpack_rows(weight, ids)

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return linear.linear(self._team, x, weight, 0, Segments([]))

    def lora_linear(
        self, x: Tensor, weight: PackedWeight, module: int, segments: Segments
    ) -> Tensor:
        return linear.linear(self._team, x, weight, module, segments)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, cache: Tensor, plan: Blocks
    ) -> Tensor:
        return attention.attend(self._team, query, key, value, scale, cache, plan)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rowwise.rms_norm(x, weight, epsilon)

    def close(self) -> None:
        self._team.close()
