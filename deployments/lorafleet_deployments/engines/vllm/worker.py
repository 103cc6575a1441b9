"""Runs inside each of vLLM's workers, mixed into the worker's class."""

import logging
import time
from typing import Any

from vllm import ModelRegistry
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from lorafleet_deployments.engines.vllm import raw_logprobs

logger = logging.getLogger(__name__)

# A worker imports this module before it builds its model. Gaudi's vLLM is older, and keeps its own.
if current_platform.device_type != "hpu":
    ModelRegistry.register_model(
        "GPT2LMHeadModel", "lorafleet_deployments.engines.vllm.fused_models:Gpt2"
    )
    ModelRegistry.register_model(
        "Phi3ForCausalLM", "lorafleet_deployments.engines.vllm.fused_models:Phi3"
    )


class Extension:
    def keep_logprobs_raw(self: Any) -> None:
        raw_logprobs.install(self.model_runner)

    def load_checked(self: Any, name: str, lora_id: int, path: str) -> tuple[str | None, float]:
        """`add_lora`. Returns what went wrong, if anything, and the seconds that it took.

        It must not raise. vLLM stops reading replies at the first rank that does, and then takes
        the other ranks' replies for answers to its later calls.
        """
        start = time.perf_counter()
        try:
            self.add_lora(LoRARequest(lora_name=name, lora_int_id=lora_id, lora_path=path))
            ignored = _ignored_modules(self.model_runner.lora_manager._adapter_manager, lora_id)
            problem = f"its model does not adapt {ignored[0]}" if ignored else None
        except Exception as error:
            logger.warning("Could not load %s", name, exc_info=True)
            problem = f"{type(error).__name__}: {error}"
        return problem, time.perf_counter() - start


def _ignored_modules(manager: Any, lora_id: int) -> list[str]:
    """vLLM checks only the last part of a module's name, and drops what then matches no layer."""
    adapter = manager.get_adapter(lora_id)
    applied = {id(manager._get_lora_layer_weights(adapter, layer)) for layer in manager.modules}
    return [module for module, weights in adapter.loras.items() if id(weights) not in applied]
