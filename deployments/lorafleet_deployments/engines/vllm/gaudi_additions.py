"""What vllm-gaudi's worker lacks. It is apart from that worker so that it runs without a Gaudi."""

import tempfile
from pathlib import Path
from typing import Any


class GaudiAdditions:
    """Without the LoRA calls adapters load inside a step, where a failure ends the engine."""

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
        return super().sample_tokens(grammar_output)  # type: ignore[misc]

    def init_device(self) -> None:
        # vLLM 0.26's ranks meet at a TCP store, which listens on every interface whatever its
        # address. Later versions meet at a file.
        store = Path(tempfile.gettempdir(), f"lorafleet-ranks-{self.vllm_config.instance_id}")
        self.distributed_init_method = store.as_uri()
        super().init_device()  # type: ignore[misc]
