"""What is known of each engine without importing it, so that only replicas load torch."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from adapter_store.records import Feature
from deployments.engines.builtin import support
from deployments.engines.contract import Engine, EngineSettings
from deployments.engines.vllm import arguments


@dataclass(frozen=True)
class EngineKind:
    implementation: str
    check: Callable[[EngineSettings], None]  # refuses what it can, before anything starts
    features: frozenset[Feature]
    dtypes: tuple[str, ...]
    max_rank: int | None
    has_host_tier: bool  # else what `prepare` makes is on disk
    has_tensor_parallelism: bool

    def start(self, settings: EngineSettings) -> Engine[Any]:
        """Blocks until the engine can serve."""
        engine: Engine[Any] = pkgutil.resolve_name(self.implementation)(settings)
        return engine


ENGINES = {
    "builtin": EngineKind(
        "deployments.engines.builtin.engine:BuiltinEngine",
        check=support.check_settings,
        features=frozenset(Feature),
        dtypes=("float32",),
        max_rank=None,
        has_host_tier=True,
        has_tensor_parallelism=False,
    ),
    "vllm": EngineKind(
        "deployments.engines.vllm.engine:VllmEngine",
        check=arguments.check_settings,
        features=frozenset(),
        dtypes=("float32", "bfloat16", "float16"),
        max_rank=512,
        has_host_tier=False,
        has_tensor_parallelism=True,
    ),
}


def quantization(options: dict[str, Any], of_checkpoint: str | None) -> str:
    """How an engine with these options departs from full precision. Empty if it does not."""
    weights = options.get("quantization") or of_checkpoint
    cache = options.get("kv_cache_dtype", "auto")
    parts = [weights, None if cache in ("auto", "bfloat16", "float16") else f"{cache} KV cache"]
    return ", ".join(str(part) for part in parts if part)
