"""The CPU's kernels behind the common interface. Importing this compiles them, or loads them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from deployments.engines.builtin.kernels.cpu import attention, linear, packing, rowwise
from deployments.engines.builtin.kernels.cpu.packing import PackedAdapter, PackedWeight
from deployments.engines.builtin.kernels.cpu.team import Team
from deployments.engines.builtin.kernels.interface import Factors, Kernels, Span


@dataclass(frozen=True)
class Plan:
    segments: linear.Segments
    blocks: attention.Blocks


class CpuKernels(Kernels[PackedWeight, PackedAdapter, Plan, Tensor]):
    """The kernels work by address: activations must be float32, and shapes must agree."""

    def __init__(self, threads: int) -> None:
        self._team = Team(threads)

    def pack_weight(self, weight: Tensor) -> PackedWeight:
        return packing.pack_weight(weight)

    def pack_adapter(self, factors: Sequence[Factors | None]) -> PackedAdapter:
        return packing.pack_adapter(factors)

    def new_cache(self, num_pages: int, num_heads: int, head_size: int) -> Tensor:
        return attention.new_cache(num_pages, num_heads, head_size)

    @contextmanager
    def step(self, spans: Sequence[Span[PackedAdapter]]) -> Iterator[Plan]:
        with self._team.awake():
            yield Plan(linear.Segments(spans), attention.Blocks(spans))

    def embed(self, ids: Tensor, weight: PackedWeight) -> Tensor:
        return packing.unpack_rows(weight, ids)

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return linear.linear(self._team, x, weight, 0, linear.Segments([]))

    def lora_linear(self, x: Tensor, weight: PackedWeight, module: int, plan: Plan) -> Tensor:
        return linear.linear(self._team, x, weight, module, plan.segments)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, cache: Tensor, plan: Plan
    ) -> Tensor:
        return attention.attend(self._team, query, key, value, scale, cache, plan.blocks)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rowwise.rms_norm(x, weight, epsilon)

    def close(self) -> None:
        self._team.close()
