"""vLLM's CPU worker, with `ops` in place of its compiled functions."""

from vllm.v1.worker.cpu_worker import CPUWorker  # patches torch, so it comes first

# isort: split
import torch
from vllm import _cpu_ops
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.v1.sample.ops import topk_topp_sampler

from lorafleet_vllm_cpu.experts import Experts
from lorafleet_vllm_cpu.ops import REPLACEMENTS


class TorchWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        for name, function in REPLACEMENTS.items():
            assert hasattr(_cpu_ops, name), f"This vLLM has no {name}."
            setattr(_cpu_ops, name, function)
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # binds memory to NUMA nodes
        backend = UnquantizedMoeBackend.CPU, Experts  # with LoRA on, vLLM would ask for Triton
        unquantized_fused_moe_method.select_unquantized_moe_backend = lambda moe_config: backend
        topk_topp_sampler.HAS_TRITON = False  # Triton's interpreter cannot run that kernel
        super().__init__(*args, **kwargs)
