"""Attention over the paged cache, registered with transformers."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from deployments.engines.builtin.layers.layer import Context

PAGED_ATTENTION = "lorafleet_paged"


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    scaling: float,
    context: Context,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers sees a step as one long sequence, and gives [1, heads, rows, size]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    cache = context.caches[module.layer_idx]
    return context.kernels.attend(query, key, value, scaling, cache, context.plan), None


AttentionInterface.register(PAGED_ATTENTION, paged_attention)
