"""What all of a model's layers share, and what an adapter needs of one."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lorafleet_deployments.engines.builtin.kernels.interface import AnyKernels, LoraWeights
from lorafleet_deployments.engines.builtin.lora_batch import AdapterBuilder
from lorafleet_deployments.engines.builtin.quantized_tensor import as_weight
from lorafleet_deployments.engines.builtin.tracing import Tracer
from lorafleet_store.tensors.module_update import ModuleUpdate


class Quantization(NamedTuple):
    """How a base's weights are quantized as they are loaded."""

    bits: int
    input_scales: Mapping[int, Tensor] = {}  # by layer index


class LayerContext:
    """One model's kernels and tracer."""

    def __init__(self, kernels: AnyKernels, quantization: Quantization | None = None) -> None:
        self.kernels = kernels
        self.tracer = Tracer(kernels)
        self.num_modules = 0
        self._quantization = quantization

    def next_index(self, count: int = 1) -> int:
        """Return the first of the indices under which a new layer finds its part of an adapter."""
        self.num_modules += count
        return self.num_modules - count

    def load_weight(self, weight: Tensor, index: int | None = None) -> Any:
        """Put one of the base's matrices, or stacks of them, on the device.

        It is quantized as the pool asks, if it comes with its layer's index.
        """
        kernels, source = self.kernels, as_weight(weight)
        if self._quantization and index is not None:
            bits, input_scales = self._quantization
            return kernels.to_device(kernels.quantize(source, bits, input_scales.get(index)))
        pack = kernels.pack_weight if weight.ndim == 2 else kernels.pack_experts
        return kernels.to_device(pack(source))

    def load_table(self, weight: Tensor) -> Any:
        """Put the embedding or the head on the device. Their errors count most: 8 bits at least."""
        if not self._quantization:
            return self.load_weight(weight)
        return self.kernels.to_device(self.kernels.quantize(as_weight(weight), 8))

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
