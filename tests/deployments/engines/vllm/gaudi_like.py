"""Imported by vLLM's worker process."""

from lorafleet_vllm_cpu.worker import TorchWorker
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.v1.worker.worker_base import WorkerBase

from lorafleet_deployments.engines.vllm.worker import GaudiWorkerMixin


class WithoutLoraCalls(TorchWorker):
    """Like vllm-gaudi's worker, it has only the base class's, which raise."""

    add_lora = WorkerBase.add_lora
    remove_lora = WorkerBase.remove_lora
    list_loras = WorkerBase.list_loras
    pin_lora = WorkerBase.pin_lora

    def sample_tokens(self, grammar_output):
        """vllm-gaudi's runner refreshes its rows' sampling settings only if this is set."""
        assert self.model_runner.batch_changed
        self.model_runner.batch_changed = False
        return super().sample_tokens(grammar_output)


class GaudiLikeWorker(GaudiWorkerMixin, WithoutLoraCalls):
    def meeting_place(self):
        return self.distributed_init_method

    def layers_with_slots(self):
        layers = self.model_runner.model.named_modules()
        return [name for name, layer in layers if isinstance(layer, BaseLayerWithLoRA)]

    def num_host_copies(self):
        adapters = self.model_runner.lora_manager._adapter_manager.list_adapters()
        return sum(len(adapter.loras) for adapter in adapters.values())
