"""What a recording holds: the kernels' operations, and what is left to Python between them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.operations import Operation, Products
from lorafleet_deployments.engines.builtin.layers.layer import Replaceable

ROW_FIELDS = ("x", "a", "b", "query", "key", "value", "y")


@dataclass(frozen=True)
class Call:
    """A module that runs as transformers wrote it, such as the rotary embedding."""

    function: Callable[..., Any]  # of the inputs, each as [1, rows, ...]
    inputs: list[Tensor]
    outputs: list[Tensor]


@dataclass(frozen=True)
class Amend:
    """Needed only in steps where an adapter has replaced that module."""

    site: Replaceable
    x: Tensor
    y: Tensor


Step = Operation | Call | Amend


@dataclass(frozen=True)
class Recording:
    """Of one token. A tensor that is no step's output, and no input, is a constant."""

    steps: list[Step]
    ids: Tensor
    positions: Tensor
    hidden: Tensor
    varying: set[int]  # the storage of all that is not a constant


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def with_tensors(step: Step, change: Callable[[Tensor], Tensor]) -> Step:
    """A copy, with each tensor that has rows changed."""
    if isinstance(step, Call):
        return Call(step.function, [*map(change, step.inputs)], [*map(change, step.outputs)])
    if isinstance(step, Products):
        return Products(change(step.x), [replace(p, y=change(p.y)) for p in step.products])
    changed: dict[str, Any] = {n: change(getattr(step, n)) for n in ROW_FIELDS if hasattr(step, n)}
    return replace(step, **changed)


def tensors_of(step: Step) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    with_tensors(step, note)
    return found
