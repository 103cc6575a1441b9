"""vLLM's CPU platform, without its compiled code."""

import multiprocessing
import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

WORKER = "lorafleet_vllm_cpu.worker.TorchWorker"
INTERPRETS = "LORAFLEET_VLLM_CPU_INTERPRETS"
# For vLLM's processes. With no devices listed, they take Triton to be usable without a driver.
WITH_GPU_RUNNER = {INTERPRETS: "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

# A forked rank need not import vLLM again. The core itself is still spawned.
if os.environ.get("LORAFLEET_VLLM_CPU_FORK_RANKS") and (
    multiprocessing.current_process().name.startswith("EngineCore")
):
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


class TorchPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # needs no C++ compiler

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # x86 would select a model runner that needs Triton

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        """That one cannot speculate. The other is the GPU's, whose kernels Triton interprets."""
        return INTERPRETS not in os.environ

    @classmethod
    def import_kernels(cls):
        """The wheel has none for a CPU."""

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry

        # vLLM inspects a model's class in a new process, only so as not to initialise CUDA.
        registry._run_in_subprocess = lambda function: function()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        if vllm_config.speculative_config:
            os.environ.update(WITH_GPU_RUNNER)
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = os.environ.get("LORAFLEET_VLLM_CPU_WORKER", WORKER)
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = 16

        # vLLM's CPU platform overrides these two. Keep them as they would be on a GPU.
        backend = parallel.distributed_executor_backend
        async_scheduling = vllm_config.scheduler_config.async_scheduling
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = backend
        vllm_config.scheduler_config.async_scheduling = async_scheduling

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        """Any size suits this attention, but a page must hold a recurrent layer's state."""
        if vllm_config.model_config and vllm_config.model_config.is_hybrid:
            cls._align_hybrid_block_size(vllm_config, cls._find_non_ssm_backends(vllm_config)[0])

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.use_mla:
            return "vllm.v1.attention.backends.mla.cpu_mla.CPUMLABackend"
        return "lorafleet_vllm_cpu.attention.Backend"

    @classmethod
    def get_punica_wrapper(cls):
        return "lorafleet_vllm_cpu.lora.SlotBySlot"
