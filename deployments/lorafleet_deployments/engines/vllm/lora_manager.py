"""Extends the manager of a vLLM worker's slots, so that they follow the pool's `SlotLayout`.

The option `lora_target_modules` cannot do this. It takes vLLM's names for layers, which only a
worker knows, and a name that also matches a layer with no LoRA ends the start.
"""

import copy
from typing import Any

import torch
from vllm.lora.layers import FusedMoEWithLoRA, VocabParallelEmbeddingWithLoRA
from vllm.lora.lora_weights import PackedLoRALayerWeights
from vllm.lora.model_manager import LRUCacheLoRAModelManager
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

from lorafleet_deployments.engines.vllm.arguments import unsupported_lora
from lorafleet_deployments.engines.vllm.slot_layout import SlotLayout
from lorafleet_deployments.models.families import get_family
from lorafleet_deployments.models.module_names import EXPERT_ALIASES, ModuleNames
from lorafleet_store.records import LATENT_PROJECTION, VOCABULARY_KINDS

NOT_LINEAR_TO_TRAINERS = ("gate", "router", "conv1d", "conv")  # vLLM takes these for linear layers
STACKS = ("gate_up_proj", "up_proj", "down_proj")  # transformers'. Nemotron's experts have no gate
RESIZING_PARTS = ("rows", "row_ids", "bias_delta")  # `adapters` lets them in for nothing else


def install_lora_manager() -> None:
    """Make vLLM use `LoraManager`. Call it in a worker, before it loads its model."""
    LRUCacheWorkerLoRAManager._manager_cls = LoraManager


class FlatEmbeddingWithLora(VocabParallelEmbeddingWithLoRA):  # type: ignore[misc]
    """Flattens the ids, which a model from transformers gives as a batch of one row.

    vLLM would take that row for one token, and give all of it the first request's factor A.
    """

    def forward(self, x: torch.Tensor) -> Any:
        return super().forward(x.flatten()).view(*x.shape, -1)


class LoraManager(LRUCacheLoRAModelManager):  # type: ignore[misc]
    """Gives slots to the layout's modules alone, and takes adapters in canonical form."""

    supported_lora_modules: list[str]  # the last parts of names, both to wrap and to accept
    _layer_names: dict[str, str]  # vLLM's, by normalized name

    def __init__(self, *, lora_config: Any, vllm_config: Any, **arguments: Any) -> None:
        self._layout = SlotLayout.model_validate(vllm_config.additional_config[SlotLayout.KEY])
        self._names = ModuleNames(self._layout)
        # On a copy, since vLLM's core would take it to mean that the head has LoRA.
        lora_config = copy.copy(lora_config)
        lora_config.enable_embedding_modules = True
        super().__init__(lora_config=lora_config, vllm_config=vllm_config, **arguments)
        # vLLM's loader passes over the tensors with these names.
        skipped = getattr(self.model, "lora_skip_prefixes", None) or ()
        self.model.lora_skip_prefixes = [*skipped, *RESIZING_PARTS]

    def ignored_modules(self, lora_id: int) -> list[str]:
        """Return the modules of a loaded adapter that vLLM does not apply.

        It checks only the last part of a module's name, and silently drops what matches no layer.
        """
        adapter = self.get_adapter(lora_id)
        applied = {id(self._get_lora_layer_weights(adapter, layer)) for layer in self.modules}
        return [module for module, weights in adapter.loras.items() if id(weights) not in applied]

    def free_host_copy(self, lora_id: int) -> None:
        """Drop the whole copy of a loaded adapter that each rank keeps, to refill a slot from.

        vLLM has as many slots as it has places for copies, so an adapter never loses only its slot.
        torch keeps pinned memory from reuse until the device has read it.
        """
        self.get_adapter(lora_id).loras.clear()

    def _create_lora_modules(self) -> None:
        """Wrap the layers that the layout covers, or say which part of `lora_on` vLLM lacks."""
        self._layout.check_model_class(type(self.model))
        self._choose_layers()
        super()._create_lora_modules()
        self._mend_layers()
        parts = (part for parts in self.packed_modules.values() for part in parts)
        self._layer_names = {self._names.normalize(name): name for name in (*parts, *self.modules)}
        for path, module in self._layout.modules.items():
            if module.is_stack:
                self._check_stack(path, module.shape)
            elif module.kind in VOCABULARY_KINDS and self._layer_name(path) not in self.modules:
                raise unsupported_lora(module.kind, "its model has no such layer that takes LoRA")
        if self._layout.paths("experts"):
            names = (*STACKS, *EXPERT_ALIASES)
            self.supported_lora_modules += [f"experts.{name}" for name in names]

    def _choose_layers(self) -> None:
        """List the layers to wrap. Experts, routers and embeddings are in only if the layout is."""
        layout = self._layout
        optional = {"experts", LATENT_PROJECTION, *NOT_LINEAR_TO_TRAINERS}
        for layer in self.model.modules():
            optional.update(getattr(layer, "embedding_modules", None) or ())
        wanted = {_last_part(path) for path in layout.modules}
        embeddings = set(map(_last_part, layout.paths("embedding")))  # some of which vLLM renames
        aliases = get_family(layout.model_type).module_aliases
        wanted.update(alias for alias, name in aliases.items() if name in embeddings)
        if any(".experts." in path for path in layout.modules):  # stacks, or a layer for each
            wanted.add("experts")
        # vLLM's own list has its fused layers, and lacks many an embedding that it can wrap.
        self.supported_lora_modules = sorted(set(self.supported_lora_modules) - optional | wanted)

    def _mend_layers(self) -> None:
        """Mend the wrappers that would silently give wrong answers."""
        wrappers = {layer.base_layer: layer for layer in self.modules.values()}
        for layer in self.modules.values():
            if type(layer) is VocabParallelEmbeddingWithLoRA:
                layer.__class__ = FlatEmbeddingWithLora
            elif isinstance(layer, FusedMoEWithLoRA) and layer.base_layer.gate in wrappers:
                # vLLM gives the router's wrapper to the experts' wrapper, which never calls it.
                layer.base_layer.gate = wrappers[layer.base_layer.gate]

    def _check_stack(self, path: str, shape: tuple[int, ...]) -> None:
        """Reject experts that are not laid out as `_pack_experts` takes them to be."""
        parent, _, name = path.rpartition(".")
        layer = self.modules.get(self._layer_name(parent))
        if isinstance(layer, FusedMoEWithLoRA) and name in STACKS:
            count, outputs, inputs = shape
            hidden_size = outputs if name == "down_proj" else inputs
            config = layer.moe_config
            if (count, hidden_size) == (config.num_experts, config.hidden_dim_unpadded):
                return
        raise unsupported_lora("experts", f"it has no layer in the form of {path}")

    def _layer_name(self, path: str) -> str:
        """Return vLLM's name for one of transformers' modules. Prefixes and aliases may differ."""
        if path in self.modules:
            return path
        return self._layer_names.get(self._names.normalize(path), path)

    def _create_merged_loras_inplace(self, lora_model: Any) -> None:
        """Put an adapter in vLLM's names and form, which vLLM then packs for its fused layers."""
        loras, stacks = {}, dict[str, dict[str, Any]]()
        for path, weights in lora_model.loras.items():
            parent, _, name = path.rpartition(".")
            if _last_part(parent) == "experts":
                name = EXPERT_ALIASES.get(name, name)  # vLLM renames Mixtral's as it reads them
                stacks.setdefault(self._layer_name(parent), {})[name] = weights
            else:
                loras[self._layer_name(path)] = weights
        self._drop_added_tokens(loras)
        packed = {name: self._pack_experts(name, found) for name, found in stacks.items()}
        lora_model.loras = loras | packed
        super()._create_merged_loras_inplace(lora_model)

    def _drop_added_tokens(self, loras: dict[str, Any]) -> None:
        """Cut the factors of the embedding and the head down to the base's vocabulary."""
        for path, module in self._layout.resizable.items():
            if (weights := loras.get(self._layer_name(path))) and module.kind == "embedding":
                weights.lora_a = weights.lora_a[:, : module.shape[0]]
            elif weights:
                weights.lora_b = weights.lora_b[: module.shape[0]]

    def _pack_experts(self, layer: str, stacks: dict[str, Any]) -> Any:
        """Return a layer's experts' factors as vLLM takes them: for gate, down and up."""
        some = next(iter(stacks.values())).lora_a
        zeros = some.new_zeros(*some.shape[:2], 1)  # vLLM pads a narrow factor with zeros
        is_gated = self.modules[layer].moe_config.is_act_and_mul
        (inner_a, inner_b), (down_a, down_b) = (
            (stacks[name].lora_a, stacks[name].lora_b)
            if name in stacks
            else (zeros, torch.cat([zeros.mT, zeros.mT], dim=1))
            for name in ("gate_up_proj" if is_gated else "up_proj", "down_proj")
        )
        if not is_gated:
            gate_b = up_b = inner_b  # vLLM reads only the first
        elif get_family(self._layout.model_type).fused_rows == "alternating":
            gate_b, up_b = inner_b[:, ::2], inner_b[:, 1::2]
        else:
            gate_b, up_b = inner_b.chunk(2, dim=1)
        a, b = [inner_a, down_a, inner_a], [gate_b, down_b, up_b]
        return PackedLoRALayerWeights(layer, some.shape[1], [1] * 3, a, b, scaling=[1.0] * 3)


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]
