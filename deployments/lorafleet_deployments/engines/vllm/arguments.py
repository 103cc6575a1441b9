"""Checks a pool's settings, and turns them into vLLM's engine arguments and environment.

The registry imports this, so it must not import torch or vLLM.
"""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from fnmatch import fnmatch
from typing import Any

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.vllm.speculation import check_speculation, speculative_config
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_deployments.protocol import EngineSettings
from lorafleet_store.records import Feature, Module

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the slot sizes that vLLM accepts
FEATURES = frozenset({Feature.UNUSED_TOKENS, Feature.CUT_VOCABULARY})  # with no `lora_on`
MAX_LOGPROBS = 20
MAX_HEAD_TOKENS = 258_048  # the largest head on which vLLM puts LoRA
CPU_KV_CACHE_BYTES = 2**30  # vLLM would take most of the machine's memory
DEFAULT_OPTIONS = {
    "disable_log_stats": True,
    "use_tqdm_on_load": False,
    "load_format": "hf",
    "language_model_only": True,  # prompts are text, and a base has no files for a processor
}
# The LoRA kernel's default sums with atomic adds, in an order that changes from run to run.
CUDA_OPTIONS = {"lora_split_k_reduction": "kernel"}
# Like FORBIDDEN_OPTIONS, in a pool that has LoRA on experts.
FORBIDDEN_WITH_EXPERTS = {
    "an expert would get another one's LoRA": "enable_moe_shared_loras enable_eplb",
    "vLLM would refuse LoRA on experts at ranks that the pool accepts": (
        "max_expert_lora_rank fully_sharded_loras"
    ),
}
# Why a pool may not set an option, and the patterns of the options that this applies to.
FORBIDDEN_OPTIONS = {
    "the base would not be the one that adapters were checked against": (
        "model_weights hf_config_path hf_overrides model_class_overrides revision code_revision "
        "trust_remote_code runner convert weight_transfer_config"
    ),
    "adapters would not be applied exactly": "lora_dtype default_mm_loras",
    "the pool's lora_on decides what takes LoRA": (
        "lora_target_modules enable_lora_embedding_modules"
    ),
    "tokens would not be sampled as requests ask": (
        "override_generation_config logits_processors masked_token_ids watermark_config "
        "diffusion_config reasoning_* kv_sharing_fast_prefill tokens_only "
        "enable_batch_sharded_sampling"
    ),
    "the pool's speculative_tokens turns speculation on": "spec_*",
    "a replica is one engine on one node, which lives and dies as a whole": (
        "pipeline_parallel_size data_parallel_* *_context_parallel_size nnodes node_rank master_* "
        "device_ids enable_elastic_ep *fault_tolerance* _api_*"
    ),
    "vLLM would open sockets of its own": (
        "kv_transfer_config kv_offloading_backend kv_events_config ec_*_config"
    ),
    "the fleet decides what waits and what runs": (
        "scheduler_cls max_num_queued_* max_num_active_seqs"
    ),
    "tenants share each step and the KV cache by weight, and it would upset that": (
        "scheduling_policy enable_chunked_prefill long_prefill_* max_*_partial_prefills "
        "prefill_schedule_interval cache_aware_admission_* scheduler_reserve_full_isl watermark"
    ),
}


def check_settings(settings: EngineSettings) -> None:
    """Reject settings and options that vLLM cannot honour, without importing it."""
    if settings.device not in HARDWARE:
        raise ConfigurationError(
            f"The vLLM engine does not run on {settings.device!r}. Use {' or '.join(HARDWARE)}."
        )
    if settings.dtype not in (dtypes := HARDWARE[settings.device].dtypes):
        raise ConfigurationError(
            f"vLLM cannot serve adapters in {settings.dtype} on {settings.device}. "
            f"Set dtype to {' or '.join(dtypes)}."
        )
    if settings.max_rank > RANKS[-1]:
        raise ConfigurationError(f"vLLM's largest rank is {RANKS[-1]}. Lower max_rank.")
    if settings.device == "hpu" and settings.kv_cache_bytes:
        raise ConfigurationError(
            "vllm-gaudi ignores a KV cache size. Set the option gpu_memory_utilization instead."
        )
    if settings.lora_on and not HARDWARE[settings.device].takes_lora_on:
        raise ConfigurationError(
            f"On {settings.device}, vLLM applies LoRA on linear layers only. Remove lora_on."
        )
    if settings.quantization:
        raise ConfigurationError(
            f"Only the engine builtin has the quantization {settings.quantization}. For one of "
            "vLLM's methods, such as fp8, set `quantization` in engine_options."
        )
    check_speculation(settings)
    for name, value in settings.options.items():
        if reason := _why_forbidden(name, value, settings):
            raise ConfigurationError(f"Remove the vLLM option {name}: {reason}.")


def check_modules(settings: EngineSettings, modules: Mapping[str, Module]) -> None:
    """Reject a `lora_on` that the shapes of the base's modules rule out."""
    is_too_large = any(m.kind == "head" and m.shape[0] > MAX_HEAD_TOKENS for m in modules.values())
    if "head" in settings.lora_on and is_too_large:
        raise unsupported_lora("head", f"its vocabulary has over {MAX_HEAD_TOKENS:,} tokens")


def unsupported_lora(kind: str, cause: str) -> ConfigurationError:
    """Return the error for a part of `lora_on` that vLLM cannot apply to the pool's base."""
    return ConfigurationError(
        f"vLLM cannot put LoRA on the {kind} of this base: {cause}. Remove {kind} from lora_on."
    )


def engine_arguments(settings: EngineSettings, known: Collection[str]) -> dict[str, Any]:
    """Return the arguments for vLLM's AsyncEngineArgs, whose field names are `known`."""
    for name in settings.options:
        if name not in known:
            guess = "".join(f" Did you mean {n}?" for n in get_close_matches(name, known, n=1))
            raise ConfigurationError(f"vLLM has no option {name}.{guess}")
    defaults = DEFAULT_OPTIONS | (CUDA_OPTIONS if settings.device == "cuda" else {})
    return {**defaults, **settings.options, **_managed_arguments(settings)}


def slot_rank(settings: EngineSettings) -> int:
    """Return the smallest slot size that holds the pool's `max_rank`."""
    return next(rank for rank in RANKS if rank >= settings.max_rank)


def environment(settings: EngineSettings) -> dict[str, str]:
    """Return the variables to set before vLLM is imported."""
    variables = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        # A replica is on one node. Without these, vLLM probes for the host's address and uses it.
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOOPBACK_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HCCL_SOCKET_IFNAME": "lo",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # this process has threads, so it cannot fork
    }
    if settings.device == "cpu":
        variables["OMP_NUM_THREADS"] = str(max(1, settings.threads // settings.tensor_parallel))
        variables["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # or each replica takes every core
    if settings.device == "hpu":
        # It puts several prompts in one row, and Gaudi's LoRA mask has one adapter for each row.
        variables["VLLM_MERGED_PREFILL"] = "false"
    return variables


def _managed_arguments(settings: EngineSettings) -> dict[str, Any]:
    """Return the arguments that the engine decides, which options may not override."""
    kv_cache_bytes = settings.kv_cache_bytes  # on each device
    if settings.device == "cpu" and kv_cache_bytes is None:
        kv_cache_bytes = CPU_KV_CACHE_BYTES // settings.tensor_parallel
    # Every model's experts then take factors in the one form that `lora_manager` gives them.
    on_experts = {"enable_mixed_moe_lora_format": True} if "experts" in settings.lora_on else {}
    return {
        **on_experts,
        "model": str(settings.model),
        # With these and `load_format` left alone, vLLM prefers Mistral's own files where a folder
        # has both kinds. Those are not the ones that the base was pinned by.
        "config_format": "hf",
        "tokenizer_mode": "hf",
        "dtype": settings.dtype,
        "max_model_len": settings.context_length,
        "max_num_seqs": settings.max_requests,
        "kv_cache_memory_bytes": kv_cache_bytes,
        "tensor_parallel_size": settings.tensor_parallel,
        # Left to itself inside a placement group, vLLM would start Ray actors.
        "distributed_executor_backend": "mp" if settings.tensor_parallel > 1 else "uni",
        "worker_cls": (
            "lorafleet_deployments.engines.vllm.gaudi.GaudiWorker"
            if settings.device == "hpu"
            else "auto"
        ),
        "worker_extension_cls": "lorafleet_deployments.engines.vllm.worker.WorkerExtension",
        "enable_lora": True,
        # The caller never holds more, so neither of vLLM's caches ever evicts.
        "max_loras": settings.slots,
        "max_cpu_loras": settings.slots,
        "max_lora_rank": slot_rank(settings),
        # vLLM takes no schema without a tokenizer, though it is given and asked for ids alone.
        "skip_tokenizer_init": False,
        "structured_outputs_config": {"backend": "guidance"},
        "generation_config": "vllm",  # no defaults from the model's own file
        "logprobs_mode": "raw_logprobs",
        "max_logprobs": MAX_LOGPROBS,
        "speculative_config": speculative_config(settings),
    }


def _why_forbidden(name: str, value: Any, settings: EngineSettings) -> str | None:
    if name in _managed_arguments(settings):
        return "the engine sets it from the pool"
    if (name, value) == ("load_format", "dummy"):
        return "the base would have random weights"
    with_experts = FORBIDDEN_WITH_EXPERTS if "experts" in settings.lora_on else {}
    for reason, patterns in (FORBIDDEN_OPTIONS | with_experts).items():
        if any(fnmatch(name, pattern) for pattern in patterns.split()):
            return reason
    return None
