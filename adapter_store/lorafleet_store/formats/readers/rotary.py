"""The two orders of a query or key projection's rows.

Rotary embeddings turn pairs of a head's channels. transformers pairs each channel with the one
half a head away. Meta's code pairs neighbours, and llama.cpp and torchtune follow it for some
architectures.
"""

from lorafleet_store.formats.draft import Stored
from lorafleet_store.formats.update import Floats
from lorafleet_store.records import Base


def rotated_heads(path: str, base: Base) -> int | None:
    """None for a module whose outputs are not rotated."""
    return {"q_proj": base.num_heads, "k_proj": base.num_kv_heads}.get(path.rpartition(".")[2])


def interleave(rows: Floats, heads: int) -> Floats:
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def deinterleaved(tensor: Stored, heads: int) -> Stored:
    """A tensor whose rows do not divide among the heads is left for the shape check to refuse."""
    shape = tensor.shape
    if not shape or 0 in shape or shape[0] % (2 * heads):
        return tensor
    return tensor.mapped(
        shape, lambda rows: rows.reshape(heads, -1, 2, *shape[1:]).swapaxes(1, 2).reshape(shape)
    )
