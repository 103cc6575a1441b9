"""Imported by vLLM's worker process."""

from types import SimpleNamespace

from lorafleet_vllm_cpu.worker import TorchWorker

# isort: split
import torch
from lorafleet_vllm_cpu.attention import Attention
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.v1.worker.worker_base import WorkerBase

from lorafleet_deployments.engines.vllm.worker import GaudiWorkerMixin


def spreading_nan(forward):
    """As on a Gaudi, the requests that decode share a sum over the whole of all their blocks."""

    def spreading(self, layer, query, key, value, kv_cache, metadata, output, *args, **kwargs):
        forward(self, layer, query, key, value, kv_cache, metadata, output, *args, **kwargs)
        starts = metadata.query_start_loc
        decoding = (starts.diff() == 1).nonzero().flatten()
        for index in decoding:
            count = -(-metadata.seq_lens[index] // kv_cache.shape[2])
            if not torch.isfinite(kv_cache[metadata.block_table[index, :count].long()]).all():
                output[starts[decoding].long()] = torch.nan
        return output

    return spreading


class WithoutLoraCalls(TorchWorker):
    """Like vllm-gaudi's worker, it has only the base class's, which raise."""

    add_lora = WorkerBase.add_lora
    remove_lora = WorkerBase.remove_lora
    list_loras = WorkerBase.list_loras
    pin_lora = WorkerBase.pin_lora

    def compile_or_warm_up_model(self):
        times = super().compile_or_warm_up_model()
        runner = self.model_runner
        runner.kv_caches = [(cache, None, None, None) for cache in runner.kv_caches]
        runner.input_batch, runner.requests = SimpleNamespace(req_id_to_index={}), {}
        Attention.forward = spreading_nan(Attention.forward)
        return times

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
