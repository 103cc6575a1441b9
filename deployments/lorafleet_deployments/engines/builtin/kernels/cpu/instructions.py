"""How operations reach native code: as instructions, and a few words about the step under way."""

from typing import Any, NamedTuple

from torch import Tensor

FLOAT = 4  # bytes

# Indices in a step's words.
ROWS, ROW_GROUPS, ROW_BLOCKS = 0, 1, 2
ADAPTERS, SEGMENTS, NUM_SEGMENTS = 3, 4, 5  # see linear.Segments
BLOCKS, NUM_BLOCKS, NUM_BLOCKS_TO_STORE = 6, 7, 8  # see attention.Blocks
STEP_WORDS = 9

GROUP_ROWS = 4  # for a task that works along rows
BLOCK_ROWS = 72  # for one that multiplies: these inputs and a panel fit a core's own cache

HEAD_WORDS, INSTRUCTION_WORDS = 4, 19


class Instruction(NamedTuple):
    """It has `step[unit] * times` tasks.

    Joined instructions make one job. Those whose unit is ROW_GROUPS run one after another on each
    group, while it is in cache. Others run side by side.
    """

    task: Any
    arguments: tuple[int, ...]
    unit: int = ROW_GROUPS
    times: int = 1
    is_joined: bool = False  # to the one before

    def words(self) -> list[int]:
        words = [self.task.address, self.unit, self.times, self.is_joined, *self.arguments]
        return words + [0] * (INSTRUCTION_WORDS - len(words))


def place(tensor: Tensor, dimensions: int = 1) -> tuple[int, ...]:
    """Its address, and the strides of its first dimensions in bytes."""
    return tensor.data_ptr(), *(FLOAT * stride for stride in tensor.stride()[:dimensions])


def address(vector: Tensor | None) -> int:
    return 0 if vector is None else vector.data_ptr()
