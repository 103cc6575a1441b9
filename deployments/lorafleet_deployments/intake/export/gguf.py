"""Writes a GGUF adapter for llama.cpp, in float32."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.intake.export.limits import cannot_hold, require_supported
from lorafleet_deployments.intake.readers.gguf import tensor_names
from lorafleet_deployments.models.families import GgufArchitecture, get_family
from lorafleet_deployments.models.gguf.names import split_experts
from lorafleet_deployments.models.rotary_layout import interleave, interleaved_heads
from lorafleet_store.records import Base, Feature
from lorafleet_store.tensors.canonical import CanonicalAdapter
from lorafleet_store.tensors.module_update import Floats

VOCABULARY_FEATURES = {Feature.EMBEDDING, Feature.HEAD}


def write(adapter: CanonicalAdapter, base: Base, path: Path) -> None:
    """Writes the adapter to `path`, or raises InvalidRequestError."""
    architecture = get_family(base.model_type).gguf
    if architecture is None:
        raise InvalidRequestError(
            f"GGUF is not written for {base.id}, because llama.cpp's row order is not known for "
            f"its architecture, {base.model_type}. Pull the adapter as PEFT, and convert that "
            "with llama.cpp's convert_lora_to_gguf.py."
        )
    require_supported(
        "GGUF", VOCABULARY_FEATURES | {Feature.EXPERTS, Feature.ACTIVATION}, adapter, base
    )
    if (
        base.is_tied and adapter.features(base) & VOCABULARY_FEATURES
    ):  # llama.cpp has one tensor for both
        raise cannot_hold("GGUF", "LoRA on an embedding or head that the base ties to the other")

    with closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)  # a scale of 1, at any rank
        if tokens := adapter.header.activation_tokens:
            kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT32
            writer.add_key_value(gguf.Keys.Adapter.ALORA_INVOCATION_TOKENS, list(tokens), *kinds)
        # Two passes, so that one module is in memory at a time.
        for name, tensor in _tensors(adapter, base, architecture):
            writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, tensor in _tensors(adapter, base, architecture):
            writer.write_tensor_data(np.ascontiguousarray(tensor))


def _tensors(
    adapter: CanonicalAdapter, base: Base, architecture: GgufArchitecture
) -> Iterator[tuple[str, Floats]]:
    """Yields each factor under llama.cpp's name, and in its row order."""
    names = tensor_names(architecture, base)
    for path in adapter:
        a, b = adapter.read(path, "a"), adapter.read(path, "b")
        if heads := interleaved_heads(path, base, architecture.rotary):
            b = interleave(b, heads)
        parts = split_experts(path)
        for part, rows in zip(parts, np.split(b, len(parts), axis=-2), strict=True):
            if part not in names:
                raise cannot_hold("GGUF", f"LoRA on {path}")
            yield f"{names[part]}.lora_a", a.T if base.modules[path].kind == "embedding" else a
            yield f"{names[part]}.lora_b", rows
