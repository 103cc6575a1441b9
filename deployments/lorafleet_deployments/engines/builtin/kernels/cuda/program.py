"""Operations as launches. A decoding step's are a CUDA graph, as Python would be the slower."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cuda import attention, lora, norm
from lorafleet_deployments.engines.builtin.kernels.cuda.attention import Blocks
from lorafleet_deployments.engines.builtin.kernels.cuda.device import Graphs
from lorafleet_deployments.engines.builtin.kernels.cuda.lora import Segments
from lorafleet_deployments.engines.builtin.kernels.operations import (
    Attend,
    Function,
    Map,
    Normalise,
    Operation,
    Products,
)

MOST_GRAPHS = 512  # since each takes memory on the device
FUNCTIONS: dict[Function, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "add": lambda a, b, y: torch.add(a, b, out=y),
    "multiply": lambda a, b, y: torch.mul(a, b, out=y),
    "silu": lambda a, _, y: torch.ops.aten.silu.out(a, out=y),
    "gelu": lambda a, _, y: torch.ops.aten.gelu.out(a, approximate="tanh", out=y),
}


@dataclass(frozen=True)
class Captured:
    """A graph, and the tables that it reads. They hold addresses, so it serves any adapters."""

    replay: Callable[[], None]
    segments: Segments
    plan: Blocks

    def run(self, segments: Segments, plan: Blocks) -> None:
        self.segments.tiles.zero_()[: len(segments.tiles)] = segments.tiles
        self.plan.table.copy_(plan.table)
        self.plan.slots.copy_(plan.slots)
        self.replay()


class Program:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self._operations = operations
        self._graphs = Graphs()
        self._captured: dict[tuple[int, int], Captured] = {}  # by rows and rank

    def run(self, operations: range, rows: int, segments: Segments, plan: Blocks | None) -> None:
        # Prompts and pauses come in too many shapes to keep a graph for each.
        if plan and plan.is_decoding and len(operations) == len(self._operations):
            if captured := self._captured.get((rows, segments.rank)):
                return captured.run(segments, plan)
            if len(self._captured) < MOST_GRAPHS:
                return self._launch_and_capture(operations, rows, segments, plan)
        return self._launch(operations, rows, segments, plan)

    def _launch_and_capture(
        self, operations: range, rows: int, segments: Segments, plan: Blocks
    ) -> None:
        spare = rows - len(segments.tiles)  # another time, each row may have its own adapter
        own = Segments(torch.nn.functional.pad(segments.tiles, (0, 0, 0, spare)), segments.rank)
        launch = partial(self._launch, operations, rows, own, plan)
        launch()
        self._captured[rows, own.rank] = Captured(self._graphs.capture(launch), own, plan)

    def _launch(
        self, operations: range, rows: int, segments: Segments, plan: Blocks | None
    ) -> None:
        for each in map(self._operations.__getitem__, operations):
            match each:
                case Products(x, products):
                    for product in products:
                        y = torch.mm(x[:rows], product.weight.T, out=product.y[:rows])
                        lora.add_terms(x[:rows], y, product.module, segments)
                        if product.bias is not None:
                            y += product.bias
                case Normalise():
                    norm.normalise(each, rows)
                case Attend():
                    assert plan
                    attention.attend(each, plan)
                case Map(function, a, b, y):
                    FUNCTIONS[function](a[:rows], b[:rows], y[:rows])
