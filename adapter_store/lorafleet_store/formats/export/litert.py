"""Writes LiteRT's file of LoRA weights: all four attention projections of every layer, at one rank.

Zeros fill in for untrained projections and pad smaller ranks, which changes no answer.
"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np

from lorafleet.errors import InvalidRequestError
from lorafleet_store.formats.canonical import Adapter
from lorafleet_store.formats.export.limits import cannot_hold, require_within
from lorafleet_store.formats.export.tflite_file import MAX_BYTES, write_tflite
from lorafleet_store.formats.folding.sites import Sites
from lorafleet_store.formats.readers.layers import IN_LAYER, num_layers
from lorafleet_store.formats.update import Floats
from lorafleet_store.records import Base

# By layer and LiteRT's letter for a projection: the module, and which of its rows.
Projections = dict[tuple[int, str], tuple[str, range]]


def write(adapter: Adapter, base: Base, path: Path) -> None:
    projections = _projections(base)
    if not projections or len(projections) != 4 * num_layers(base):
        raise InvalidRequestError(
            f"LiteRT's LoRA needs query, key, value and output projections in every layer, which "
            f"{base.id} is not known to have. Pull the adapter as PEFT."
        )
    require_within("LiteRT", set(), adapter, base)
    if others := sorted(adapter.keys() - {module for module, _ in projections.values()}):
        raise cannot_hold("LiteRT", f"LoRA outside attention (on {others[0]}, for one)")
    widths = (base.modules[module].shape[1] + len(rows) for module, rows in projections.values())
    size = 4 * adapter.rank * sum(widths)
    if size > MAX_BYTES:
        raise cannot_hold("LiteRT", f"{size:,} bytes of weights once padded to one rank")
    write_tflite(_tensors(adapter, base, projections), size, adapter.rank, path)


def _projections(base: Base) -> Projections:
    matches = filter(None, map(IN_LAYER.search, base.modules))
    layers = {int(match[1]): match.string.removesuffix(match[2]) for match in matches}
    sites = Sites(base)
    found: Projections = {}
    for (layer, prefix), letter in product(layers.items(), "qkvo"):
        if site := sites.find(f"{prefix}self_attn.{letter}_proj"):
            (path,) = site.paths
            rows = range(base.modules[path].shape[0])
            found[layer, letter] = path, rows[site.outputs or slice(None)]
    return found


def _tensors(
    adapter: Adapter, base: Base, projections: Projections
) -> Iterator[tuple[str, Floats]]:
    rank = adapter.rank
    for layer in range(num_layers(base)):
        for letter in "qkvo":
            module, rows = projections[layer, letter]
            a = np.zeros((base.modules[module].shape[1], rank), np.float32)
            b = np.zeros((rank, len(rows)), np.float32)
            if module in adapter:
                own_rank = adapter.shapes[module]["a"][0]
                a[:, :own_rank] = adapter.read(module, "a").T
                b[:own_rank] = adapter.read(module, "b")[rows.start : rows.stop].T
            yield f"lora_atten_{letter}_a_prime_weight_{layer}", a
            yield f"lora_atten_{letter}_b_prime_weight_{layer}", b
