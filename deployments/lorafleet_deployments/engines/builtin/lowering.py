"""Turns the torch operations that models often use between layers into the kernels' own."""

from typing import Any

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.interface import (
    ElementwiseFunction,
    ElementwiseOp,
)

aten = torch.ops.aten

Step = tuple[ElementwiseFunction, Any, Any, Tensor]  # y = function(a, b)

BINARY: dict[Any, ElementwiseFunction] = {
    aten.add: "add",
    aten.sub: "subtract",
    aten.mul: "multiply",
}
UNARY: dict[Any, ElementwiseFunction] = {
    aten.sigmoid: "sigmoid",
    aten.silu: "silu",
    aten.softplus: "softplus",
}


def lower(operation: Any, arguments: Any, options: dict[str, Any], y: Any) -> list[ElementwiseOp]:
    """Return operations that give the same result for one token, or none if there are no such."""
    if not isinstance(y, Tensor) or not y.is_floating_point():
        return []
    steps = _steps(operation.overloadpacket, arguments, options, y)
    try:
        return [_elementwise(*step) for step in steps]
    except RuntimeError:  # its values do not lie in groups that are equally far apart
        return []


def _steps(operation: Any, arguments: Any, options: dict[str, Any], y: Tensor) -> list[Step]:
    match operation, arguments:
        case _, (a, b) if operation in BINARY and not options:
            return [(BINARY[operation], a, b, y)]
        case _, (a,) if operation in UNARY:
            return [(UNARY[operation], a, a, y)]
        case aten.gelu, (a,) if options == {"approximate": "tanh"}:
            return [("gelu", a, a, y)]
        case aten.neg, (a,):
            return [("multiply", a, -1, y)]
        case (aten.clone | aten._to_copy, (a,)) | (aten.copy, (_, a)):
            return [("multiply", a, 1, y)]
        case aten.pow, (a, int() | float() as exponent) if exponent == 2:
            return [("multiply", a, a, y)]
        case aten.relu, (a,):
            return [("maximum", a, 0, y)]
        case aten.clamp, (a, None, high):
            return [("minimum", a, high, y)]
        case aten.clamp, (a, low, high) if high is not None:
            return [("maximum", a, low, y), ("minimum", y, high, y)]
        case aten.cat, (parts, dimension):
            parts = [part for part in parts if part.numel()]
            places = y.split_with_sizes([part.shape[dimension] for part in parts], dimension)
            return [("multiply", part, 1, at) for part, at in zip(parts, places, strict=True)]
        case aten.stack, (parts, dimension):
            return [
                ("multiply", part, 1, at)
                for part, at in zip(parts, y.unbind(dimension), strict=True)
            ]
    return []


def _elementwise(function: ElementwiseFunction, a: Any, b: Any, y: Tensor) -> ElementwiseOp:
    shape = y.squeeze().shape or (1,)

    def as_groups(x: Tensor | float) -> Tensor:
        if isinstance(x, Tensor):
            return x.to(y.device).expand_as(y).view(1, -1, shape[-1])
        # In float32, which is how torch applies a number.
        values = torch.full(shape[-1:], x, dtype=torch.float32, device=y.device)
        return values.expand(shape).view(1, -1, shape[-1])

    return ElementwiseOp(function, as_groups(a), as_groups(b), as_groups(y))
