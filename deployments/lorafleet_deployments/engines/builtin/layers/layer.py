"""What the stand-ins share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lorafleet_deployments.engines.builtin.batch import Adapter, Batch
from lorafleet_deployments.engines.builtin.kernels.interface import AnyKernels, Span, Terms
from lorafleet_deployments.engines.builtin.kernels.operations import Scoring
from lorafleet_store.formats.update import Floats, Update


class Context:
    """One model's state. transformers hands a linear layer nothing but its input."""

    # Of the step under way.
    batch: Batch
    plan: Any

    def __init__(self, kernels: AnyKernels) -> None:
        self.kernels = kernels
        self.caches: list[Any] = []  # by layer
        self.num_modules = 0

    def new_number(self) -> int:
        self.num_modules += 1
        return self.num_modules - 1

    def vector(self, values: Tensor) -> Tensor:
        """A copy of a bias or the like, as the kernels take it."""
        return values.to(self.kernels.device, torch.float32, copy=True)

    def ids(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.kernels.device)

    @contextmanager
    def step(self, adapters: list[Adapter | None], spans: list[Span]) -> Iterator[Batch]:
        self.batch = Batch(self.kernels, adapters)
        with self.kernels.step(spans) as self.plan:
            yield self.batch
        del self.batch  # an idle engine must not keep its last adapters in memory

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, layer: int
    ) -> Tensor:
        return self.kernels.attend(query, key, value, scoring, self.caches[layer], self.plan)


@dataclass
class Parts:
    """An adapter while its updates are being taken in. Both are by module number."""

    terms: dict[int, Terms] = field(default_factory=dict)
    own: dict[int, Any] = field(default_factory=dict)


class Site(nn.Module):
    """A module that adapters may change."""

    kind: Literal["linear", "embedding", "head", "experts", "norm"]  # as in a base's record
    shape: tuple[int, ...]

    def __call__(self, x: Tensor) -> Any:
        return self.forward(x)  # skips the search for hooks, hundreds of times a step

    def take(self, update: Update, parts: Parts) -> None:
        """Add an update that fits it to an adapter's parts. Any thread may call this."""
        raise NotImplementedError


class Replaceable(Site):
    """A site whose work is one of the kernels' operations, except where it has been replaced."""

    number: int

    def amend(self, x: Tensor, y: Tensor, batch: Batch) -> None:
        """Overwrite the rows of y whose adapters have their own weights for this module."""
        raise NotImplementedError


def as_tensor(values: Floats | None) -> Tensor | None:
    """In the adapter's mapped file, so copy what is to be kept."""
    return None if values is None else torch.from_numpy(values)
