"""Runs a trace on a whole step's rows.

The model's Python would take longer than a small step's arithmetic. A replay is a few native calls
on a CPU. On a GPU, all of it after the embeddings is a graph, for each of a few numbers of rows.

On a CPU a step can be suspended after any layer, and resumed once other steps have run.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.interface import (
    ROW_SLACK,
    AnyKernels,
    ElementwiseOp,
    Graph,
    Operation,
    TokenSpan,
)
from lorafleet_deployments.engines.builtin.lora_batch import LoraBatch, PreparedAdapter
from lorafleet_deployments.engines.builtin.tracing import (
    Call,
    Node,
    Trace,
    map_row_tensors,
    row_tensors,
    storage_of,
)

ROW_ALIGNMENT = 16  # values

Break = tuple[int, Call]  # a return to Python, after so many operations


@dataclass
class Suspendable:
    """How far a step has come, and what tells it to stop there for now."""

    should_suspend: Callable[[], bool]
    num_done: int = 0  # operations
    activations: list[Tensor] = field(default_factory=list)  # that the rest of them need

    def keep_rows(self, rows: list[int]) -> None:
        self.activations = [each[rows] for each in self.activations]


class StepSuspendedError(Exception):
    """A step has stopped. Running it again with the same `Suspendable` goes on from there."""


class Replayer:
    def __init__(self, trace: Trace, kernels: AnyKernels) -> None:
        self._kernels = kernels
        buffers = _BufferPool(trace.variables, kernels.step_tokens)
        # Zeros, since a graph's padding may look them up in a table.
        self._ids = buffers.expand(trace.ids).zero_()
        self._positions = buffers.expand(trace.positions).zero_()
        uses = [{*map(storage_of, row_tensors(node))} for node in trace.nodes]
        last_use = {storage: index for index, used in enumerate(uses) for storage in used}
        for kept in (trace.ids, trace.positions, trace.hidden):
            last_use.pop(storage_of(kept), None)

        operations: list[Operation] = []
        self._breaks: list[Break] = []
        # The operations up to the last that writes a cache, and the buffers that are needed after.
        self._num_caching, self._carried = 0, buffers.in_use()
        self._checkpoints: dict[int, list[Tensor]] = {}  # the same, for each that writes one
        for index, traced in enumerate(_with_lifetimes(trace)):
            node = map_row_tensors(traced, buffers.expand)
            if isinstance(node, Call):
                self._breaks.append((len(operations), node))
            else:
                operations.append(node)
            buffers.free([storage for storage in uses[index] if last_use.get(storage) == index])
            if hasattr(node, "cache") and not getattr(node, "is_stored", False):
                self._num_caching, self._carried = len(operations), buffers.in_use()
                self._checkpoints[self._num_caching] = self._carried
        self._hidden = buffers.expand(trace.hidden)
        self._program, self._num_operations = kernels.compile(operations), len(operations)
        self._overridable = {call.layer for _, call in self._breaks}

        # A graph starts after the last call that cannot be in one.
        self.calls = [(at, call) for at, call in self._breaks if call.layer is None]
        ends = (i for i, (_, call) in enumerate(self.calls, 1) if not call.is_capturable)
        self._num_calls_before_graph = count = max(ends, default=0)
        self._graph_start = self.calls[count - 1][0] if count else 0
        self.graphs: dict[tuple[int, bool], Graph] = {}  # by rows, and whether any has LoRA

    @torch.inference_mode()
    def capture_graphs(self, adapter: PreparedAdapter, span: TokenSpan) -> None:
        """Capture each size, with and without this adapter, on a span of one token."""
        kernels, calls = self._kernels, self.calls[self._num_calls_before_graph :]
        for rows in reversed(kernels.graph_sizes):  # the smaller then reuse its memory
            for batch in (LoraBatch(kernels, [adapter]), LoraBatch(kernels, [None])):
                with kernels.step([span]) as metadata:
                    operations = range(self._graph_start, self._num_operations)
                    launch = partial(self._run_range, operations, calls, rows, batch, metadata)
                    graph = kernels.capture(launch, batch.segments, metadata)
                self.graphs[rows, batch.has_lora] = graph

    def run(
        self,
        ids: Tensor,
        positions: Tensor,
        batch: LoraBatch,
        metadata: Any,
        progress: Suspendable | None = None,
    ) -> Tensor:
        """Return the hidden states, which the next run overwrites."""
        rows = len(ids)
        self._ids[:rows], self._positions[:rows] = ids, positions
        breaks = self._breaks_for(batch)
        if breaks is not self.calls or not self.graphs:
            self._run_until(self._num_operations, breaks, rows, batch, metadata, progress)
        else:
            sizes, calls = self._kernels.graph_sizes, self.calls[: self._num_calls_before_graph]
            self._run_range(range(self._graph_start), calls, rows, batch, metadata)
            self.graphs[sizes[bisect_left(sizes, rows)], batch.has_lora](batch.segments, metadata)
        return self._hidden[:rows]

    def fill_caches(
        self,
        ids: Tensor,
        positions: Tensor,
        batch: LoraBatch,
        metadata: Any,
        progress: Suspendable | None = None,
    ) -> None:
        """Run the first part of `run`: as far as later tokens need.

        The rest is for `finish_rows`. It is most of a model whose last layers share earlier keys.
        """
        rows, end = len(ids), self._num_caching
        self._ids[:rows], self._positions[:rows] = ids, positions
        breaks = [each for each in self._breaks_for(batch) if each[0] < end]
        self._run_until(end, breaks, rows, batch, metadata, progress)

    def finish_rows(self, rows: Tensor, batch: LoraBatch, metadata: Any) -> Tensor:
        """Return the hidden states of these rows, which the batch and the metadata describe."""
        for buffer in self._carried:
            buffer[: len(rows)] = buffer[rows]
        rest = range(self._num_caching, self._num_operations)
        breaks = [each for each in self._breaks_for(batch) if each[0] >= rest.start]
        self._run_range(rest, breaks, len(rows), batch, metadata)
        return self._hidden[: len(rows)]

    def _breaks_for(self, batch: LoraBatch) -> list[Break]:
        overridden = self._overridable & {i for _, each in batch.override_rows for i in each}
        if not overridden:
            return self.calls
        overridden.add(None)
        return [(at, call) for at, call in self._breaks if call.layer in overridden]

    def _run_until(
        self,
        end: int,
        breaks: list[Break],
        rows: int,
        batch: LoraBatch,
        metadata: Any,
        progress: Suspendable | None,
    ) -> None:
        """Run the operations before `end`: at once, or with a `progress` a layer at a time."""
        done = 0
        if progress:
            done, saved = progress.num_done, progress.activations
            for buffer, values in zip(self._checkpoints.get(done, ()), saved, strict=True):
                buffer[:rows] = values
            for stop in [each for each in self._checkpoints if each > done]:
                within = [each for each in breaks if done <= each[0] < stop]
                self._run_range(range(done, stop), within, rows, batch, metadata)
                done = stop
                if progress.should_suspend():
                    progress.num_done = done
                    progress.activations = [each[:rows].clone() for each in self._checkpoints[done]]
                    raise StepSuspendedError
            breaks = [each for each in breaks if each[0] >= done]
        self._run_range(range(done, end), breaks, rows, batch, metadata)

    def _run_range(
        self, operations: range, breaks: Iterable[Break], rows: int, batch: LoraBatch, metadata: Any
    ) -> None:
        done = operations.start
        for until, call in breaks:
            if until > done:
                self._program.run(range(done, until), rows, batch.segments, metadata)
            done = until
            call.function(batch, *[x[:rows] for x in call.tensors])
        self._program.run(range(done, operations.stop), rows, batch.segments, metadata)


def _with_lifetimes(trace: Trace) -> list[Node]:
    """Tell each elementwise operation how long its result is needed, so that it can be fused."""
    last_use: dict[int, float] = {storage_of(trace.hidden): inf}
    nodes: list[Node] = []
    number = 0  # operations are numbered back from the end
    for node in reversed(trace.nodes):
        number -= not isinstance(node, Call)
        for storage in map(storage_of, row_tensors(node)):
            last_use[storage] = inf if isinstance(node, Call) else last_use.get(storage, number)
        if isinstance(node, ElementwiseOp):
            nodes.append(replace(node, lifetime=last_use[storage_of(node.y)] - number))
        else:
            nodes.append(node)
    return nodes[::-1]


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
        shape, storage = (self._rows, *row.shape[1:]), storage_of(row)
        if storage not in self._variables:
            return row.expand(shape)
        if storage not in self._in_use:
            size = row.untyped_storage().nbytes() // row.itemsize
            width = -(-size // ROW_ALIGNMENT) * ROW_ALIGNMENT + ROW_SLACK
            free = self._free[width, row.dtype]
            self._in_use[storage] = free.pop() if free else row.new_empty(self._rows, width)
        buffer = self._in_use[storage].view(row.dtype)  # it may see floats as complex numbers
        return buffer.as_strided(shape, (buffer.stride(0), *row.stride()[1:]), row.storage_offset())

    def in_use(self) -> list[Tensor]:
        return list(self._in_use.values())

    def free(self, storages: list[int]) -> None:
        for storage in self._variables.intersection(storages):
            buffer = self._in_use.pop(storage)
            self._free[buffer.shape[1], buffer.dtype].append(buffer)
