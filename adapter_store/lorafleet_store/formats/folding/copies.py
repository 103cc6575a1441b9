"""Tells what training changed from what a trainer merely saved again."""

import numpy as np
from numpy.typing import NDArray

from lorafleet_store.formats.draft import Stored
from lorafleet_store.formats.update import Floats


def changed_rows(saved: Stored, original: Stored) -> NDArray[np.bool_]:
    """Along the first axis. Rows that the original lacks count as changed."""
    changed = np.ones(saved.shape[0], bool)
    for (rows, ours), (_, theirs) in zip(saved.blocks(), original.blocks(), strict=True):
        changed[rows][: len(theirs)] = differs(ours[: len(theirs)], theirs)
    return changed


def differs(saved: Floats, original: Floats) -> NDArray[np.bool_]:
    """Row by row. A trainer that loads the base in 16 bits saves a rounded copy of it."""
    within_a_row = tuple(range(1, saved.ndim))
    changed: NDArray[np.bool_] = (saved != original).any(within_a_row)
    for rounded in (_to_bfloat16, _to_float16):
        if changed.any():
            changed &= (saved != rounded(original)).any(within_a_row)
    return changed


def _to_bfloat16(values: Floats) -> Floats:
    """To the nearest, and ties to even, as torch rounds."""
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return rounded.view(np.float32)


def _to_float16(values: Floats) -> Floats:
    return values.astype(np.float16).astype(np.float32)
