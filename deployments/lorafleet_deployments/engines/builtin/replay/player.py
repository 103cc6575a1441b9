"""Gives a recording's tensors room for many rows, and runs it."""

from collections import defaultdict

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.operations import ROW_SLACK, Operation
from lorafleet_deployments.engines.builtin.layers.layer import Context
from lorafleet_deployments.engines.builtin.replay.steps import (
    Amend,
    Call,
    Recording,
    storage_of,
    tensors_of,
    with_tensors,
)

ALIGNMENT = 16  # values


class Player:
    def __init__(self, recording: Recording, context: Context) -> None:
        self._context = context
        room = _Room(recording.varying, context.kernels.step_tokens)
        self._ids, self._positions = room.place(recording.ids), room.place(recording.positions)
        uses = [{*map(storage_of, tensors_of(step))} for step in recording.steps]
        last_use = {storage: index for index, used in enumerate(uses) for storage in used}
        del last_use[storage_of(recording.hidden)]

        operations: list[Operation] = []
        self._pauses: list[tuple[int, Call | Amend]] = []  # after so many operations
        for index, recorded in enumerate(recording.steps):
            step = with_tensors(recorded, room.place)
            if isinstance(step, Call | Amend):
                self._pauses.append((len(operations), step))
            else:
                operations.append(step)
            room.free([storage for storage in uses[index] if last_use.get(storage) == index])
        self._calls = [pause for pause in self._pauses if isinstance(pause[1], Call)]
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
            if isinstance(step, Amend) and step.site.number not in replaced:
                continue
            self._program.run(range(done, done := place), rows, batch.segments, plan)
            if isinstance(step, Amend):
                step.site.amend(step.x[None, :rows], step.y[None, :rows], batch)
            else:
                _call(step, rows)
        self._program.run(range(done, self._num_operations), rows, batch.segments, plan)
        return self._hidden[:rows]


def _call(call: Call, rows: int) -> None:
    made = call.function(*(x[None, :rows].contiguous() for x in call.inputs))
    for y, values in zip(call.outputs, [made] if isinstance(made, Tensor) else made, strict=True):
        y[:rows] = values[0]


class _Room:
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
