"""What a format's reader finds in a tenant's files, before it is checked against the base."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from lorafleet_store.tensors.canonical import Floats

BLOCK_SIZE = 2**22  # values


@dataclass(frozen=True)
class LazyTensor:
    """A tensor in a tenant's file, not yet read."""

    key: str  # its name there, for messages
    shape: tuple[int, ...]
    read: Callable[[], Floats]  # a fresh float32 array of that shape
    read_rows: Callable[[slice], Floats] | None = None  # if a part costs less than the whole

    def mapped(self, shape: tuple[int, ...], change: Callable[[Floats], Floats]) -> "LazyTensor":
        return LazyTensor(self.key, shape, lambda: change(self.read()))

    def transposed(self) -> "LazyTensor":
        """With its last two axes swapped."""
        shape = (*self.shape[:-2], *self.shape[-2:][::-1])
        return self.mapped(shape, lambda values: values.swapaxes(-1, -2))

    def blocks(self) -> Iterator[tuple[slice, Floats]]:
        """A few megabytes at a time, along the first axis. Equal shapes are cut alike."""
        read_rows = self.read_rows or self.read().__getitem__
        step = max(1, BLOCK_SIZE // math.prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            rows = slice(start, min(start + step, self.shape[0]))
            yield rows, read_rows(rows)


class ResidualInit(StrEnum):
    """What a method takes out of the base's weight before training, at the adapter's rank."""

    LARGEST = "PiSSA"  # terms of its SVD
    SMALLEST = "KaSA"
    FIRST_OF_QR = "OLoRA"  # times the scale


@dataclass
class ModuleTensors:
    """One module's tensors, laid out as the canonical form's."""

    a: LazyTensor | None = None
    b: LazyTensor | None = None
    scale: float = 1.0
    magnitude: LazyTensor | None = None  # DoRA's
    weight: LazyTensor | None = None  # the whole of it, which may turn out to equal the base's
    bias: LazyTensor | None = None  # likewise
    b_bias: LazyTensor | None = None  # added to B's output, before the scale
    rows: LazyTensor | None = None  # stand in for those of an embedding or a head
    row_ids: tuple[int, ...] = ()  # distinct, in the order of `rows`
    removal: ResidualInit | None = None

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        return {part: value for part, value in vars(self).items() if isinstance(value, LazyTensor)}


@dataclass(frozen=True)
class ParsedAdapter:
    """A whole adapter."""

    format: str  # for people to read
    drafts: dict[
        str, ModuleTensors
    ]  # by transformers' module path, fused or split, with any prefix
    trained_on: str | None = None  # a name or a path: never opened or downloaded
    activation_tokens: tuple[int, ...] = ()
    revision: str | None = None  # of `trained_on`
