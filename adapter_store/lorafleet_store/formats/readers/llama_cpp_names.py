"""What llama.cpp calls a base's architecture and modules."""

from typing import NamedTuple

import gguf
from gguf import MODEL_ARCH

from lorafleet_store.formats.readers.layers import num_layers
from lorafleet_store.formats.readers.rotary import rotated_heads
from lorafleet_store.formats.update import Floats
from lorafleet_store.module_names import PARTS_OF_FUSED
from lorafleet_store.records import Base


class Architecture(NamedTuple):
    """What llama.cpp's converter does to a family's tensors, besides renaming them."""

    kind: MODEL_ARCH
    interleaves: bool = False  # the rows of queries and keys
    norm_offset: float = 0.0  # added to the weights of norms

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.kind]

    def interleaved_heads(self, path: str, base: Base) -> int | None:
        return rotated_heads(path, base) if self.interleaves else None

    def without_offset(self, norm: Floats) -> Floats:
        return norm - self.norm_offset


# By transformers' model type. Each family has a converter class of its own, which may reorder
# rows without changing any shape, so one that is not listed cannot be guessed at.
ARCHITECTURES = {
    "gemma": Architecture(MODEL_ARCH.GEMMA, norm_offset=1.0),
    "gemma2": Architecture(MODEL_ARCH.GEMMA2, norm_offset=1.0),
    "gemma3_text": Architecture(MODEL_ARCH.GEMMA3, norm_offset=1.0),
    "granite": Architecture(MODEL_ARCH.GRANITE, interleaves=True),
    "llama": Architecture(MODEL_ARCH.LLAMA, interleaves=True),
    "mistral": Architecture(MODEL_ARCH.LLAMA, interleaves=True),
    "mixtral": Architecture(MODEL_ARCH.LLAMA, interleaves=True),
    "olmo2": Architecture(MODEL_ARCH.OLMO2),
    "phi3": Architecture(MODEL_ARCH.PHI3),
    "qwen2": Architecture(MODEL_ARCH.QWEN2),
    "qwen2_moe": Architecture(MODEL_ARCH.QWEN2MOE),
    "qwen3": Architecture(MODEL_ARCH.QWEN3),
    "qwen3_moe": Architecture(MODEL_ARCH.QWEN3MOE),
}


def tensor_names(architecture: Architecture, base: Base) -> dict[str, str]:
    """By module path, with the experts' fused projections taken apart."""
    names = gguf.get_tensor_name_map(architecture.kind, num_layers(base))
    return {
        part: f"{name}.weight"
        for path in base.modules
        for part in parts_of(path)
        if (name := names.get_name(part.replace("language_model.", "")))
    }


def parts_of(path: str) -> list[str]:
    """llama.cpp keeps the experts' gate and up projections apart; transformers stacks them."""
    if path.endswith(".experts.gate_up_proj"):
        return [path.replace("gate_up_proj", half) for half in PARTS_OF_FUSED["gate_up_proj"]]
    return [path]
