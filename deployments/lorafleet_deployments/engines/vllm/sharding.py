"""What one tensor-parallel rank of vLLM holds of each module: its weights, and a slot's factors."""

from dataclasses import dataclass
from math import prod

from lorafleet_deployments.models.shape import ModelShape
from lorafleet_store.records import VOCABULARY_KINDS, Module

# By the last part of a linear layer's name. Every rank is taken to hold the whole of any other.
SPLIT_BY_OUTPUT = {
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value"),
    *("q_b_proj", "kv_b_proj", "in_proj_qkv", "in_proj_qkvz", "in_proj_z"),
    *("gate_proj", "up_proj", "gate_up_proj", "c_fc", "fc1", "dense_h_to_4h"),
    *("in_proj", "w1", "w3"),
}
SPLIT_BY_INPUT = {
    *("o_proj", "out_proj", "dense", "c_proj"),
    *("down_proj", "fc2", "dense_4h_to_h", "w2"),
}
# vLLM gives each part of a fused layer an A of its own, except in these model types.
KEPT_FUSED = ("glm4", "phi3")
FUSED_PARTS = {"qkv_proj": 3, "gate_up_proj": 2, "in_proj_qkv": 3, "in_proj_qkvz": 4}
IN_PROJ_PARTS = {"lfm2": 3, "nemotron_h": 5}  # by model type


@dataclass(frozen=True)
class Sharding:
    """How a pool splits a model. The last two fields are options of vLLM's."""

    model: ModelShape
    ranks: int
    fully_sharded_loras: bool = False
    enable_expert_parallel: bool = False

    def weight_values(self, path: str, module: Module) -> int:
        return prod(self._shard(path, module))

    def slot_values(self, path: str, module: Module, rank: int) -> int:
        """Return the size of a module's two factors in one slot."""
        if module.kind in VOCABULARY_KINDS:  # whole, though the weights are split
            return rank * sum(module.shape)
        *experts, outputs, inputs = self._shard(path, module)
        name = path.rpartition(".")[2]
        model_type = self.model.config.model_type
        fused_parts = FUSED_PARTS | {"in_proj": IN_PROJ_PARTS.get(model_type, 1)}
        parts = 1 if model_type in KEPT_FUSED else fused_parts.get(name, 1)
        a, b = parts * rank * inputs, outputs * rank
        # One factor is split with the weight. The other is whole, unless this option splits it too.
        if self.fully_sharded_loras and name in SPLIT_BY_OUTPUT:
            a //= self.ranks
        elif self.fully_sharded_loras and name in SPLIT_BY_INPUT:
            b //= self.ranks
        return prod(experts) * (a + b)

    def _shard(self, path: str, module: Module) -> tuple[int, ...]:
        """Return the shape of one rank's part of a module's weight."""
        name = path.rpartition(".")[2]
        is_by_token = module.kind in VOCABULARY_KINDS or name == "embed_tokens_per_layer"
        if is_by_token or (module.is_stack and self.enable_expert_parallel):
            return (-(-module.shape[0] // self.ranks), *module.shape[1:])
        if module.kind != "linear" and not module.is_stack:
            return module.shape
        *experts, outputs, inputs = module.shape
        if name in SPLIT_BY_INPUT:
            inputs //= self.ranks
        elif name in ("k_proj", "v_proj"):  # with more ranks than KV heads, several hold each
            outputs //= min(self.ranks, self._kv_heads(path))
        elif name in SPLIT_BY_OUTPUT:
            outputs //= self.ranks
        return (*experts, outputs, inputs)

    def _kv_heads(self, path: str) -> int:
        index = next((int(part) for part in path.split(".") if part.isdecimal()), -1)
        layer = self.model.attention_layers.get(index)
        return layer.kv_heads if layer else self.ranks
