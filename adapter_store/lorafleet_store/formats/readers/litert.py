"""Reads LiteRT's .tflite files of LoRA weights, whose factors are transposed and already scaled."""

import re
from collections import defaultdict
from pathlib import Path

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.containers.tflite_file import open_tflite
from lorafleet_store.formats.draft import Draft, Saved
from lorafleet_store.formats.messages import PUSH_TO_ITS_BASE, quoted
from lorafleet_store.formats.readers.layers import num_layers
from lorafleet_store.records import Base

KEY = re.compile(r"lora_atten_([qkvo])_([ab])_prime_weight_(0|[1-9][0-9]*)")


def read(path: Path, base: Base) -> Saved:
    drafts: defaultdict[str, Draft] = defaultdict(Draft)
    layers = set()
    for key, tensor in open_tflite(path).items():
        if not (match := KEY.fullmatch(key)):
            raise AdapterRefusedError(
                f"The tensor {quoted(key)} is not one of litert-torch's LoRA weights. Push the "
                "file that its LoRA.to_tflite() writes, or the PEFT folder."
            )
        projection, factor, layer = match.groups()
        draft = drafts[f"model.layers.{layer}.self_attn.{projection}_proj"]
        setattr(draft, factor, tensor.transposed())
        layers.add(layer)

    # The file names no architecture, but it always covers every layer.
    if len(layers) != num_layers(base):
        raise AdapterRefusedError(
            f"The adapter is for a model of {len(layers)} layers, which {base.id} is not. "
            f"{PUSH_TO_ITS_BASE}"
        )
    trained = {module: draft for module, draft in drafts.items() if not _is_filler(draft)}
    return Saved("LiteRT", trained or dict(drafts))


def _is_filler(draft: Draft) -> bool:
    """Zeros stand in for the projections that were not trained."""
    factors = (draft.a, draft.b)
    return all(each and len(each.shape) == 2 and not each.read().any() for each in factors)
