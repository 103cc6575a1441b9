"""Runs a model's step from a recording, since Python would take longer than a small step's work."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lorafleet_deployments.engines.builtin.kernels.interface import Span
from lorafleet_deployments.engines.builtin.kernels.operations import (
    ROW_SLACK,
    Attend,
    Function,
    Map,
    Normalise,
    Operation,
    Product,
    Products,
    Scoring,
)
from lorafleet_deployments.engines.builtin.layers import (
    Embedding,
    ForwardContext,
    Linear,
    Norm,
    ReplaceableLayer,
)

# What a recording holds: the kernels' operations, and what is left to Python between them.


ROW_FIELDS = ("x", "a", "b", "query", "key", "value", "y")


@dataclass(frozen=True)
class PythonCall:
    """A module that runs as transformers wrote it, such as the rotary embedding."""

    function: Callable[..., Any]  # of the inputs, each as [1, rows, ...]
    inputs: list[Tensor]
    outputs: list[Tensor]


@dataclass(frozen=True)
class ReplacementPoint:
    """Needed only in steps where an adapter has replaced that module."""

    site: ReplaceableLayer
    x: Tensor
    y: Tensor


TraceNode = Operation | PythonCall | ReplacementPoint


@dataclass(frozen=True)
class Trace:
    """Of one token. A tensor that is no step's output, and no input, is a constant."""

    steps: list[TraceNode]
    ids: Tensor
    positions: Tensor
    hidden: Tensor
    varying: set[int]  # the storage of all that is not a constant


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def with_tensors(step: TraceNode, change: Callable[[Tensor], Tensor]) -> TraceNode:
    """A copy, with each tensor that has rows changed."""
    if isinstance(step, PythonCall):
        return PythonCall(step.function, [*map(change, step.inputs)], [*map(change, step.outputs)])
    if isinstance(step, Products):
        return Products(change(step.x), [replace(p, y=change(p.y)) for p in step.products])
    changed: dict[str, Any] = {n: change(getattr(step, n)) for n in ROW_FIELDS if hasattr(step, n)}
    return replace(step, **changed)


def tensors_of(step: TraceNode) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    with_tensors(step, note)
    return found


# From the torch operations that models use between their layers, to the kernels' own.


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


# Watches transformers' own code compute one token, and notes what it does.
#
# Between its layers a model treats each token alike, so that one row stands for any number.


@torch.no_grad()  # under inference mode, torch would not break its composite operations down
def record(decoder: nn.Module, context: ForwardContext) -> Trace | None:
    """Call it within a step of one token. None if the model does what the kernels cannot."""
    ids, positions = context.ids([[0]]), context.ids([[0]])
    recorder = _Tracer(context, [ids, positions])
    with ExitStack() as stack:
        for module in decoder.modules():
            if isinstance(module, Linear | Norm) or _is_left_to_python(module):
                module.forward = partial(recorder.run_module, module, module.forward)
                stack.callback(delattr, module, "forward")
        with recorder:
            inputs = {"input_ids": ids, "position_ids": positions, "attend": recorder.attend}
            hidden = decoder(**inputs, use_cache=False).last_hidden_state
    operations = [step for step in recorder.steps if not isinstance(step, PythonCall)]
    kinds = {(x.device, x.dtype) for step in operations for x in tensors_of(step)}
    if storage_of(hidden) in recorder.unknown or kinds - {(ids.device, context.kernels.dtype)}:
        return None
    return Trace(recorder.steps, ids[0], positions[0], hidden[0], recorder.varying)


def _is_left_to_python(module: nn.Module) -> bool:
    is_rotary = type(module).__name__.endswith("RotaryEmbedding")
    return is_rotary or isinstance(module, Embedding | nn.Embedding) or hasattr(module, "experts")


class _Tracer(TorchDispatchMode):
    """What it cannot note is unknown, and so is all that is made from that, such as masks."""

    def __init__(self, context: ForwardContext, inputs: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[TraceNode] = []
        self.varying = set(map(storage_of, inputs))
        self.unknown: set[int] = set()
        self._context = context
        self._kept: list[Tensor] = []  # so that no two have the same storage in turn
        self._is_inside = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **kwargs or {})
        given = _storages([args, kwargs])
        is_view = _storages(y) <= given and not func._schema.is_mutable
        if not (self._is_inside or is_view):
            with self._making(y, given):
                self.steps += translate(func, args, kwargs or {}, y)
        return y

    def run_module(
        self, module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_inside:
            return forward(*args, **kwargs)
        with self._inside():
            y = forward(*args, **kwargs)
            with self._making(y, _storages([args, kwargs])):
                if isinstance(module, Linear):
                    self._note_product(module, as_row(args[0], -1), as_row(y, -1))
                elif isinstance(module, Norm):
                    self._note_norm(module, args[0], y)
                else:
                    self.steps.append(_trace_call(forward, args, kwargs, y))
        return y

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, layer: int
    ) -> Tensor:
        with self._inside():
            y = self._context.attend(query, key, value, scoring, layer)
            with self._making(y, _storages([query, key, value])):
                q, k, v, output = (as_row(x, -1).view(x.shape) for x in (query, key, value, y))
                self.steps.append(Attend(q, k, v, output, scoring, self._context.caches[layer]))
        return y

    def _note_product(self, site: Linear, x: Tensor, y: Tensor) -> None:
        """Beside the last products, if they have the same input."""
        last = next((each for each in reversed(self.steps) if isinstance(each, Products)), None)
        if not (last and last.x.is_set_to(x)):
            self.steps.append(last := Products(x, []))
        last.products.append(Product(y, site.weight, site.number, site.bias))
        self.steps.append(ReplacementPoint(site, x, y))

    def _note_norm(self, site: Norm, x: Tensor, y: Tensor) -> None:
        x, y = (as_row(each, -1, len(site.weight)) for each in (x, y))
        self.steps.append(Normalise(x, y, site.weight, site.bias, site.epsilon, site.is_centred))
        self.steps.append(ReplacementPoint(site, x, y))

    @contextmanager
    def _making(self, outputs: Any, given: set[int]) -> Iterator[None]:
        self._kept += _tensors(outputs)
        made, is_known = _storages(outputs), False
        with suppress(UnknownOperationError):
            yield
            is_known = not given & self.unknown
        self.varying |= made
        self.unknown |= set() if is_known else made

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = False


def _trace_call(forward: Callable[..., Any], args: Any, kwargs: Any, y: Any) -> PythonCall:
    leaves, structure = tree_flatten((args, kwargs))
    if any(tensor.shape[:2] != (1, 1) for tensor in _tensors([leaves, y])):
        raise UnknownOperationError

    def function(*inputs: Tensor) -> Any:
        given = iter(inputs)
        filled = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        new_args, new_kwargs = tree_unflatten(filled, structure)
        return forward(*new_args, **new_kwargs)

    return PythonCall(function, [x[0] for x in _tensors(leaves)], [x[0] for x in _tensors(y)])


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _storages(nested: Any) -> set[int]:
    return {storage_of(tensor) for tensor in _tensors(nested) if tensor.numel()}


# Gives a recording's tensors room for many rows, and runs it.


ALIGNMENT = 16  # values


class Player:
    def __init__(self, recording: Trace, context: ForwardContext) -> None:
        self._context = context
        room = _BufferPool(recording.varying, context.kernels.step_tokens)
        self._ids, self._positions = room.place(recording.ids), room.place(recording.positions)
        uses = [{*map(storage_of, tensors_of(step))} for step in recording.steps]
        last_use = {storage: index for index, used in enumerate(uses) for storage in used}
        del last_use[storage_of(recording.hidden)]

        operations: list[Operation] = []
        self._pauses: list[
            tuple[int, PythonCall | ReplacementPoint]
        ] = []  # after so many operations
        for index, recorded in enumerate(recording.steps):
            step = with_tensors(recorded, room.place)
            if isinstance(step, PythonCall | ReplacementPoint):
                self._pauses.append((len(operations), step))
            else:
                operations.append(step)
            room.free([storage for storage in uses[index] if last_use.get(storage) == index])
        self._calls = [pause for pause in self._pauses if isinstance(pause[1], PythonCall)]
        self._hidden = room.place(recording.hidden)
        self._program = context.kernels.compile(operations)
        self._num_operations = len(operations)

    def run(self, ids: list[int], positions: list[int]) -> Tensor:
        """Within the context's step. The hidden states that it returns last until the next."""
        rows, batch, plan = len(ids), self._context.batch, self._context.plan
        self._ids[:rows], self._positions[:rows] = self._context.ids([ids, positions])
        replaced = {number for _, own in batch.owners for number in own}
        done = 0
        for place, step in self._pauses if replaced else self._calls:
            if isinstance(step, ReplacementPoint) and step.site.number not in replaced:
                continue
            self._program.run(range(done, done := place), rows, batch.segments, plan)
            if isinstance(step, ReplacementPoint):
                step.site.amend(step.x[None, :rows], step.y[None, :rows], batch)
            else:
                _call(step, rows)
        self._program.run(range(done, self._num_operations), rows, batch.segments, plan)
        return self._hidden[:rows]


def _call(call: PythonCall, rows: int) -> None:
    made = call.function(*(x[None, :rows].contiguous() for x in call.inputs))
    for y, values in zip(call.outputs, [made] if isinstance(made, Tensor) else made, strict=True):
        y[:rows] = values[0]


class _BufferPool:
    """A buffer is reused only at the same width, so a row never lies where another row did.

    Threads can then take their rows through many operations without waiting for each other.
    """

    def __init__(self, varying: set[int], rows: int) -> None:
        self._rows = rows
        self._varying = varying
        self._taken: dict[int, Tensor] = {}  # by the recorded storage
        self._free: defaultdict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)

    def place(self, row: Tensor) -> Tensor:
        shape, storage = (self._rows, *row.shape[1:]), storage_of(row)
        if storage not in self._varying:
            return row.expand(shape)
        if storage not in self._taken:
            size = row.untyped_storage().nbytes() // row.itemsize
            width = -(-size // ALIGNMENT) * ALIGNMENT + ROW_SLACK
            free = self._free[width, row.dtype]
            self._taken[storage] = free.pop() if free else row.new_empty(self._rows, width)
        buffer = self._taken[storage]
        return buffer.as_strided(shape, (buffer.stride(0), *row.stride()[1:]), row.storage_offset())

    def free(self, storages: list[int]) -> None:
        for storage in self._varying.intersection(storages):
            buffer = self._taken.pop(storage)
            self._free[buffer.shape[1], buffer.dtype].append(buffer)


# Trusts a recording only once it has agreed with the model on other tokens than its own.


PROBE = [1, 0, 2, 1, 3]
# Of a row's size, and well above rounding.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


def checked_player(decoder: nn.Module, context: ForwardContext) -> Player | None:
    """It overwrites the cache's first page."""
    with context.step([None], [Span(0, 1, [0])]):
        recording = record(decoder, context)
    if not recording:
        return None
    player, positions = Player(recording, context), list(range(len(PROBE)))
    with torch.inference_mode(), context.step([None] * len(PROBE), [Span(0, len(PROBE), [0])]):
        expected = decode(decoder, context, PROBE, positions)
        errors = (player.run(PROBE, positions) - expected).float().norm(dim=-1)
    allowed = TOLERANCE[expected.dtype] * expected.float().norm(dim=-1)
    return player if (errors <= allowed).all() else None


def decode(
    decoder: nn.Module, context: ForwardContext, ids: list[int], positions: list[int]
) -> Tensor:
    """The hidden states, by the model's own code."""
    inputs = {"input_ids": context.ids([ids]), "position_ids": context.ids([positions])}
    hidden: Tensor = decoder(**inputs, use_cache=False, attend=context.attend).last_hidden_state
    return hidden[0]
