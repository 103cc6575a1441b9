"""Records what a model's own code does with one token.

Between its layers a model treats every token alike, so a trace of one token stands for any number
of rows. Our layers record themselves. Of the torch operations between them, the common ones become
the kernels' operations, and any other is mapped over the rows with `torch.vmap`. So a row can meet
another only in a cache, whatever the model's code does.

A traced tensor gets a first dimension for the rows, of size 1 here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lorafleet_deployments.engines.builtin.kernels.interface import (
    ROW_FIELDS,
    AnyKernels,
    ElementwiseOp,
    LinearGroup,
    LinearOp,
    Operation,
)
from lorafleet_deployments.engines.builtin.lowering import lower
from lorafleet_deployments.engines.builtin.support import unsupported

aten = torch.ops.aten

MAX_TOKEN_VALUES = 2**20  # in one tensor. A step has a buffer of that size for each of its rows


@dataclass(frozen=True)
class Call:
    """A return to Python. `function` takes the step's `LoraBatch` and its rows of the tensors."""

    function: Callable[..., object]
    tensors: list[Tensor]  # both what it reads and what it writes
    is_capturable: bool = False  # it runs the same for any adapters, and never waits for the device
    layer: int | None = None  # if set, it runs only when an adapter in the step overrides that


Node = Operation | Call


@dataclass(frozen=True)
class Trace:
    """One token's forward pass."""

    nodes: list[Node]
    ids: Tensor
    positions: Tensor
    hidden: Tensor
    variables: set[int]  # the storage of every tensor that is not a constant


class _TorchOp(NamedTuple):
    function: Any
    arguments: Any
    options: dict[str, Any]
    outputs: list[Tensor]


class Tracer(TorchDispatchMode):
    """Records a forward pass while it is entered. What depends on no input is a constant."""

    def __init__(self, kernels: AnyKernels) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ids, self.positions = kernels.upload([[0]]), kernels.upload([[0]])
        self._kernels = kernels
        self._nodes: list[Node] = []
        self._torch_ops: list[_TorchOp] = []  # since the last node
        # By storage. They are kept alive, so that no address is used twice.
        self._variables = {storage_of(x): x for x in (self.ids, self.positions)}
        self._row_numbers: dict[int, Tensor] = {}  # what was computed from a row's place in a step
        self._last_group: LinearGroup | None = None
        self._is_paused = False

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return a variable for a node to write."""
        with self.paused():
            y = torch.zeros(shape, dtype=dtype or self._kernels.dtype, device=self._kernels.device)
        self.declare(y)
        return y

    def declare(self, *variables: Tensor) -> None:
        self._variables |= {storage_of(x): x for x in variables if x.numel()}

    def record(self, node: Node) -> None:
        self._reject_row_numbers(row_tensors(node))
        self._flush()
        self._nodes.append(node)

    def record_linear(self, x: Tensor, linear: LinearOp) -> None:
        """Record a linear layer, in one operation with the last ones if they have its input."""
        last = self._last_group
        if not (last and (last.x.data_ptr(), last.x.shape) == (x.data_ptr(), x.shape)):
            self._last_group = last = LinearGroup(x, [])
            self.record(last)
        last.linears.append(linear)

    def finish(self, hidden: Tensor) -> Trace:
        """Return the trace that ends in these hidden states."""
        self._reject_row_numbers([hidden])
        self._flush()
        hidden = hidden.view(1, -1)
        return Trace([*self._nodes], self.ids[0], self.positions[0], hidden, set(self._variables))

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **kwargs or {})
        if not self._is_paused:
            self._observe(func, args, kwargs or {}, y)
        return y

    def _observe(self, func: Any, args: Any, kwargs: dict[str, Any], y: Any) -> None:
        inputs = {storage_of(x) for x in _tensors([args, kwargs])}
        outputs = _tensors(y)
        if inputs & self._row_numbers.keys() or (
            func.overloadpacket is aten.arange and len(y) == 1
        ):
            self._row_numbers |= {storage_of(x): x for x in outputs}
        elif not inputs & self._variables.keys():
            return
        elif not tree_leaves(y) or not isinstance(tree_leaves(y)[0], Tensor):
            raise unsupported("a model that branches on its tokens' values")
        elif func._schema.is_mutable:
            if storage_of(y) not in self._variables:
                raise unsupported("a model that gathers tokens' values in a tensor of its own")
            self._last_group = None  # its input may have changed
            name, _, overload = func.__name__.partition(".")
            self._record_torch_op(getattr(getattr(aten, name[:-1]), overload), args, kwargs, y)
        elif not {storage_of(x) for x in outputs} <= inputs:  # or it is a view
            if any(x.numel() > MAX_TOKEN_VALUES for x in outputs):
                raise unsupported("a model that copies its weights for each token")
            self.declare(*outputs)
            self._record_torch_op(func, args, kwargs, y)

    def _record_torch_op(self, func: Any, args: Any, kwargs: dict[str, Any], y: Any) -> None:
        lowered = lower(func, args, kwargs, y)
        if lowered and all(map(self._can_run, lowered)):
            for operation in lowered:
                self.record(operation)
        else:
            self._torch_ops.append(_TorchOp(func, args, kwargs, _tensors(y)))

    def _can_run(self, op: ElementwiseOp) -> bool:
        return {op.a.dtype, op.b.dtype, op.y.dtype} <= {torch.float32, self._kernels.dtype}

    def _flush(self) -> None:
        """Record the torch operations since the last node as one call."""
        if self._torch_ops:
            operations, self._torch_ops = self._torch_ops, []
            with self.paused():
                self._nodes.append(_map_over_rows(operations, set(self._variables)))

    def _reject_row_numbers(self, tensors: list[Tensor]) -> None:
        if any(storage_of(x) in self._row_numbers for x in tensors):
            raise unsupported("a model that numbers its tokens itself, in place of position_ids")


class _Slot(NamedTuple):
    """Stands for one of a call's tensors, among an operation's arguments."""

    index_: int


def _map_over_rows(operations: list[_TorchOp], variables: set[int]) -> Call:
    tensors: dict[int, Tensor] = {}

    def to_slot(x: Tensor) -> Tensor | _Slot:
        if storage_of(x) not in variables:
            return x
        tensors.setdefault(id(x), x)
        return _Slot(list(tensors).index(id(x)))

    steps = [(op.function, *tree_map_only(Tensor, to_slot, tuple(op[1:]))) for op in operations]

    def run_row(*row: Tensor) -> Tensor:
        for function, arguments, options, outputs in steps:
            results = function(
                *_fill(arguments, row), **{k: _fill(v, row) for k, v in options.items()}
            )
            results = [results] if isinstance(results, Tensor) else results
            for slot, result in zip(outputs, results, strict=True):
                row[slot.index_].copy_(result)
        return row[0]  # vmap needs a result

    run_rows = torch.vmap(run_row)
    return Call(lambda _, *rows: run_rows(*rows), [x[None] for x in tensors.values()], True)


def _fill(argument: Any, row: tuple[Tensor, ...]) -> Any:
    if isinstance(argument, _Slot):
        return row[argument.index_]
    return (
        [_fill(each, row) for each in argument] if isinstance(argument, list | tuple) else argument
    )


def map_row_tensors(node: Node, change: Callable[[Tensor], Tensor]) -> Node:
    """Return a copy of a node, with `change` applied to each tensor that has rows."""
    if isinstance(node, Call):
        return replace(node, tensors=[*map(change, node.tensors)])
    if isinstance(node, LinearGroup):
        return LinearGroup(change(node.x), [replace(p, y=change(p.y)) for p in node.linears])
    changed: dict[str, Any] = {n: change(getattr(node, n)) for n in ROW_FIELDS if hasattr(node, n)}
    return replace(node, **changed)


def row_tensors(node: Node) -> list[Tensor]:
    if isinstance(node, Call):
        return node.tensors
    if isinstance(node, LinearGroup):
        return [node.x, *(linear.y for linear in node.linears)]
    return [getattr(node, name) for name in ROW_FIELDS if hasattr(node, name)]


def storage_of(tensor: Tensor) -> int:
    """Return the address that identifies a tensor's memory, which its views share."""
    return tensor.untyped_storage().data_ptr()


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor) and leaf.numel()]
