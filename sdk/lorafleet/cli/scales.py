"""`NAME=SCALE`, as mixes and merges are written on the command line."""

from collections.abc import Iterable

from lorafleet.errors import InvalidRequestError
from lorafleet.types import ScaledAdapter


def scaled_adapters(words: Iterable[str]) -> list[ScaledAdapter]:
    return [_parse(word) for word in words]


def _parse(word: str) -> ScaledAdapter:
    name, has_scale, scale = word.partition("=")
    try:
        return ScaledAdapter(name=name, scale=float(scale) if has_scale else 1)
    except ValueError:
        raise InvalidRequestError(
            f"Cannot read {word!r}. Write NAME or NAME=SCALE, such as support=0.7."
        ) from None
