"""Finds runs of a trace's operations that one kernel can do.

Even in a graph, a launch takes microseconds, and transformers' layers have about twenty small ones.
A fused run leaves out its intermediate results, so nothing after it may read them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cuda import rowwise
from lorafleet_deployments.engines.builtin.kernels.interface import ElementwiseOp, NormOp, Operation


class Fusion(NamedTuple):
    length: int  # operations
    launch: Callable[[int], None]  # takes the number of rows


def find_fusions(operations: Sequence[Operation]) -> dict[int, Fusion]:
    """Return the fusions, by the index of their first operation."""
    found = {start: _fuse(operations[start : start + 6]) for start in range(len(operations))}
    return {start: fusion for start, fusion in found.items() if fusion}


def _fuse(operations: Sequence[Operation]) -> Fusion | None:
    operations = list(takewhile(_is_contiguous, operations))
    match operations:
        case [ElementwiseOp("add") as add, NormOp() as norm, *_] if _is_same(add.y, norm.x):
            return Fusion(2, partial(rowwise.normalise, norm, residual=add))
        case [ElementwiseOp("silu" | "gelu") as act, ElementwiseOp("multiply", a, b, y), *_]:
            if y.shape[1] == act.lifetime == 1 and _is_same(act.y, a) != _is_same(act.y, b):
                return Fusion(2, partial(rowwise.gate, act, b if _is_same(act.y, a) else a, y))
        case [  # x * cos + cat(-upper half of x, lower half) * sin
            ElementwiseOp("multiply", x, cos, straight),
            ElementwiseOp("multiply", upper, minus_one, negated),
            ElementwiseOp("multiply", first_source, first_one, first),
            ElementwiseOp("multiply", lower, second_one, second),
            ElementwiseOp("multiply", swapped, sin, crossed),
            ElementwiseOp("add", left, right, y),
        ] if x.shape[2] % 2 == 0:
            reads = lower, upper, first_source, first, second, left, right
            expected = *x.chunk(2, 2), negated, *swapped.chunk(2, 2), straight, crossed
            factors = (minus_one, -1), (first_one, 1), (second_one, 1)
            steps = [op for op in operations[:5] if isinstance(op, ElementwiseOp)]
            if (
                all(map(_is_same, reads, expected))
                and all(_is_constant(*each) for each in factors)
                and all(index + op.lifetime <= 5 for index, op in enumerate(steps))
            ):
                return Fusion(6, partial(rowwise.rotate, x, cos, sin, y))
    return None


def _is_contiguous(op: Operation) -> bool:
    return not isinstance(op, ElementwiseOp) or all(x.stride(2) == 1 for x in (op.a, op.b, op.y))


def _is_same(a: Tensor, b: Tensor) -> bool:
    """Whether two views are of the same values."""
    corners = [(x.data_ptr(), x[-1, 0].data_ptr(), x[0, -1].data_ptr(), x.shape) for x in (a, b)]
    return corners[0] == corners[1]


def _is_constant(x: Tensor, value: int) -> bool:
    return x.stride(0) == 0 and bool((x[0] == value).all())
