"""Matches the names that trainers and checkpoints give a base's modules to its own."""

import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Protocol

from lorafleet_deployments.models.families import get_family
from lorafleet_store.records import Base, Module

# What PEFT, DDP, Nemotron's checkpoints and multimodal models put before the decoder's own names.
PREFIXES = {"base_model", "module", "model", "backbone", "language_model", "text_model"}
TORCH_WRAPPERS = re.compile(r"\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
# Older releases' names, and Tinker's.
ALIASES = {"block_sparse_moe": "mlp", "embed_out": "lm_head", "unembed_tokens": "lm_head"}
# Some models keep these apart, and others stack their rows in this order.
PARTS_OF_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkv": ("in_proj_q", "in_proj_k", "in_proj_v"),
}
# Tinker adapts the first rows of a Mamba layer's in_proj as these, and leaves the rest alone.
MAMBA_PARTS = ("gate_proj", "x_proj")
EXPERT_ALIASES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}  # Mixtral's and Tinker's
MAX_REMEMBERED_PATHS = 4096


class HasModules(Protocol):
    """A `Base`, or a part of one."""

    @property
    def model_type(self) -> str: ...

    @property
    def modules(self) -> Mapping[str, Module]: ...


class ModuleNames:
    """Looks up a base's modules by any of their names."""

    def __init__(self, base: HasModules) -> None:
        backbones = {path.partition(".")[0] for path in base.modules if "." in path}
        self._normalize = _normalizer(frozenset(PREFIXES | backbones), base.model_type)
        self._paths = {self.normalize(path): path for path in base.modules}

    def normalize(self, path: str) -> str:
        """Returns a path without its prefixes, wrappers and aliases.

        Only known prefixes come off, since a vision tower has a layers.0.self_attn.q_proj too.
        """
        return self._normalize(path)

    def find(self, path: str) -> str | None:
        """Returns the base's own path of a module, or None if it has no such module."""
        return self._paths.get(self.normalize(path))


@cache
def _normalizer(prefixes: frozenset[str], model_type: str) -> Callable[[str], str]:
    """Returns a function that remembers its results, since a push looks each path up many times."""
    usual = ALIASES | get_family(model_type).module_aliases

    @lru_cache(MAX_REMEMBERED_PATHS)
    def normalize(path: str) -> str:
        names = TORCH_WRAPPERS.sub("", path).split(".")
        first = next((n for n, name in enumerate(names) if name not in prefixes), 0)
        aliases = EXPERT_ALIASES | usual if "experts" in names else usual
        return ".".join(aliases.get(name, name) for name in names[first:])

    return normalize


def embedding_and_head(base: Base) -> tuple[str, str]:
    """Returns the paths of the base's embedding and of its head."""
    path_of_kind = {module.kind: path for path, module in base.modules.items()}
    return path_of_kind["embedding"], path_of_kind["head"]
