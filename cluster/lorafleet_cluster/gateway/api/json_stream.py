"""Encodes JSON in pieces, so that a large reply can be written in time slices."""

import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

# In a value, this stands for a list of its batches' items. Each batch is made as it is written.
# It is a sequence, or what `encode_batch` made of one.
Batches = Iterator[Sequence[Any] | str]


@dataclass(frozen=True)
class Encoded:
    """In a value, this stands for JSON that is written just as it is."""

    text: str


NUMBERS_AT_ONCE = 4096
_MARK = uuid.uuid4().hex  # which no tenant ever sees, and so no text holds


def in_batches(numbers: Sequence[int]) -> Iterator[list[int]]:
    for start in range(0, len(numbers), NUMBERS_AT_ONCE):
        yield list(numbers[start : start + NUMBERS_AT_ONCE])


def encode_batch(batch: Sequence[Any]) -> str:
    """Encodes a batch that comes many times. It must hold no batches itself."""
    return "".join(_items([batch], ensure_ascii=True))


def json_pieces(value: object, ensure_ascii: bool) -> Iterator[str]:
    """Yields the JSON of a value, with one piece or more for each batch in it."""
    return _items([[value]], ensure_ascii)


def _items(batches: Iterable[Sequence[Any] | str], ensure_ascii: bool) -> Iterator[str]:
    """Yields the batches' items, with commas but no brackets."""
    left_out: list[Batches | Encoded] = []

    def leave_out(inner: Batches | Encoded) -> str:
        left_out.append(inner)
        return _MARK

    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, separators=(",", ":"), default=leave_out)
    for number, batch in enumerate(filter(None, batches)):
        items = batch if isinstance(batch, str) else encoder.encode(batch)[1:-1]
        first, *rest = items.split(f'"{_MARK}"') if left_out else [items]
        yield f",{first}" if number else first
        for inner, after in zip(left_out, rest, strict=True):
            if isinstance(inner, Encoded):
                yield inner.text + after
            else:
                yield "["
                yield from _items(inner, ensure_ascii)
                yield f"]{after}"
        left_out.clear()
