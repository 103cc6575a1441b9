"""How other programs number a decoder's layers and order its query and key rows.

`RotaryLayout` explains the two orders. llama.cpp and torchtune interleave for some families.
"""

import re

from lorafleet_deployments.intake.parsed_adapter import LazyTensor
from lorafleet_deployments.models.families import RotaryLayout
from lorafleet_store.records import Base
from lorafleet_store.tensors.module_update import Floats

LAYER_PATH = re.compile(r"(?:^|\.)layers\.([0-9]+)\.(.+)")  # the layer's number, and the rest


def num_layers(base: Base) -> int:
    """Returns the number of the base's decoder layers."""
    return len({match[1] for match in map(LAYER_PATH.search, base.modules) if match})


def interleaved_heads(path: str, base: Base, layout: RotaryLayout) -> int | None:
    """Returns a module's number of heads if `layout` interleaves its rows, and otherwise None."""
    if layout != "interleaved":
        return None
    return {"q_proj": base.num_heads, "k_proj": base.num_kv_heads}.get(path.rpartition(".")[2])


def interleave(rows: Floats, heads: int) -> Floats:
    """Reorders rows from transformers' layout to the interleaved one."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def deinterleave(tensor: LazyTensor, heads: int) -> LazyTensor:
    """Reorders rows from the interleaved layout to transformers'.

    A tensor whose rows do not divide among the heads is left for the shape check to refuse.
    """
    shape = tensor.shape
    if not shape or 0 in shape or shape[0] % (2 * heads):
        return tensor
    return tensor.map(
        shape, lambda rows: rows.reshape(heads, -1, 2, *shape[1:]).swapaxes(1, 2).reshape(shape)
    )
