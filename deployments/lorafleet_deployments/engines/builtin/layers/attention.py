"""Attention over the paged KV cache, as one of transformers' attention functions."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from lorafleet_deployments.engines.builtin.kernels.interface import (
    AttentionOp,
    AttentionParams,
    LoraWeights,
)
from lorafleet_deployments.engines.builtin.layers.base import (
    AdaptableLayer,
    LayerContext,
    as_row,
    lora_weights,
)
from lorafleet_deployments.engines.builtin.layers.experts import ExpertProjections
from lorafleet_deployments.engines.builtin.lora_batch import AdapterBuilder
from lorafleet_deployments.engines.builtin.quantized_tensor import widen
from lorafleet_deployments.engines.builtin.support import unsupported
from lorafleet_store.tensors.module_update import ModuleUpdate

PAGED_ATTENTION = "lorafleet_paged"  # the name under which transformers knows `paged_attention`
# What models pass on to every attention function, and none of them computes with.
INERT_ARGUMENTS = {"position_ids", "use_cache", "output_attentions", "output_router_logits"}


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Record attention. transformers passes [1, heads, 1, size], and calls sinks `s_aux`."""
    window = others.pop("sliding_window") if "sliding_window" in others else _window_of_mask(module)
    if not others.pop("is_causal", getattr(module, "is_causal", True)):
        raise unsupported("bidirectional attention")
    others["attention_mask"] = attention_mask
    for name, given in others.items():
        if name not in INERT_ARGUMENTS and (isinstance(given, Tensor) or given):
            raise unsupported(f"attention that takes the argument {name!r}")

    context: LayerContext = module.layer_context
    params = AttentionParams(scaling or query.shape[-1] ** -0.5, softcap, window)
    latent = getattr(module, "kv_b_proj", None)
    if isinstance(latent, LatentProjection):
        query = latent.absorb_keys(query)
    query, key, value = (
        as_row(x.to(context.kernels.dtype), -1).view(1, -1, x.shape[-1])
        for x in (query, key, value)
    )
    y = context.tracer.new(*query.shape[:2], value.shape[2])
    sinks = None if s_aux is None else context.load_vector(s_aux.flatten())
    context.tracer.record(AttentionOp(query, key, value, y, params, sinks))
    return (latent.expand_values(y) if isinstance(latent, LatentProjection) else y)[None], None


AttentionInterface.register(PAGED_ATTENTION, paged_attention)


def _window_of_mask(module: Any) -> int | None:
    """Return the window of a layer that leaves that to its mask, which is never built for us."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[module.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


class LatentProjection(AdaptableLayer):
    """The projection from latent attention's one vector for a token to each head's key and value.

    Only that vector is cached. So each head's part is applied to its query instead of to all keys,
    and to its output instead of to all values. To the kernels, a head is an expert.
    """

    kind, is_switchable = "linear", False

    def __init__(self, attention: Any, context: LayerContext) -> None:
        super().__init__()
        weight = widen(attention.kv_b_proj.weight)  # the keys' part is used transposed
        self.shape = weight.shape
        self._sizes = [attention.qk_nope_head_dim, attention.v_head_dim]
        # A copy lets go of the checkpoint's file. A skeleton's weight is one value, and stays so.
        kept = weight.clone() if any(weight.stride()) else weight
        self._key_weights, value_weights = self._by_head(kept)
        self._heads = context.kernels.upload([range(len(value_weights))])
        # In a tuple, which keeps them out of the model's modules.
        self._parts = (
            ExpertProjections(self._key_weights.mT, None, context),
            ExpertProjections(value_weights, None, context),
        )
        attention.expand_kv = lambda latent, rotary: (torch.cat([latent, rotary], -1), latent)

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        a, *by_output = lora_weights(update)
        nothing = [[None] * len(self._key_weights)] * 2
        (key_b, value_b), (key_gain, value_gain), (_, value_bias) = (
            nothing if part is None else self._by_head(part) for part in by_output
        )  # a bias adds the same to all of a query's scores, which changes nothing
        keys = values = None
        if update.replacement is not None:
            keys, values = self._by_head(torch.from_numpy(update.replacement))
        if isinstance(key_gain, Tensor):
            keys = key_gain[..., None] * (self._key_weights if keys is None else keys)

        a_transposed = None if a is None else a.T
        key_lora = [LoraWeights(None if b is None else b.T, a_transposed) for b in key_b]
        value_lora = [
            LoraWeights(a, *each) for each in zip(value_b, value_gain, value_bias, strict=True)
        ]
        self._parts[0].add_weights(key_lora, None if keys is None else keys.mT, builder)
        self._parts[1].add_weights(value_lora, values, builder)

    def absorb_keys(self, query: Tensor) -> Tensor:
        """Return queries for the latent vector and the rotary key, from [1, heads, 1, size]."""
        plain, rotary = query[:, :, 0].tensor_split([self._sizes[0]], -1)
        return torch.cat([self._parts[0](plain, self._heads), rotary], -1)

    def expand_values(self, mixed: Tensor) -> Tensor:
        values: Tensor = self._parts[1](mixed, self._heads)
        return values

    def _by_head(self, outputs: Tensor) -> Any:
        """Split the first dimension into heads, and return the keys' part and the values'."""
        return torch.unflatten(outputs, 0, (-1, sum(self._sizes))).split_with_sizes(self._sizes, 1)
