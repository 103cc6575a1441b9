"""The dimensions that decide how much memory a model takes, read from its configuration alone."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, Self

import torch

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.models.config import layer_configs, num_kv_heads, read_config
from lorafleet_deployments.models.describe import describe_modules
from lorafleet_store.records import Module

# The kinds of layer that keep a state of a fixed size, or none, in place of keys and values.
STATEFUL_LAYERS = ("linear_attention", "mamba", "conv", "mlp", "moe")
WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


@dataclass(frozen=True)
class AttentionLayer:
    """What one layer keeps in the KV cache."""

    kv_heads: int
    head_values: int  # for each token
    window: int | None  # how many tokens it looks back. None: all

    @classmethod
    def of(cls, kind: str, config: Any) -> Self:
        window = getattr(config, WINDOWS[kind], None) if kind in WINDOWS else None
        if latent := getattr(config, "kv_lora_rank", None):  # one vector serves every head
            return cls(1, latent + config.qk_rope_head_dim, window)
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return cls(num_kv_heads(config), 2 * size, window)

    def values(self, ranks: int = 1) -> int:
        """Return how many values one rank caches for a token."""
        return max(1, self.kv_heads // ranks) * self.head_values


@dataclass(frozen=True)
class ModelShape:
    """A base's decoder. Vision and audio towers are left out."""

    config: Any  # transformers' configuration of the decoder
    modules: dict[str, Module]
    context_length: int
    num_heads: int
    num_kv_heads: int
    is_tied: bool
    stored_itemsize: int  # of a weight that is not quantized, in the checkpoint
    quantization: dict[str, Any]  # the checkpoint's `quantization_config`

    @classmethod
    def read(cls, folder: Path) -> Self:
        whole = read_config(folder)
        config = whole.get_text_config()
        try:
            _, modules = describe_modules(folder)
            context_length = config.max_position_embeddings
            num_heads, kv_heads = config.num_attention_heads, num_kv_heads(config)
        except Exception as error:  # a model's code raises whatever its configuration leads to
            cause = str(error).partition("\n")[0]
            raise ConfigurationError(f"{folder} has no causal language model: {cause}") from error
        quantization = getattr(whole, "quantization_config", None) or {}
        usual_dtype = torch.bfloat16 if quantization else torch.float32
        return cls(
            config=config,
            modules=modules,
            context_length=context_length,
            num_heads=num_heads,
            num_kv_heads=kv_heads,
            is_tied=any(getattr(part, "tie_word_embeddings", False) for part in (config, whole)),
            stored_itemsize=(whole.dtype or config.dtype or usual_dtype).itemsize,
            quantization=quantization,
        )

    @property
    def model_type(self) -> str:
        return str(self.config.model_type)

    @property
    def weights(self) -> dict[str, Module]:
        """The modules that have weights of their own, which a tied head has not."""
        modules = self.modules.items()
        return {path: each for path, each in modules if not (self.is_tied and each.kind == "head")}

    @property
    def num_parameters(self) -> int:
        return sum(prod(module.shape) for module in self.weights.values())

    @cached_property
    def attention_layers(self) -> dict[int, AttentionLayer]:
        """The layers that cache keys and values of their own, by their index."""
        config = self.config
        kinds = (
            getattr(config, "layer_types", None)
            or getattr(config, "layers_block_type", None)
            or ["sliding_attention"] * config.num_hidden_layers  # if it has a window at all
        )
        num_own = len(kinds) - (getattr(config, "num_kv_shared_layers", None) or 0)
        return {
            index: AttentionLayer.of(kind, layer)
            for index, (kind, layer) in enumerate(zip(kinds, layer_configs(config), strict=False))
            if index < num_own and kind not in STATEFUL_LAYERS
        }
