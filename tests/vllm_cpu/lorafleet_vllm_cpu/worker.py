"""vLLM's CPU worker, with `ops` in place of its compiled functions."""

from vllm.v1.worker.cpu_worker import CPUWorker  # patches torch, so it comes first

# isort: split
import torch
from vllm import _cpu_ops
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.v1.sample.ops import topk_topp_sampler

from lorafleet_vllm_cpu import ops, recurrent
from lorafleet_vllm_cpu.experts import Experts


class TorchWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        for name, function in (ops.REPLACEMENTS | recurrent.REPLACEMENTS).items():
            assert hasattr(_cpu_ops, name), f"This vLLM has no {name}."
            setattr(_cpu_ops, name, function)
        causal_conv1d.causal_conv1d_update_cpu_vec = recurrent.convolve_next  # imported by name
        torch.cpu._is_avx512_bf16_supported = lambda: False  # or convolutions would be C++
        MambaMixer2.get_cache_checkpoint_alignment = lambda _: None  # only a GPU's scan has them
        gdn_attention.cpu_gdn_attention_core = recurrent.delta_layer
        FusedMoEConfig.__post_init__ = _allowing_gateless_experts(FusedMoEConfig.__post_init__)
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # binds memory to NUMA nodes
        backend = UnquantizedMoeBackend.CPU, Experts  # with LoRA on, vLLM would ask for Triton
        unquantized_fused_moe_method.select_unquantized_moe_backend = lambda moe_config: backend
        topk_topp_sampler.HAS_TRITON = False  # Triton's interpreter cannot run that kernel
        super().__init__(*args, **kwargs)


def _allowing_gateless_experts(check):
    """vLLM's last check of experts is that a CPU has none without a gate, as Nemotron's are."""

    def checked(config):
        try:
            check(config)
        except NotImplementedError as error:
            if "is_act_and_mul" not in str(error):
                raise

    return checked
