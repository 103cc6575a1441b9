"""A random Llama with many adapters, as PEFT holds it and as the engine does."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear
from transformers import AutoModelForCausalLM, LlamaConfig

from lorafleet_deployments.engines.builtin.core import EngineCore
from lorafleet_deployments.engines.builtin.layers import PreparedAdapter
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner
from lorafleet_deployments.engines.builtin.sequence import Sequence as Answering
from lorafleet_deployments.protocol import EngineOutput, EngineRequest, SamplingParams, Token
from lorafleet_store.tensors.module_update import ModuleUpdate

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
SHAPES = {"8b": (128_256, 4096, 14_336, 32, 32), "tiny": (256, 64, 96, 1, 4)}  # Llama 3.1 8B's
BASE = "__base__"  # PEFT's name for no adapter

AdapterPrompt = tuple[str, list[int]]  # an adapter's name, and a prompt


def make_base(shape: str, folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    sizes: dict[str, Any] = dict(zip(SIZES.split(), SHAPES[shape], strict=True))
    config = LlamaConfig(
        **sizes,
        num_key_value_heads=sizes["num_attention_heads"] // 4,
        max_position_embeddings=8192,
        initializer_range=sizes["hidden_size"] ** -0.5,
        eos_token_id=None,
    )
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.save_pretrained(folder, max_shard_size="5GB")
    return model


@torch.no_grad()
def add_adapters(base: Any, names: Sequence[str], rank: int) -> Any:
    def config() -> LoraConfig:
        return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")

    model = get_peft_model(base, config(), names[0])
    for name in names[1:]:
        model.add_adapter(name, config())
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.3 / rank**0.5)
    return model.eval().requires_grad_(False)


def updates_of(peft: Any, name: str) -> Iterator[tuple[str, ModuleUpdate]]:
    for path, layer in peft.get_base_model().named_modules():
        if isinstance(layer, Linear):
            a, b = (each[name].state_dict()["weight"] for each in (layer.lora_A, layer.lora_B))
            scaled = layer.scaling[name] * b.float()
            yield path, ModuleUpdate(a=a.float().cpu().numpy(), b=scaled.cpu().numpy())


class EngineLoop:
    """The engine's loop, without its asyncio front."""

    def __init__(self, model: ModelRunner, adapters: dict[str, PreparedAdapter]) -> None:
        self._runner = EngineCore(model)
        self._adapters = adapters

    def answer(
        self, requests: Sequence[AdapterPrompt], length: int, sampling: SamplingParams
    ) -> list[list[Token]]:
        answers: dict[Answering, list[Token]] = {}
        for name, prompt in requests:
            digest = None if name == BASE else name
            request = EngineRequest("", "tenant", digest, tuple(prompt), length, sampling)
            answers[sequence := Answering(request, self._adapters.get(name))] = []
            self._runner.scheduler.add(sequence)
        while self._runner.scheduler.has_work:
            for result in self._runner.step():
                if not isinstance(result.outcome, EngineOutput):
                    raise result.outcome
                answers[result.sequence] += result.outcome.tokens
        return list(answers.values())
