"""Our additions to vLLM's worker processes: checked loads, and what Gaudi's worker lacks."""

import logging
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from vllm import ModelRegistry
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from lorafleet_deployments.engines.vllm.adapters import read_kept_tokens
from lorafleet_deployments.engines.vllm.cut_tokens import CutTokenMask
from lorafleet_deployments.engines.vllm.logprobs import LogprobsModes
from lorafleet_deployments.engines.vllm.lora_manager import install_lora_manager
from lorafleet_deployments.engines.vllm.speculation import install_verification

logger = logging.getLogger(__name__)

OWN_MODELS = {"GPT2LMHeadModel": "Gpt2", "Glm4ForCausalLM": "Glm4", "Phi3ForCausalLM": "Phi3"}

# A worker imports this module before it builds its model.
install_lora_manager()
# Gaudi's vLLM is older, and keeps its own models.
if current_platform.device_type != "hpu":
    install_verification()
    for architecture, model in OWN_MODELS.items():
        ModelRegistry.register_model(
            architecture, f"lorafleet_deployments.engines.vllm.models:{model}"
        )


class WorkerExtension:
    """vLLM mixes this into each worker's class. `collective_rpc` calls its methods by name."""

    _cut_token_mask: CutTokenMask | None = None  # most replicas never need it
    _logprobs_modes: LogprobsModes | None = None  # likewise

    def follow_logprobs_modes(self: Any) -> None:
        self._logprobs_modes = self._logprobs_modes or LogprobsModes(self.model_runner)

    def load_checked(self: Any, name: str, lora_id: int, path: str) -> tuple[str | None, float]:
        """Load an adapter. Return what went wrong, if anything, and the seconds that it took.

        It must not raise. vLLM stops reading replies at the first rank that does, and then takes
        the other ranks' replies for answers to its later calls.
        """
        start = time.perf_counter()
        try:
            self.add_lora(LoRARequest(lora_name=name, lora_int_id=lora_id, lora_path=path))
            manager = self.model_runner.lora_manager._adapter_manager
            ignored = manager.ignored_modules(lora_id)
            manager.free_host_copy(lora_id)
            if kept_tokens := read_kept_tokens(Path(path)):
                self._cut_token_mask = self._cut_token_mask or CutTokenMask(self.model_runner)
                self._cut_token_mask.add(lora_id, kept_tokens)
            problem = f"its model does not adapt {ignored[0]}" if ignored else None
        except Exception as error:
            logger.warning("Could not load %s", name, exc_info=True)
            problem = f"{type(error).__name__}: {error}"
        return problem, time.perf_counter() - start


class GaudiWorkerMixin:
    """What vllm-gaudi's worker lacks. It is a mixin so that tests can run it without a Gaudi.

    Without the LoRA calls, adapters would load inside a step, where a failure ends the engine.
    """

    model_runner: Any
    vllm_config: Any
    distributed_init_method: str

    def add_lora(self, lora_request: Any) -> bool:
        return bool(self.model_runner.lora_manager.add_adapter(lora_request))

    def remove_lora(self, lora_id: int) -> bool:
        return bool(self.model_runner.lora_manager.remove_adapter(lora_id))

    def list_loras(self) -> set[int]:
        return set(self.model_runner.lora_manager.list_adapters())

    def sample_tokens(self, grammar_output: Any) -> Any:
        # The runner sends rows' temperatures to the device only when a request comes or goes. But
        # it also swaps rows, to put decoding first, and two requests would then trade settings.
        self.model_runner.batch_changed = True
        count_output_as_prompt(self.model_runner.input_batch, self.model_runner.requests)
        return super().sample_tokens(grammar_output)  # type: ignore[misc]

    @torch.inference_mode()
    def clear_kv_cache(self) -> None:
        for layer in self.model_runner.kv_caches:
            for tensor in layer[:2]:  # keys and values, before their scales
                if tensor is not None:
                    tensor.zero_()

    def init_device(self) -> None:
        # vLLM 0.26's ranks meet at a TCP store, which listens on every interface whatever its
        # address. Later versions meet at a file.
        store = Path(tempfile.gettempdir(), f"lorafleet-ranks-{self.vllm_config.instance_id}")
        self.distributed_init_method = store.as_uri()
        super().init_device()  # type: ignore[misc]


def count_output_as_prompt(batch: Any, requests: dict[str, Any]) -> None:
    """Tell vllm-gaudi's batch that a preempted request must read its own output again.

    It sees to that only if the prefix cache has nothing of the request. Otherwise it samples a
    token after each one that it reads again, and those go to the requests in the next rows.
    """
    for request_id, row in batch.req_id_to_index.items():
        length = requests[request_id].num_tokens
        if batch.num_computed_tokens_cpu[row] < length - 1:
            batch.num_prompt_tokens[row] = length
