"""What the kernels that run on the host have in common: no copies, and no graphs."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.interface import (
    AdapterT,
    Graph,
    Kernels,
    MetadataT,
    SegmentsT,
    T,
    WeightT,
)


class HostKernels(Kernels[WeightT, AdapterT, SegmentsT, MetadataT]):
    """Implements part of `Kernels`."""

    device, dtype = torch.device("cpu"), torch.float32
    graph_sizes = ()

    def to_device(self, packed: T) -> T:
        return packed

    def upload(self, integers: ArrayLike) -> Tensor:
        return torch.from_numpy(np.array(integers, np.int64))

    def memory(self) -> None:
        return None

    def capture(
        self, launch: Callable[[], None], segments: SegmentsT, metadata: MetadataT
    ) -> Graph:
        raise NotImplementedError("There are no graph sizes on the host.")
