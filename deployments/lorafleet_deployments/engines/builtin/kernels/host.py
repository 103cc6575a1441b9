"""What the kernels that run on the host have in common: no copies, no graphs, and plain experts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.interface import (
    AdapterT,
    CacheT,
    Graph,
    Kernels,
    MetadataT,
    SegmentsT,
    T,
    WeightT,
)


class ExpertBatch(NamedTuple):
    """The rows that chose one expert."""

    expert: int
    rows: Tensor
    choices: Tensor  # which of each row's choices it was
    segments: Any


class HostKernels(Kernels[WeightT, AdapterT, SegmentsT, MetadataT, CacheT]):
    """Implements part of `Kernels`. A subclass's segments must give a row's adapter by index."""

    device, dtype = torch.device("cpu"), torch.float32
    graph_sizes = ()

    def pack_experts(self, weights: Tensor) -> list[WeightT]:
        return [self.pack_weight(weight) for weight in weights]

    def to_device(self, packed: T) -> T:
        return packed

    def upload(self, integers: ArrayLike) -> Tensor:
        return torch.from_numpy(np.array(integers, np.int64))

    def memory(self) -> None:
        return None

    def route(self, expert_ids: Tensor, num_experts: int, segments: Any) -> list[ExpertBatch]:
        batches = []
        for expert in expert_ids.unique().tolist():
            rows, choices = torch.where(expert_ids == expert)
            adapters = [segments[row] for row in rows.tolist()]
            batches.append(ExpertBatch(expert, rows, choices, self.segment(adapters)))
        return batches

    def expert_linear(
        self, x: Tensor, weights: list[WeightT], module: int, routing: list[ExpertBatch]
    ) -> Tensor:
        outputs = [
            self.lora_linear(x[rows, choices], weights[expert], module + expert, segments)
            for expert, rows, choices, segments in routing
        ]
        y = torch.empty(*x.shape[:2], outputs[0].shape[1])
        for batch, output in zip(routing, outputs, strict=True):
            y[batch.rows, batch.choices] = output
        return y

    def capture(
        self, launch: Callable[[], None], segments: SegmentsT, metadata: MetadataT
    ) -> Graph:
        raise NotImplementedError("There are no graph sizes on the host.")
