"""llama.cpp's names for transformers' modules."""

from collections.abc import Iterable

import gguf

from lorafleet_deployments.models.families import GgufArchitecture
from lorafleet_deployments.models.module_names import PARTS_OF_FUSED

ARCH_OF_NAME = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}


def module_names(
    architecture: GgufArchitecture, paths: Iterable[str], num_layers: int
) -> dict[str, str]:
    """Returns llama.cpp's names by module path, with fused experts taken apart."""
    names = gguf.get_tensor_name_map(ARCH_OF_NAME[architecture.name], num_layers)
    return {
        part: name
        for path in paths
        for part in split_experts(path)
        if (name := names.get_name(part.replace("language_model.", "")))
    }


def split_experts(path: str) -> list[str]:
    """Returns the paths of a module's parts in llama.cpp.

    It keeps the experts' gate and up projections apart, where transformers stacks them.
    """
    if path.endswith(".experts.gate_up_proj"):
        return [path.replace("gate_up_proj", half) for half in PARTS_OF_FUSED["gate_up_proj"]]
    return [path]
