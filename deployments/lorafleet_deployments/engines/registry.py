"""The table of engines: what each one supports, and how to start it.

Gateways and the CLI import this, so it must not import torch or vLLM.
"""

import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin import support
from lorafleet_deployments.engines.vllm import arguments, translation
from lorafleet_deployments.protocol import Engine, EngineSettings, LoraTarget, SamplingParams
from lorafleet_store.records import FEATURE_OF_FACTORS, Content, Feature, Module

if TYPE_CHECKING:
    from lorafleet_deployments.engines.memory import MemoryEstimate
    from lorafleet_deployments.models.shape import ModelShape


@dataclass(frozen=True)
class EngineSpec:
    """What is known of an engine without importing it."""

    implementation: str  # its class, as "module:name"
    sizing: str  # the module that has its `estimate_memory`
    check: Callable[[EngineSettings], None]  # rejects what it can before anything starts
    check_base: Callable[[Any], None] | None  # takes a model's config. None: only a start tells
    check_modules: Callable[[EngineSettings, Mapping[str, Module]], None]  # takes the base's
    # Also takes the hardware's name, and the pool's `lora_on`.
    why_not_sample: Callable[[SamplingParams, str, Collection[LoraTarget]], str | None]
    features: frozenset[Feature]  # what it applies beyond plain LoRA, in any pool
    max_rank: int | None
    reads_gguf: bool  # as a base
    has_host_tier: bool  # whether prepared adapters are in memory, rather than on disk
    speculative_tokens: Mapping[str, int]  # the default, by hardware, where it is not 0

    def start(self, settings: EngineSettings) -> Engine[Any]:
        """Import and start the engine. Blocks until it can serve."""
        engine: Engine[Any] = pkgutil.resolve_name(self.implementation)(settings)
        return engine

    def estimate_memory(
        self, settings: EngineSettings, model: "ModelShape", device_bytes: int | None
    ) -> "MemoryEstimate":
        """Return what a replica would take of devices of this size, or with None, of a CPU."""
        estimate: MemoryEstimate = pkgutil.resolve_name(self.sizing).estimate_memory(
            settings, model, device_bytes
        )
        return estimate

    def features_with(self, lora_on: Collection[str]) -> frozenset[Feature]:
        """Return what a pool with this `lora_on` applies beyond plain LoRA."""
        return self.features | {FEATURE_OF_FACTORS[kind] for kind in lora_on}

    def why_not(self, content: Content, base_config: Any) -> str | None:
        """Return why no pool with this engine could serve an adapter exactly, or None."""
        if missing := content.features - self.features_with(FEATURE_OF_FACTORS):
            return f"It does not apply {', '.join(sorted(missing))}."
        if content.rank > (self.max_rank or content.rank):
            return f"Its largest rank is {self.max_rank}."
        try:
            if self.check_base:
                self.check_base(base_config)
        except ConfigurationError as error:
            return str(error)
        return None


def _check_builtin_base(config: Any) -> None:
    from lorafleet_deployments.engines.builtin import model_check, skeleton  # they import torch

    support.check_architecture(config, context_length=1)
    model_check.check_model(config)
    skeleton.plan_cache(config, model_check.SETTINGS)  # some limits show only at its real size


ENGINES = {
    "builtin": EngineSpec(
        "lorafleet_deployments.engines.builtin.engine:BuiltinEngine",
        sizing="lorafleet_deployments.engines.builtin_sizing",
        check=support.check_settings,
        check_base=_check_builtin_base,
        check_modules=lambda settings, modules: None,
        why_not_sample=lambda sampling, device, lora_on: None,
        features=frozenset(Feature),
        max_rank=None,
        reads_gguf=True,
        has_host_tier=True,
        speculative_tokens=support.SPECULATIVE_TOKENS,
    ),
    "vllm": EngineSpec(
        "lorafleet_deployments.engines.vllm.engine:VllmEngine",
        sizing="lorafleet_deployments.engines.vllm.sizing",
        check=arguments.check_settings,
        check_base=None,
        check_modules=arguments.check_modules,
        why_not_sample=translation.why_not_sample,
        features=arguments.FEATURES,
        max_rank=arguments.RANKS[-1],
        reads_gguf=False,
        has_host_tier=False,
        speculative_tokens={},
    ),
}


def describe_quantization(
    at_load: str | None, options: dict[str, Any], of_checkpoint: str | None
) -> str:
    """Name how a pool's weights and KV cache are quantized, or return "" if neither is."""
    weights = options.get("quantization") or of_checkpoint
    cache = options.get("kv_cache_dtype", "auto")
    parts = [
        weights,
        at_load,
        None if cache in ("auto", "bfloat16", "float16") else f"{cache} KV cache",
    ]
    return ", ".join(str(part) for part in parts if part)
