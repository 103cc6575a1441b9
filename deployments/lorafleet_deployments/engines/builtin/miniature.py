"""A small random model that has every kind of layer that a base has, made from its configuration.

Configurations have no common words for their sizes, so this goes by patterns in their names. It
keeps what it does not know, and the size of a head, on which rotary embeddings depend.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from lorafleet_deployments.engines.builtin.skeleton import build_without_weights, fill_weights
from lorafleet_deployments.models.config import layer_configs

VOCAB_SIZE = 96
HIDDEN_SIZE = 256  # where it need not be that of all heads together
MAX_PARAMETERS = 200_000_000
# The largest value for each pattern. Windows and caps must be small to matter in a short run.
LIMITS = {
    r"vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r"(pad|bos|eos)_token_id": 1,
    r".*(intermediate_size\w*|ffn_dim|ffn_hidden_size|ff_dim)|n_inner|d_ff|dff": 64,
    r"(q|kv)_lora_rank|hidden_size_per_layer_input|moe_latent_size": 32,
    r"sliding_window(_size)?": 8,
    r"\w*chunk_size": 16,
    r"\w+_softcapping": 2.0,
}
# These may be bound to other sizes, in ways that only a failure shows.
COUNT_LIMITS = {
    r"(moe_)?(num|n)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k|n_group": 2,
    r"topk_group": 1,
    r"linear_num_value_heads|mamba_(num|n)_heads": 4,
    r"linear_num_key_heads|(mamba_)?n_groups": 2,
}


def miniature_configs(config: Any) -> Iterator[Callable[[], Any]]:
    """Yield makers of ever less shrunken configurations, since a model may reject one."""
    num_layers = _count_distinct_layers(config)
    for has_few_heads, limits in product((True, False), (LIMITS | COUNT_LIMITS, LIMITS)):
        yield partial(_shrink, config, num_layers, has_few_heads, limits)


def build_random(config: Any, seed: int) -> Any:
    """Return a model with random weights, and with any vision or audio tower left without."""
    model = build_without_weights(config)
    has_towers = config.get_text_config() is not config
    parts = nn.ModuleList(
        [model.get_decoder(), model.get_output_embeddings()] if has_towers else [model]
    )
    if (count := sum(each.numel() for each in parts.parameters())) > MAX_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    fill_weights(parts, lambda like: torch.empty_like(like, device="cpu"))
    decoder = model.get_decoder()
    with no_init_weights():  # only a constructor computes buffers, such as RoPE's frequencies
        for name, buffer in type(decoder)(decoder.config).named_buffers(remove_duplicate=False):
            decoder.get_buffer(name).copy_(buffer)
    generator = torch.Generator().manual_seed(seed)
    for tensor in parts.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(*_range_for(tensor), generator=generator)
    return model.eval()


def _range_for(tensor: Tensor) -> tuple[float, float]:
    """Leave no zero or one to hide a mistake, and let no layer magnify the rounding of the last."""
    if tensor.dim() > 1:
        bound = (3 / tensor.shape[-1]) ** 0.5
        return -bound, bound
    return (0.1, 0.5) if tensor.numel() > 1 else (1.1, 1.3)  # a scalar may scale the whole residual


def _count_distinct_layers(config: Any) -> int:
    """Return how many of the first layers it takes to have one of every kind."""
    text = config.get_text_config()
    count = text.num_hidden_layers
    lists = (
        m
        for m in build_without_weights(config).get_decoder().modules()
        if isinstance(m, nn.ModuleList)
    )
    layers = next((each for each in lists if len(each) == count), [nn.Module()] * count)
    by_layer = [
        each for each in text.to_dict().values() if isinstance(each, list) and len(each) == count
    ]
    kinds = [
        ([(name, each.shape) for name, each in layer.named_parameters()], values)
        for layer, *values in zip(layers, *by_layer, strict=True)
    ]
    return min(max(2, *(kinds.index(kind) + 1 for kind in kinds)), count)


def _shrink(config: Any, num_layers: int, has_few_heads: bool, limits: dict[str, float]) -> Any:
    text, whole = config.get_text_config(), config.to_dict()
    name = next((name for name in config.sub_configs if getattr(config, name, None) is text), None)
    fields, count = whole[name] if name else whole, text.num_hidden_layers

    def assign(common_name: str, value: int) -> None:
        if (key := text.attribute_map.get(common_name, common_name)) in fields:
            fields[key] = value

    for key, value in fields.items():
        if isinstance(value, list) and len(value) == count:
            fields[key] = value = value[:num_layers]
        if limit := next((limits[each] for each in limits if re.fullmatch(each, key)), None):
            fields[key] = _at_most(value, limit)
    assign("num_hidden_layers", num_layers)
    if shared := fields.get("num_kv_shared_layers"):  # the last so many
        fields["num_kv_shared_layers"] = shared - (count - num_layers)
    by_layer = {
        k: v for k, v in (fields.get("per_layer_config") or {}).items() if int(k) < num_layers
    }
    if by_layer:
        fields["per_layer_config"] = by_layer

    if has_few_heads:
        first = layer_configs(text)[0]
        heads = first.num_attention_heads
        kv_heads = getattr(first, "num_key_value_heads", None) or heads
        few = min(kv_heads, 2) * min(heads // kv_heads, 2)
        width = text.hidden_size // heads * few
        is_free = heads * (getattr(first, "head_dim", None) or 0) not in (0, text.hidden_size)
        assign("hidden_size", min(width, HIDDEN_SIZE) if is_free else width)
        assign("num_attention_heads", few)
        for each in (fields, *by_layer.values()):
            if "num_key_value_heads" in each:
                each["num_key_value_heads"] = _at_most(each["num_key_value_heads"], 2)
    if "mamba_d_head" in fields and "mamba_n_heads" in fields:  # its heads must fill its width
        width = fields.get("mamba_d_ssm") or fields["mamba_expand"] * fields["hidden_size"]
        fields["mamba_d_head"] = width // fields["mamba_n_heads"]
    return type(config).from_dict(whole)


def _at_most(value: Any, limit: float) -> Any:
    if isinstance(value, list):
        return [_at_most(each, limit) for each in value]
    return min(value, limit) if isinstance(value, int | float) else value
