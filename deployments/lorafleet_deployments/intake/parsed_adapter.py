"""What a reader finds in a tenant's files, before it is checked against the base."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from lorafleet_store.tensors.module_update import Floats

BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class LazyTensor:
    """A tensor in a tenant's file, whose values are read on demand."""

    key: str  # its name there, for messages
    shape: tuple[int, ...]
    read: Callable[[], Floats]  # a fresh float32 array of that shape
    read_rows: Callable[[slice], Floats] | None = None  # if a part costs less than the whole

    def map(self, shape: tuple[int, ...], change: Callable[[Floats], Floats]) -> "LazyTensor":
        """Returns a tensor of `shape` that applies `change` to these values when it is read."""
        return LazyTensor(self.key, shape, lambda: change(self.read()))

    def transposed(self) -> "LazyTensor":
        """Returns this tensor with its last two axes swapped."""
        shape = (*self.shape[:-2], *self.shape[-2:][::-1])
        return self.map(shape, lambda values: values.swapaxes(-1, -2))

    def blocks(self) -> Iterator[tuple[slice, Floats]]:
        """Yields a few megabytes at a time, along the first axis. Equal shapes are cut alike."""
        read_rows = self.read_rows or self.read().__getitem__
        step = max(1, BLOCK_VALUES // math.prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            rows = slice(start, min(start + step, self.shape[0]))
            yield rows, read_rows(rows)


class ResidualInit(StrEnum):
    """An initialisation that takes a part of the adapter's rank out of the base's weight.

    The adapter is trained against the residual, so folding must take the same part out again.
    """

    PISSA = "PiSSA"  # takes out the largest terms of the SVD
    KASA = "KaSA"  # the smallest
    OLORA = "OLoRA"  # the first terms of the QR decomposition, times the scale


@dataclass
class ParsedModule:
    """The tensors that a trainer saved for one module, laid out as in the canonical form."""

    a: LazyTensor | None = None
    b: LazyTensor | None = None
    scale: float = 1.0
    magnitude: LazyTensor | None = None  # DoRA's
    weight: LazyTensor | None = None  # the whole of it, which may turn out to equal the base's
    bias: LazyTensor | None = None  # likewise
    trains_weight: bool = False  # the trainer says so, as modules_to_save does
    b_bias: LazyTensor | None = None  # added to B's output, before the scale
    rows: LazyTensor | None = None  # stand in for those of an embedding or a head
    row_ids: tuple[int, ...] = ()  # distinct, in the order of `rows`
    residual_init: ResidualInit | None = None

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        """The tensors that are present, by the name of their field."""
        return {part: value for part, value in vars(self).items() if isinstance(value, LazyTensor)}


@dataclass(frozen=True)
class ParsedAdapter:
    """A whole adapter, as every reader returns it."""

    format: str  # for people to read
    modules: dict[str, ParsedModule]  # by transformers' path: fused or split, with any prefix
    trained_on: str | None = None  # a name or a path: never opened or downloaded
    activation_tokens: tuple[int, ...] = ()  # aLoRA's invocation tokens
    revision: str | None = None  # of `trained_on`
    # Saved copies of what is no module's weight or bias, such as attention sinks.
    parameters: dict[str, LazyTensor] = field(default_factory=dict)
    left_out: tuple[LazyTensor, ...] = ()  # each B of the parts that text does not pass through
