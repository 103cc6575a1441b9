"""How other programs number a decoder's layers and order its query and key rows.

`RotaryLayout` explains the two orders. llama.cpp and torchtune interleave for some families.
"""

import re
from functools import partial

from lorafleet_deployments.intake.parsed_adapter import LazyTensor
from lorafleet_deployments.models import rotary_layout
from lorafleet_store.records import Base

LAYER_PATH = re.compile(r"(?:^|\.)layers\.([0-9]+)\.(.+)")  # the layer's number, and the rest


def num_layers(base: Base) -> int:
    """Returns the number of the base's decoder layers."""
    return len({match[1] for match in map(LAYER_PATH.search, base.modules) if match})


def deinterleave(tensor: LazyTensor, heads: int) -> LazyTensor:
    """Reorders rows from the interleaved layout to transformers'.

    A tensor whose rows do not divide among the heads is left for the shape check to refuse.
    """
    shape = tensor.shape
    if not shape or 0 in shape or shape[0] % (2 * heads):
        return tensor
    return tensor.map(shape, partial(rotary_layout.deinterleave, heads=heads))
