"""Attention over the paged cache, registered with transformers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from lorafleet_deployments.engines.builtin.kernels.operations import Scoring

PAGED_ATTENTION = "lorafleet_paged"


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    scaling: float,
    attend: Callable[[Tensor, Tensor, Tensor, Scoring, int], Tensor],
    softcap: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers sees a step as one long sequence, and gives [1, heads, rows, size]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scoring = Scoring(scaling, softcap, sliding_window)
    return attend(query, key, value, scoring, module.layer_idx), None


AttentionInterface.register(PAGED_ATTENTION, paged_attention)
