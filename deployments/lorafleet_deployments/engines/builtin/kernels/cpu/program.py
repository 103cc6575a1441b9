"""Operations as one table of instructions, which a team runs without the GIL."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cpu import (
    attention,
    elementwise,
    linear,
    rowwise,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.instructions import (
    BLOCK_ROWS,
    GROUP_ROWS,
    ROW_GROUPS,
    STEP_WORDS,
    Instruction,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.team import INSTRUCTION, Team
from lorafleet_deployments.engines.builtin.kernels.operations import (
    Attend,
    Map,
    Normalise,
    Operation,
    Products,
)

NONE = (0, 0, 0)  # in place of the words of segments or of a plan


class Program:
    def __init__(self, team: Team, operations: Sequence[Operation]) -> None:
        self._team = team
        self._operations = operations  # whose tensors the instructions point into
        self._scratch: dict[int, Tensor] = {}
        table: list[Instruction] = []
        starts = [0]
        for operation in operations:
            for each in self._instructions(operation):
                is_along_rows = bool(table) and each.unit == table[-1].unit == ROW_GROUPS
                table.append(each._replace(is_joined=True) if is_along_rows else each)
            starts.append(len(table))
        self._table = np.array([each.words() for each in table], np.int64)
        self._step = np.zeros(STEP_WORDS, np.int64)
        first, self._step_address = self._table.ctypes.data, self._step.ctypes.data
        self._starts = [first + INSTRUCTION * start for start in starts]

    def run(
        self,
        operations: range,
        rows: int,
        segments: linear.Segments | None = None,
        plan: attention.Blocks | None = None,
    ) -> None:
        counts = rows, -(-rows // GROUP_ROWS), -(-rows // BLOCK_ROWS)
        self._step[:] = (
            *counts,
            *(segments.words if segments else NONE),
            *(plan.words if plan else NONE),
        )
        first, end = self._starts[operations.start], self._starts[operations.stop]
        self._team.run(first, end, self._step_address)

    def _instructions(self, operation: Operation) -> list[Instruction]:
        match operation:
            case Products():
                return linear.instructions(operation, self._scratch)
            case Attend():
                return attention.instructions(operation)
            case Normalise():
                return [rowwise.instruction(operation)]
            case Map():
                return [elementwise.instruction(operation)]
