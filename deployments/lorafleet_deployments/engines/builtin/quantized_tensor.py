"""Carries a quantized weight through transformers' loading to our layers, without widening it."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lorafleet_deployments.engines.builtin.kernels.interface import Weight
from lorafleet_deployments.models import stored
from lorafleet_deployments.models.quantized import QuantizedWeight

aten = torch.ops.aten


class QuantizedTensor(Tensor):
    """A tensor that takes no memory, and stands for a quantized weight or for its transpose.

    It stays so when it is cast, transposed, or joined with others into a stack of experts. Any
    other operation computes with its exact values, in float32.
    """

    weight: QuantizedWeight
    is_transposed: bool

    def __new__(
        cls, weight: QuantizedWeight, dtype: torch.dtype, is_transposed: bool = False
    ) -> Self:
        *experts, outputs, inputs = weight.shape
        shape = (*experts, inputs, outputs) if is_transposed else weight.shape
        tensor: Self = cls._make_wrapper_subclass(cls, shape, dtype=dtype)
        tensor.weight, tensor.is_transposed = weight, is_transposed
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if (result := _keep_quantized(operation, arguments, options)) is not None:
            return result
        arguments, options = tree_map_only(cls, widen, (arguments, options))
        return operation(*arguments, **options)


def widen(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor with the same values."""
    if not isinstance(tensor, QuantizedTensor):
        return tensor
    values = torch.from_numpy(tensor.weight.dequantize())
    return values.mT if tensor.is_transposed else values


def as_weight(tensor: Tensor) -> Weight:
    """Return what the kernels pack for [..., out, in]. Their blocks must lie along the inputs."""
    if isinstance(tensor, QuantizedTensor) and not tensor.is_transposed:
        return tensor.weight
    return widen(tensor)


def _keep_quantized(operation: Any, arguments: Any, options: Any) -> QuantizedTensor | None:
    """Return an operation's result, if it needs no values."""
    x, *rest = arguments
    if operation in (aten.stack.default, aten.cat.default):
        return _join(x, *rest, is_stacking=operation is aten.stack.default)
    if not isinstance(x, QuantizedTensor):
        return None
    if operation in (aten.alias.default, aten.detach.default, aten._to_copy.default):
        return QuantizedTensor(x.weight, options.get("dtype") or x.dtype, x.is_transposed)
    if (operation is aten.permute.default and rest == [[1, 0]]) or (
        operation is aten.transpose.int and {dim % x.ndim - x.ndim for dim in rest} == {-1, -2}
    ):
        return QuantizedTensor(x.weight, x.dtype, not x.is_transposed)
    return None


def _join(parts: list[Tensor], dim: int = 0, *, is_stacking: bool) -> QuantizedTensor | None:
    weights = [x.weight for x in parts if isinstance(x, QuantizedTensor) and not x.is_transposed]
    kinds = {(weight.format, weight.shape[:-2], weight.shape[-1]) for weight in weights}
    if len(weights) < len(parts) or len(kinds) > 1:
        return None
    first = parts[0]
    if is_stacking and dim == 0 and first.ndim == 2 and len({x.shape for x in parts}) == 1:
        return QuantizedTensor(stored.stack(weights), first.dtype)
    if not is_stacking and dim % first.ndim == first.ndim - 2:
        return QuantizedTensor(stored.concatenate(weights), first.dtype)
    return None
