"""From the torch operations that models use between their layers, to the kernels' own."""

from typing import Any

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.operations import Function, Map

aten = torch.ops.aten


class UnknownOperationError(Exception):
    pass


def translate(operation: Any, arguments: Any, options: dict[str, Any], y: Any) -> list[Map]:
    match operation, arguments, options:
        case aten.add.Tensor, (a, b), {} if not options:
            return [_map("add", a, b, y)]
        case aten.mul.Tensor, (a, b), _:
            return [_map("multiply", a, b, y)]
        case aten.neg.default, (a,), _:
            return [_map("multiply", a, -1, y)]
        case aten.clone.default, (a,), _:
            return [_map("multiply", a, 1, y)]
        case aten.cat.default, (parts, dimension), _ if dimension in (-1, y.dim() - 1):
            places = y.split([part.shape[-1] for part in parts], -1)
            pairs = zip(parts, places, strict=True)
            return [_map("multiply", part, 1, place) for part, place in pairs if part.numel()]
        case aten.silu.default, (a,), _:
            return [_map("silu", a, a, y)]
        case aten.gelu.default, (a,), {"approximate": "tanh"}:
            return [_map("gelu", a, a, y)]
    raise UnknownOperationError


def as_row(tensor: Tensor, *shape: int) -> Tensor:
    """One token's tensor as [1, *shape], in the same memory."""
    try:
        row = tensor.view(1, *shape)
    except RuntimeError:
        raise UnknownOperationError from None
    if not row.is_floating_point() or (row.stride(-1) != 1 and shape[-1] != 1):
        raise UnknownOperationError
    return row


def _map(function: Function, a: Any, b: Any, y: Tensor) -> Map:
    if not y.dim() or not y.is_floating_point():
        raise UnknownOperationError
    width = y.shape[-1]
    operands = (x if isinstance(x, Tensor) else y.new_full([width], x) for x in (a, b, y))
    return Map(function, *(as_row(x.expand_as(y), -1, width) for x in operands))
