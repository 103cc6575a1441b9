"""Builds one rank of vLLM's own model on the meta device, and measures what it allocates.

Call `measure` in a process of its own, since vLLM chooses its platform once and patches torch.
"""

import dataclasses
import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from lorafleet_deployments.engines.vllm import arguments
from lorafleet_deployments.engines.vllm.sizing import STEP_TOKENS
from lorafleet_deployments.engines.vllm.slot_layout import SlotLayout

META = torch.device("meta")


def measure(settings):
    """Return the bytes of the weights, of one slot, and of the KV cache for one context."""
    os.environ.update(arguments.environment(settings), VLLM_LOGGING_LEVEL="ERROR")
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = _vllm_config(settings)
    with (
        _first_rank_of(settings.tensor_parallel),
        _without_kernels(),
        set_current_vllm_config(config),
    ):
        with set_default_torch_dtype(config.model_config.dtype), META:
            model = initialize_model(config)
            _quantize_as_on_loading(model)
        weights = sum(parameter.nbytes for parameter in model.parameters())
        return {"weights": weights, "context": _context(config), "slot": _slot(model, config)}


def _vllm_config(settings):
    from vllm.engine.arg_utils import AsyncEngineArgs

    from lorafleet_deployments.engines.vllm import worker  # noqa: F401 (registers our models)

    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    given = arguments.engine_arguments(settings, known)
    given |= {"skip_tokenizer_init": True, "max_num_batched_tokens": STEP_TOKENS}
    config = AsyncEngineArgs(**given).create_engine_config()
    config.device_config.device = META
    config.cache_config.kv_cache_layout = "LBNHC"  # the core would ask its workers
    config.additional_config = {SlotLayout.KEY: SlotLayout.of(settings).model_dump()}
    return config


def _first_rank_of(ranks):
    """A context. The rank's groups never communicate."""

    def group(size):
        place = {"rank": 0, "rank_in_group": 0, "is_first_rank": True, "is_last_rank": size == 1}
        device_group = SimpleNamespace(size=lambda: size, rank=lambda: 0)
        return SimpleNamespace(world_size=size, device_group=device_group, **place)

    split = dict.fromkeys(["_WORLD", "_TP", "_ETP", "_EP"], group(ranks))
    alone = dict.fromkeys(["_PP", "_DP", "_DCP", "_PCP"], group(1))
    return mock.patch.multiple("vllm.distributed.parallel_state", **split, **alone)


@contextmanager
def _without_kernels():
    """Let vLLM build the layers that it could not run here. No kernel decides a size."""
    from lorafleet_vllm_cpu.attention import Attention
    from lorafleet_vllm_cpu.experts import Experts
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

    backend = UnquantizedMoeBackend.CPU, Experts
    with (
        mock.patch.object(moe, "select_unquantized_moe_backend", return_value=backend),
        mock.patch.object(Attention, "__init__", return_value=None),
        mock.patch.object(torch.ops._C, "gelu_new", create=True),
    ):
        yield


def _quantize_as_on_loading(model):
    """Run what follows the loading of weights, for online FP8 and for experts."""
    from vllm.model_executor.layers.quantization.online import fp8

    def quantize(weight, scale):
        return weight.to(torch.float8_e4m3fn), scale

    with (
        mock.patch.object(fp8.ops, "scaled_fp8_quant", quantize),
        mock.patch.object(fp8, "amax_for_tp_weight_quant", lambda amax, _: amax),
    ):
        for layer in model.modules():
            method = getattr(layer, "quant_method", None)
            if isinstance(method, fp8.OnlineLinearBase) or hasattr(layer, "w13_weight"):
                method.process_weights_after_loading(layer)


def _context(config):
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
    from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs

    groups = get_global_kv_cache_groups(config, [get_kv_cache_layer_configs(config)])
    return sum(
        group.max_allocated_blocks_per_request(config) * spec.page_size_bytes
        for group in groups
        for spec in group.kv_cache_specs.values()
    )


def _slot(model, config):
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

    worker = LRUCacheWorkerLoRAManager(config, META, model.embedding_modules)
    worker.create_lora_manager(model, config)
    tensors = [
        tensor
        for layer in worker._adapter_manager.modules.values()
        for name, held in vars(layer).items()
        if name.endswith("_stacked")
        for tensor in (held if isinstance(held, tuple | list) else [held])
        if not tensor._is_view()
    ]
    return sum(tensor.nbytes for tensor in tensors) // config.lora_config.max_loras
