"""A random Llama with adapters of mixed rank, as PEFT holds it and as the engine does."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear
from transformers import AutoModelForCausalLM, LlamaConfig

from lorafleet_deployments.engines.builtin.kernels.cuda import device
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner, start_kernels
from lorafleet_deployments.protocol import EngineSettings
from lorafleet_store.tensors.module_update import ModuleUpdate

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
SHAPES = {"8b": (128_256, 4096, 14_336, 32, 32), "tiny": (64, 32, 48, 1, 4)}  # Llama 3.1 8B's
RANKS = (8, 16, 32, 64)  # which adapters take in turn
BASE = "__base__"  # PEFT's name for no adapter


def make_config(shape: str) -> Any:
    sizes: dict[str, Any] = dict(zip(SIZES.split(), SHAPES[shape], strict=True))
    return LlamaConfig(
        **sizes,
        num_key_value_heads=sizes["num_attention_heads"] // 4,
        max_position_embeddings=8192,
        initializer_range=sizes["hidden_size"] ** -0.5,
        eos_token_id=None,
    )


def kv_bytes(config: Any, dtype: torch.dtype) -> int:
    """Return what one token takes in the KV cache."""
    num_values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return int(num_values * dtype.itemsize)


def make_base(config: Any, dtype: torch.dtype) -> Any:
    """Return a model with random weights, on the device."""
    with device.DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def start_engine(config: Any, dtype: str, num_tokens: int) -> tuple[ModelRunner, Any]:
    """Make a random base. Return it in the engine, with a cache of so many tokens, and as it is."""
    settings = EngineSettings(
        *(Path(), "cuda", dtype, None, max(RANKS)),
        context_length=1,  # which only the engine's front enforces
        threads=1,
        kv_cache_bytes=num_tokens * kv_bytes(config, getattr(torch, dtype)),
    )
    kernels = start_kernels(settings)
    base = make_base(config, kernels.dtype)
    model = ModelRunner(deepcopy(base).eval(), settings, kernels)
    model.warm_up()
    return model, base


def adapter_names(count: int) -> list[str]:
    return [f"adapter{number}" for number in range(count)]


@torch.no_grad()
def add_adapters(model: Any, count: int) -> Any:
    """Give a base, or PEFT's model, that many adapters in all, on every linear layer."""
    for name, rank in zip(adapter_names(count), cycle(RANKS)):
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        if not isinstance(model, PeftModel):
            model = get_peft_model(model, config, name)
        elif name not in model.peft_config:
            with model.device:
                model.add_adapter(name, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name and not parameter.any():
            parameter.normal_(std=0.3 / parameter.shape[1] ** 0.5)
    return model.eval().requires_grad_(False)


def updates_of(peft: Any, name: str) -> Iterator[tuple[str, ModuleUpdate]]:
    for path, layer in peft.get_base_model().named_modules():
        if isinstance(layer, Linear):
            a, b = (each[name].state_dict()["weight"] for each in (layer.lora_A, layer.lora_B))
            scaled = layer.scaling[name] * b.float()
            yield path, ModuleUpdate(a=a.float().cpu().numpy(), b=scaled.cpu().numpy())
