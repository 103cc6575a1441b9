"""What a format's reader finds in a tenant's files, before it is checked against the base."""

from collections.abc import Callable
from dataclasses import dataclass

from adapter_store.formats.canonical import Floats


@dataclass(frozen=True)
class Stored:
    """A tensor in a tenant's file, not yet read."""

    key: str  # its name there, for messages
    shape: tuple[int, ...]
    read: Callable[[], Floats]  # a fresh float32 array of that shape

    def mapped(self, shape: tuple[int, ...], change: Callable[[Floats], Floats]) -> "Stored":
        return Stored(self.key, shape, lambda: change(self.read()))


@dataclass
class Draft:
    """One module's tensors, laid out as the canonical form's."""

    a: Stored | None = None
    b: Stored | None = None
    scale: float = 1.0
    magnitude: Stored | None = None  # DoRA's
    weight: Stored | None = None  # the whole of it, which may turn out to equal the base's


@dataclass(frozen=True)
class Saved:
    """A whole adapter."""

    format: str  # for people to read
    drafts: dict[str, Draft]  # by transformers' module path, fused or split, with any prefix
    trained_on: str | None = None  # a hint: never opened or downloaded
    activation_tokens: tuple[int, ...] = ()
