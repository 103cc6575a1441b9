"""Imported by vLLM's worker process."""

from lorafleet_vllm_cpu.worker import TorchWorker
from vllm.v1.worker.worker_base import WorkerBase

from deployments.engines.vllm.gaudi_additions import GaudiAdditions


class WithoutLoraCalls(TorchWorker):
    """Like vllm-gaudi's worker, it has only the base class's, which raise."""

    add_lora = WorkerBase.add_lora
    remove_lora = WorkerBase.remove_lora
    list_loras = WorkerBase.list_loras
    pin_lora = WorkerBase.pin_lora


class GaudiLikeWorker(GaudiAdditions, WithoutLoraCalls):
    def meeting_place(self):
        return self.distributed_init_method
