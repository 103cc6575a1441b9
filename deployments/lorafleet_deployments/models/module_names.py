"""The names by which trainers and checkpoints know a base's modules."""

import re

from lorafleet_deployments.models.families import get_family
from lorafleet_store.records import Base

# What PEFT, DDP and the multimodal models put in front of the decoder's own names.
OUTER_NAMES = {"base_model", "module", "model", "language_model", "text_model"}
TORCH_WRAPPERS = re.compile(r"\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
# Older releases' names, and Tinker's.
OTHER_NAMES = {"block_sparse_moe": "mlp", "embed_out": "lm_head", "unembed_tokens": "lm_head"}
# Some models keep these apart, and others stack their rows in this order.
PARTS_OF_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkv": ("in_proj_q", "in_proj_k", "in_proj_v"),
}
EXPERT_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}  # Mixtral's and Tinker's


class ModuleNames:
    def __init__(self, base: Base) -> None:
        backbones = {path.partition(".")[0] for path in base.modules if "." in path}
        self._outer = OUTER_NAMES | backbones
        self._renamed = OTHER_NAMES | get_family(base.model_type).module_aliases
        self._paths = {self.normalize(path): path for path in base.modules}

    def normalize(self, path: str) -> str:
        """What all the spellings of a path have in common.

        Only known names come off its front: a vision tower has a layers.0.self_attn.q_proj too.
        """
        names = TORCH_WRAPPERS.sub("", path).split(".")
        first = next((n for n, name in enumerate(names) if name not in self._outer), 0)
        renamed = self._renamed | EXPERT_NAMES if "experts" in names else self._renamed
        return ".".join(renamed.get(name, name) for name in names[first:])

    def find(self, path: str) -> str | None:
        """The base's own spelling, if it has the module."""
        return self._paths.get(self.normalize(path))
