"""Traces the model's forward pass once, and replays it at each step without Python.

Python would take longer than a small step's arithmetic. Between its layers a model treats every
token alike, so a trace of one token stands for any number of rows. A trace is a list of the
kernels' operations, with a few calls back into Python between them. On a GPU, all of it after the
embeddings is also captured as a graph, for each of a few numbers of rows.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lorafleet_deployments.engines.builtin.forward_context import (
    ForwardContext,
    LoraBatch,
    PreparedAdapter,
)
from lorafleet_deployments.engines.builtin.kernels.interface import (
    ROW_SLACK,
    AttentionOp,
    AttentionParams,
    ElementwiseFunction,
    ElementwiseOp,
    Graph,
    LinearGroup,
    LinearOp,
    NormOp,
    Operation,
    TokenSpan,
)
from lorafleet_deployments.engines.builtin.layers import (
    Embedding,
    ExpertProjections,
    Linear,
    Norm,
    ReplaceableLayer,
)

aten = torch.ops.aten

PROBE_TOKENS = [1, 0, 2, 1, 3]
# Relative to a row's norm, and well above rounding.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
ROW_ALIGNMENT = 16  # values
ROW_FIELDS = ("x", "a", "b", "query", "key", "value", "y")  # a node's tensors that have rows


def build_replayer(decoder: nn.Module, context: ForwardContext) -> "Replayer | None":
    """Trace a decoder, and check the replay against the decoder's own code on other tokens.

    Returns None if it cannot be traced, or the two disagree. Overwrites the KV cache's first page.
    """
    with context.step([None], [TokenSpan(0, 1, [0])]):
        trace = trace_decoder(decoder, context)
    if not trace:
        return None
    replayer, rows = Replayer(trace, context), len(PROBE_TOKENS)
    inputs = context.kernels.upload([PROBE_TOKENS, range(rows)])
    with torch.inference_mode(), context.step([None] * rows, [TokenSpan(0, rows, [0])]):
        expected = run_eager(decoder, context, *inputs)
        errors = (replayer.run(*inputs) - expected).float().norm(dim=-1)
    allowed = TOLERANCE[expected.dtype] * expected.float().norm(dim=-1)
    return replayer if (errors <= allowed).all() else None


def run_eager(
    decoder: nn.Module, context: ForwardContext, ids: Tensor, positions: Tensor
) -> Tensor:
    """Return the hidden states, as the model's own Python code computes them."""
    inputs = {"input_ids": ids[None], "position_ids": positions[None]}
    hidden: Tensor = decoder(**inputs, use_cache=False, attend=context.attend).last_hidden_state
    return hidden[0]


@dataclass(frozen=True)
class PythonCall:
    """A module that runs as transformers wrote it, such as the rotary embedding."""

    function: Callable[..., Any]  # takes the inputs, each as [1, rows, ...]
    inputs: list[Tensor]
    outputs: list[Tensor]
    is_capturable: bool  # it runs the same for any adapters, and never waits for the device

    def run(self, rows: int) -> None:
        result = self.function(*(x[None, :rows].contiguous() for x in self.inputs))
        results = [result] if isinstance(result, Tensor) else result
        for y, values in zip(self.outputs, results, strict=True):
            y[:rows] = values[0]


@dataclass(frozen=True)
class OverridePoint:
    """Where a replay returns to Python, but only if an adapter in the step overrides the layer."""

    layer: ReplaceableLayer
    x: Tensor
    y: Tensor


TraceNode = Operation | PythonCall | OverridePoint
Break = tuple[int, PythonCall | OverridePoint]  # a return to Python, after so many operations


@dataclass(frozen=True)
class Trace:
    """One token's forward pass. A tensor that is neither an input nor an output is a constant."""

    nodes: list[TraceNode]
    ids: Tensor
    positions: Tensor
    hidden: Tensor
    variables: set[int]  # the storage of every tensor that is not a constant
    inner_layers: set[int]  # the indices of the layers after the embedding


class Replayer:
    """Runs a trace on a whole step's rows."""

    def __init__(self, trace: Trace, context: ForwardContext) -> None:
        self._context = context
        buffers = _BufferPool(trace.variables, context.kernels.step_tokens)
        self._ids, self._positions = buffers.expand(trace.ids), buffers.expand(trace.positions)
        uses = [{*map(_storage, _row_tensors(node))} for node in trace.nodes]
        last_use = {storage: index for index, used in enumerate(uses) for storage in used}
        del last_use[_storage(trace.hidden)]

        operations: list[Operation] = []
        self._breaks: list[Break] = []
        for index, traced in enumerate(trace.nodes):
            node = _map_row_tensors(traced, buffers.expand)
            if isinstance(node, PythonCall | OverridePoint):
                self._breaks.append((len(operations), node))
            else:
                operations.append(node)
            buffers.free([storage for storage in uses[index] if last_use.get(storage) == index])
        self._calls = [(at, node) for at, node in self._breaks if isinstance(node, PythonCall)]
        self._hidden = buffers.expand(trace.hidden)
        self._program = context.kernels.compile(operations)
        self._num_operations = len(operations)
        self._inner_layers = trace.inner_layers

        # A graph starts after the last call that cannot be in one.
        ends = (i for i, (_, call) in enumerate(self._calls, 1) if not call.is_capturable)
        num_before = max(ends, default=0)
        self._calls_before_graph, self._calls_in_graph = (
            self._calls[:num_before],
            self._calls[num_before:],
        )
        self._graph_start = self._calls_before_graph[-1][0] if num_before else 0
        self.graphs: dict[tuple[int, bool], Graph] = {}  # by rows, and whether any has LoRA

    @torch.inference_mode()
    def capture_graphs(self, adapter: PreparedAdapter) -> None:
        """Capture each size, with and without this adapter. Overwrites the cache's first page."""
        context = self._context
        for rows in reversed(context.kernels.graph_sizes):  # the smaller then reuse its memory
            for each in (adapter, None):
                with context.step([each], [TokenSpan(0, 1, [0])]) as batch:
                    metadata = context.attention_metadata
                    launch = partial(self._launch_graph, rows, batch, metadata)
                    graph = context.kernels.capture(launch, batch.segments, metadata)
                self.graphs[rows, batch.has_lora] = graph

    def run(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Return the hidden states, which the next run overwrites. Call it in `context.step`."""
        rows, batch, metadata = len(ids), self._context.batch, self._context.attention_metadata
        self._ids[:rows], self._positions[:rows] = ids, positions
        overridden = self._inner_layers & {i for _, each in batch.override_rows for i in each}
        if overridden or not self.graphs:
            breaks = self._breaks_for(overridden) if overridden else self._calls
            self._run_range(0, self._num_operations, breaks, rows, metadata)
        else:
            sizes = self._context.kernels.graph_sizes
            self._run_range(0, self._graph_start, self._calls_before_graph, rows, metadata)
            self.graphs[sizes[bisect_left(sizes, rows)], batch.has_lora](batch.segments, metadata)
        return self._hidden[:rows]

    def _breaks_for(self, overridden: set[int]) -> list[Break]:
        return [
            (at, node)
            for at, node in self._breaks
            if isinstance(node, PythonCall) or node.layer.index in overridden
        ]

    def _launch_graph(self, rows: int, batch: LoraBatch, metadata: Any) -> None:
        """Run a graph's part of the trace, with the batch that it was captured with."""
        context = self._context
        outer, context.batch = context.batch, batch
        self._run_range(
            self._graph_start, self._num_operations, self._calls_in_graph, rows, metadata
        )
        context.batch = outer

    def _run_range(
        self, done: int, end: int, breaks: Iterable[Break], rows: int, metadata: Any
    ) -> None:
        batch = self._context.batch
        for until, node in breaks:
            self._program.run(range(done, until), rows, batch.segments, metadata)
            done = until
            if isinstance(node, OverridePoint):
                node.layer.apply_overrides(node.x[None, :rows], node.y[None, :rows], batch)
            else:
                node.run(rows)
        self._program.run(range(done, end), rows, batch.segments, metadata)


class _BufferPool:
    """Gives a trace's one-row tensors buffers for a whole step, and reuses those that are free.

    A buffer is reused only at the same width, so a row never lies where another row did. Threads
    can then take their rows through many operations without waiting for each other.
    """

    def __init__(self, variables: set[int], rows: int) -> None:
        self._rows = rows
        self._variables = variables
        self._in_use: dict[int, Tensor] = {}  # by the traced storage
        self._free: defaultdict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)

    def expand(self, row: Tensor) -> Tensor:
        """Return the many-row tensor that stands for a traced one."""
        shape, storage = (self._rows, *row.shape[1:]), _storage(row)
        if storage not in self._variables:
            return row.expand(shape)
        if storage not in self._in_use:
            size = row.untyped_storage().nbytes() // row.itemsize
            width = -(-size // ROW_ALIGNMENT) * ROW_ALIGNMENT + ROW_SLACK
            free = self._free[width, row.dtype]
            self._in_use[storage] = free.pop() if free else row.new_empty(self._rows, width)
        buffer = self._in_use[storage]
        return buffer.as_strided(shape, (buffer.stride(0), *row.stride()[1:]), row.storage_offset())

    def free(self, storages: list[int]) -> None:
        for storage in self._variables.intersection(storages):
            buffer = self._in_use.pop(storage)
            self._free[buffer.shape[1], buffer.dtype].append(buffer)


class UntraceableError(Exception):
    """The model did something that the kernels have no operation for."""


@torch.no_grad()  # under inference mode, torch would not break its composite operations down
def trace_decoder(decoder: nn.Module, context: ForwardContext) -> Trace | None:
    """Record what a decoder does with one token, or return None if the kernels cannot do it.

    Call it within a `context.step` of one token.
    """
    ids, positions = context.kernels.upload([[0]]), context.kernels.upload([[0]])
    tracer = _Tracer(context, [ids, positions])
    with ExitStack() as stack:
        for module in decoder.modules():
            if isinstance(module, Linear | Norm) or _stays_in_python(module):
                module.forward = partial(tracer.run_module, module, module.forward)
                stack.callback(delattr, module, "forward")
        with tracer:
            inputs = {"input_ids": ids, "position_ids": positions, "attend": tracer.attend}
            hidden = decoder(**inputs, use_cache=False).last_hidden_state
    operations = [node for node in tracer.nodes if not isinstance(node, PythonCall)]
    kinds = {(x.device, x.dtype) for node in operations for x in _row_tensors(node)}
    if _storage(hidden) in tracer.untraced or kinds - {(ids.device, context.kernels.dtype)}:
        return None
    inner = {
        m.index for m in decoder.modules() if isinstance(m, ReplaceableLayer | ExpertProjections)
    }
    return Trace(tracer.nodes, ids[0], positions[0], hidden[0], tracer.variables, inner)


def _stays_in_python(module: nn.Module) -> bool:
    is_rotary = type(module).__name__.endswith("RotaryEmbedding")
    return is_rotary or isinstance(module, Embedding | nn.Embedding) or _is_mixture(module)


def _is_mixture(module: nn.Module) -> bool:
    return hasattr(module, "experts")


class _Tracer(TorchDispatchMode):
    """Records our layers as one node each, and the torch operations that run between them.

    What it cannot record is marked as untraced, and so is everything computed from that. This
    spoils a trace only if it reaches the hidden states, which attention masks never do.
    """

    def __init__(self, context: ForwardContext, inputs: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[TraceNode] = []
        self.variables = set(map(_storage, inputs))
        self.untraced: set[int] = set()
        self._context = context
        self._keep_alive: list[Tensor] = []  # so that no storage's address is used twice
        self._is_in_layer = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **kwargs or {})
        inputs = _storages([args, kwargs])
        is_view = _storages(y) <= inputs and not func._schema.is_mutable
        if not (self._is_in_layer or is_view):
            with self._recording(y, inputs):
                self.nodes += lower_torch_op(func, args, kwargs or {}, y)
        return y

    def run_module(
        self, module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_in_layer:
            return forward(*args, **kwargs)
        with self._in_layer():
            y = forward(*args, **kwargs)
            with self._recording(y, _storages([args, kwargs])):
                if isinstance(module, Linear):
                    self._record_linear(module, _as_row(args[0], -1), _as_row(y, -1))
                elif isinstance(module, Norm):
                    self._record_norm(module, args[0], y)
                else:
                    self.nodes.append(_python_call(forward, args, kwargs, y, _is_mixture(module)))
        return y

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, layer: int
    ) -> Tensor:
        with self._in_layer():
            y = self._context.attend(query, key, value, params, layer)
            with self._recording(y, _storages([query, key, value])):
                q, k, v, output = (_as_row(x, -1).view(x.shape) for x in (query, key, value, y))
                self.nodes.append(
                    AttentionOp(q, k, v, output, params, self._context.kv_caches[layer])
                )
        return y

    def _record_linear(self, layer: Linear, x: Tensor, y: Tensor) -> None:
        """Record a linear layer, in one operation with the last ones if they have its input."""
        last = next((each for each in reversed(self.nodes) if isinstance(each, LinearGroup)), None)
        if not (last and last.x.is_set_to(x)):
            self.nodes.append(last := LinearGroup(x, []))
        last.linears.append(LinearOp(y, layer.weight, layer.index, layer.bias))
        self.nodes.append(OverridePoint(layer, x, y))

    def _record_norm(self, norm: Norm, x: Tensor, y: Tensor) -> None:
        x, y = (_as_row(each, -1, len(norm.weight)) for each in (x, y))
        self.nodes.append(NormOp(x, y, norm.weight, norm.bias, norm.epsilon, norm.is_centred))
        self.nodes.append(OverridePoint(norm, x, y))

    @contextmanager
    def _recording(self, outputs: Any, inputs: set[int]) -> Iterator[None]:
        """Mark outputs as variables, and as untraced if an input is or the body cannot record."""
        self._keep_alive += _tensors(outputs)
        storages, is_traced = _storages(outputs), False
        with suppress(UntraceableError):
            yield
            is_traced = not inputs & self.untraced
        self.variables |= storages
        self.untraced |= set() if is_traced else storages

    @contextmanager
    def _in_layer(self) -> Iterator[None]:
        self._is_in_layer = True
        try:
            yield
        finally:
            self._is_in_layer = False


def lower_torch_op(
    operation: Any, arguments: Any, options: dict[str, Any], y: Any
) -> list[ElementwiseOp]:
    """Return the kernels' operations for one that a model uses between its layers."""
    match operation, arguments, options:
        case aten.add.Tensor, (a, b), {} if not options:
            return [_elementwise("add", a, b, y)]
        case aten.mul.Tensor, (a, b), _:
            return [_elementwise("multiply", a, b, y)]
        case aten.neg.default, (a,), _:
            return [_elementwise("multiply", a, -1, y)]
        case aten.clone.default, (a,), _:
            return [_elementwise("multiply", a, 1, y)]
        case aten.cat.default, (parts, dimension), _ if dimension in (-1, y.dim() - 1):
            pairs = zip(parts, y.split([part.shape[-1] for part in parts], -1), strict=True)
            return [_elementwise("multiply", part, 1, into) for part, into in pairs if part.numel()]
        case aten.silu.default, (a,), _:
            return [_elementwise("silu", a, a, y)]
        case aten.gelu.default, (a,), {"approximate": "tanh"}:
            return [_elementwise("gelu", a, a, y)]
    raise UntraceableError


def _elementwise(function: ElementwiseFunction, a: Any, b: Any, y: Tensor) -> ElementwiseOp:
    if not y.dim() or not y.is_floating_point():
        raise UntraceableError
    width = y.shape[-1]
    operands = (x if isinstance(x, Tensor) else y.new_full([width], x) for x in (a, b, y))
    return ElementwiseOp(function, *(_as_row(x.expand_as(y), -1, width) for x in operands))


def _python_call(
    forward: Callable[..., Any], args: Any, kwargs: Any, y: Any, is_capturable: bool
) -> PythonCall:
    """Return a node that repeats a call, with other tensors in place of its own."""
    leaves, structure = tree_flatten((args, kwargs))
    if any(tensor.shape[:2] != (1, 1) for tensor in _tensors([leaves, y])):
        raise UntraceableError

    def function(*inputs: Tensor) -> Any:
        given = iter(inputs)
        filled = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        new_args, new_kwargs = tree_unflatten(filled, structure)
        return forward(*new_args, **new_kwargs)

    inputs, outputs = ([x[0] for x in _tensors(each)] for each in (leaves, y))
    return PythonCall(function, inputs, outputs, is_capturable)


def _as_row(tensor: Tensor, *shape: int) -> Tensor:
    """View one token's tensor as [1, *shape], in the same memory."""
    try:
        row = tensor.view(1, *shape)
    except RuntimeError:
        raise UntraceableError from None
    if not row.is_floating_point() or (row.stride(-1) != 1 and shape[-1] != 1):
        raise UntraceableError
    return row


def _map_row_tensors(node: TraceNode, change: Callable[[Tensor], Tensor]) -> TraceNode:
    """Return a copy of a node, with `change` applied to each tensor that has rows."""
    if isinstance(node, PythonCall):
        return replace(
            node, inputs=[*map(change, node.inputs)], outputs=[*map(change, node.outputs)]
        )
    if isinstance(node, LinearGroup):
        return LinearGroup(change(node.x), [replace(p, y=change(p.y)) for p in node.linears])
    changed: dict[str, Any] = {n: change(getattr(node, n)) for n in ROW_FIELDS if hasattr(node, n)}
    return replace(node, **changed)


def _row_tensors(node: TraceNode) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _map_row_tensors(node, collect)
    return found


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> int:
    """Return the address that identifies a tensor's memory, which its views share."""
    return tensor.untyped_storage().data_ptr()


def _storages(nested: Any) -> set[int]:
    return {_storage(tensor) for tensor in _tensors(nested) if tensor.numel()}
