"""A model with all of its shapes and none of its weights, which shows what its caches take."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from lorafleet_deployments.engines.builtin.cache_layout import CacheLayout, cache_dtype
from lorafleet_deployments.engines.builtin.kernels.interface import STEP_TOKENS, Weight
from lorafleet_deployments.engines.builtin.kernels.reference import ReferenceKernels
from lorafleet_deployments.engines.builtin.layers.swap import trace_model
from lorafleet_deployments.models.describe import meta_model
from lorafleet_deployments.protocol import EngineSettings


class _ShapeKernels(ReferenceKernels):
    """Packs nothing, since a trace computes nothing with weights."""

    def pack_weight(self, weight: Weight) -> Any:
        return weight


def plan_cache(config: Any, settings: EngineSettings) -> CacheLayout:
    """Return the layout that the engine would find for a pool."""
    kernels = _ShapeKernels()
    kernels.dtype = getattr(torch, settings.dtype)
    model = build_without_weights(config, kernels.dtype)
    fill_weights(model, lambda like: torch.zeros((), dtype=like.dtype).expand(like.shape))
    trace = trace_model(model.eval(), kernels).trace
    return CacheLayout(
        trace, settings.context_length, STEP_TOKENS[settings.device], cache_dtype(settings)
    )


def build_without_weights(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Build a model on the meta device. It gets a copy of the configuration to change."""
    return meta_model(deepcopy(config), dtype=dtype)


def fill_weights(model: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Give each parameter and buffer what `make` returns for it, which unties any."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(make(parameter), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, make(buffer))
