"""An engine's estimate of the memory that one replica takes."""

from dataclasses import dataclass

import torch

from lorafleet_deployments.protocol import EngineSettings


@dataclass(frozen=True)
class MemoryEstimate:
    """Sizes in bytes. Up to `context` they are for each device, or on a CPU for each rank."""

    weights: int
    adapters: int  # those that are loaded
    working: int  # an allowance for activations, graphs and the driver
    kv_cache: int  # the pool's `kv_cache`, or else what is left
    context: int  # the part of the KV cache that a request of `context_length` takes
    slots: int
    host: int  # what the model and the caches add to the replica's processes
    checkpoint: int  # the weights' files
    notes: tuple[str, ...] = ()  # what could not be counted

    @property
    def least(self) -> int:
        """The memory with which the replica starts and can hold one whole context."""
        return self.weights + self.adapters + self.working + max(self.kv_cache, self.context)


def itemsize(settings: EngineSettings) -> int:
    """Return the size of one value in the pool's dtype."""
    return int(getattr(torch, settings.dtype).itemsize)
