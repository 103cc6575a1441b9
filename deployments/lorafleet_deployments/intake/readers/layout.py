"""How other programs number a decoder's layers and order its query and key rows."""

import re

from lorafleet_deployments.intake.parsed_adapter import LazyTensor
from lorafleet_deployments.models.families import RotaryLayout
from lorafleet_store.records import Base
from lorafleet_store.tensors.canonical import Floats

# A decoder's layers, for the formats that go by their numbers.


IN_LAYER = re.compile(r"(?:^|\.)layers\.([0-9]+)\.(.+)")  # gives the number, and the rest


def num_layers(base: Base) -> int:
    return len({match[1] for match in map(IN_LAYER.search, base.modules) if match})


# The two orders of a query or key projection's rows.
#
# Rotary embeddings turn pairs of a head's channels. transformers pairs each channel with the one
# half a head away. Meta's code pairs neighbours, and llama.cpp and torchtune follow it for some
# architectures.


def interleaved_heads(path: str, base: Base, layout: RotaryLayout) -> int | None:
    """Returns a module's number of heads if `layout` interleaves its rows, and otherwise None."""
    if layout != "interleaved":
        return None
    return {"q_proj": base.num_heads, "k_proj": base.num_kv_heads}.get(path.rpartition(".")[2])


def interleave(rows: Floats, heads: int) -> Floats:
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def deinterleaved(tensor: LazyTensor, heads: int) -> LazyTensor:
    """A tensor whose rows do not divide among the heads is left for the shape check to refuse."""
    shape = tensor.shape
    if not shape or 0 in shape or shape[0] % (2 * heads):
        return tensor
    return tensor.mapped(
        shape, lambda rows: rows.reshape(heads, -1, 2, *shape[1:]).swapaxes(1, 2).reshape(shape)
    )
