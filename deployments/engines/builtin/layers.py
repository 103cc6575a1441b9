"""Stand-ins for the parts of a transformers model that run on our kernels."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from deployments.engines.builtin.kernels.interface import Kernels

AnyKernels = Kernels[Any, Any, Any, Any]
PAGED_ATTENTION = "lorafleet_paged"


@dataclass
class Context:
    """What one model's layers share. transformers hands a linear layer nothing but its input."""

    kernels: AnyKernels
    caches: list[Any]  # by layer
    plan: Any = None  # of the step under way


class Layer(nn.Module):
    def __call__(self, x: Tensor) -> Any:
        return self.forward(x)  # skips the search for hooks, hundreds of times a step


class LoraLinear(Layer):
    def __init__(self, original: nn.Linear, number: int, context: Context) -> None:
        super().__init__()
        self._weight = context.kernels.pack_weight(original.weight)
        self._bias = None if original.bias is None else original.bias.float().clone()
        self._number = number
        self._context = context

    def forward(self, x: Tensor) -> Tensor:
        y = self._context.kernels.lora_linear(x, self._weight, self._number, self._context.plan)
        return y if self._bias is None else y.add_(self._bias)


class RmsNorm(Layer):
    def __init__(self, original: Any, kernels: AnyKernels) -> None:
        super().__init__()
        self._weight = original.weight.float().clone()
        self._epsilon = original.variance_epsilon
        self._kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._epsilon)


class Embedding(Layer):
    def __init__(self, weight: Any, kernels: AnyKernels) -> None:
        super().__init__()
        self._weight = weight
        self._kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.embed(x, self._weight)


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    scaling: float,
    context: Context,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers sees a step as one long sequence, and gives [1, heads, rows, size]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    cache = context.caches[module.layer_idx]
    return context.kernels.attend(query, key, value, scaling, cache, context.plan), None


AttentionInterface.register(PAGED_ATTENTION, paged_attention)
