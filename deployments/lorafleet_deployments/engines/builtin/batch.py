"""Adapters as the layers hold them, and which rows of a step each one has."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from lorafleet_deployments.engines.builtin.kernels.interface import AnyKernels


@dataclass(frozen=True, eq=False)
class Adapter:
    terms: Any  # the factors, gains and biases of its linear layers, as the kernels packed them
    own: dict[int, Any]  # by module number: what it has in place of the base's, such as a weight
    vocab_size: int  # with its added tokens
    activation_tokens: tuple[int, ...] = ()
    # What applies before those tokens. As in PEFT, that is all but the terms.
    dormant: "Adapter | None" = None


class Batch:
    def __init__(self, kernels: AnyKernels, adapters: list[Adapter | None]) -> None:
        """`adapters` has an entry for each row."""
        self.adapters = adapters
        self.segments = kernels.segment([adapter and adapter.terms for adapter in adapters])
        # Runs of rows, and their adapter's `own`. Plain adapters and the base leave this empty.
        self.owners: list[tuple[slice, dict[int, Any]]] = []
        self._kernels = kernels
        end = 0
        for adapter, run in groupby(adapters):
            first, end = end, end + len(list(run))
            if adapter and adapter.own:
                self.owners.append((slice(first, end), adapter.own))

    def select(self, rows: slice | Iterable[int]) -> "Batch":
        if isinstance(rows, slice):
            return Batch(self._kernels, self.adapters[rows])
        return Batch(self._kernels, [self.adapters[row] for row in rows])
