"""The exact weighted sum: factors set side by side, so that their ranks add up."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lorafleet.errors import InvalidRequestError
from lorafleet_store.formats import canonical
from lorafleet_store.formats.canonical import Adapter
from lorafleet_store.formats.update import NEVER, Floats, Update

Scaled = Sequence[tuple[Adapter, float]]


def write_sum(parts: Sequence[tuple[Path, float]], output: Path) -> None:
    adapters = [(Adapter(file), scale) for file, scale in parts]
    sums = ((module, add(updates)) for module, updates in by_module(adapters))
    canonical.write(adapters[0][0].header, sums, output)


def by_module(adapters: Scaled) -> Iterator[tuple[str, list[Update]]]:
    """The scaled updates of each module that any of them changes."""
    for module in sorted({module for adapter, _ in adapters for module in adapter}):
        yield module, [_scaled(each[module], scale) for each, scale in adapters if module in each]


def add(updates: Sequence[Update]) -> Update:
    a = [update.a for update in updates if update.a is not None]
    b = [update.b for update in updates if update.b is not None]
    deltas = [update.bias_delta for update in updates if update.bias_delta is not None]
    return Update(
        a=np.concatenate(a, axis=-2) if a else None,
        b=np.concatenate(b, axis=-1) if b else None,
        bias_delta=_keeping_cuts(np.sum(deltas, axis=0), deltas) if deltas else None,
    )


def _scaled(update: Update, scale: float) -> Update:
    try:
        with np.errstate(over="raise"):
            b, bias_delta = (
                None if part is None else part * np.float32(scale)
                for part in (update.b, update.bias_delta)
            )
    except FloatingPointError:
        raise InvalidRequestError(
            f"An adapter overflows float32 at the scale {scale:g}. Use a smaller one."
        ) from None
    if bias_delta is not None and update.bias_delta is not None:
        bias_delta = _keeping_cuts(bias_delta, [update.bias_delta])
    return Update(a=update.a, b=b, bias_delta=bias_delta)


def _keeping_cuts(result: Floats, deltas: Sequence[Floats]) -> Floats:
    """A token that was cut stays cut. A negative scale would make it the only choice."""
    return np.where(np.any(np.equal(deltas, NEVER), axis=0), np.float32(NEVER), result)
