"""What all of a model's layers share, and what an adapter needs of one."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from lorafleet_deployments.engines.builtin.kernels.interface import AnyKernels, LoraWeights
from lorafleet_deployments.engines.builtin.lora_batch import AdapterBuilder
from lorafleet_deployments.engines.builtin.quantized_tensor import as_weight
from lorafleet_deployments.engines.builtin.tracing import Tracer
from lorafleet_store.tensors.module_update import ModuleUpdate


class LayerContext:
    """One model's kernels and tracer."""

    def __init__(self, kernels: AnyKernels) -> None:
        self.kernels = kernels
        self.tracer = Tracer(kernels)
        self.num_modules = 0

    def next_index(self, count: int = 1) -> int:
        """Return the first of the indices under which a new layer finds its part of an adapter."""
        self.num_modules += count
        return self.num_modules - count

    def load_weight(self, weight: Tensor) -> Any:
        """Put one of the base's matrices on the device."""
        return self.kernels.to_device(self.kernels.pack_weight(as_weight(weight)))

    def load_experts(self, weights: Tensor) -> Any:
        """Put one of the base's stacks of matrices on the device."""
        return self.kernels.to_device(self.kernels.pack_experts(as_weight(weights)))

    def load_vector(self, values: Tensor) -> Tensor:
        """Put one of the base's biases or other small weights on the device, in float32."""
        copy = values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return self.kernels.to_device(copy)


class AdaptableLayer(nn.Module):
    """A layer that adapters may change."""

    kind: Literal["linear", "embedding", "head", "experts", "norm"]  # as in a base's record
    shape: tuple[int, ...]
    is_switchable = True  # activation tokens can turn its LoRA on part of the way into a sequence

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        """Add an update that fits to an adapter on the host. Any thread may call this."""
        raise NotImplementedError


def lora_weights(update: ModuleUpdate) -> LoraWeights:
    """Return views of the adapter's mapped file. Whatever is kept must be copied."""
    parts = update.a, update.b, update.gain, update.bias_delta
    return LoraWeights(*(None if part is None else torch.from_numpy(part) for part in parts))


def as_row(x: Tensor, *shape: int) -> Tensor:
    """Return one token's tensor as [1, *shape], copied if its last dimension is not contiguous."""
    row = x.reshape(1, *shape)
    return row if row.stride(-1) == 1 or row.shape[-1] == 1 else row.contiguous()
