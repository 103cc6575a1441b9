"""Translates a GGUF model's settings into transformers' configuration.

An architecture is listed only if all that llama.cpp's converter does to it is known and undone.
Where a file does not record a setting, it gets the value that llama.cpp assumes.
"""

from collections.abc import Callable, Iterable
from math import pi
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from lorafleet_deployments.models.gguf.header import DamagedFileError, UnsupportedFileError
from lorafleet_deployments.models.gguf.model import GgufModel
from lorafleet_store.names import quoted

Config = dict[str, Any]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

ROPE_DIVISORS = "rope_freqs.weight"
LLAMA_3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3_CONTEXT = 8192


def _weights(parent: str, *modules: str, kind: str = "weight") -> list[str]:
    return [f"{parent}{module}.{kind}" for module in modules]


_QKV, _MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj", "down_proj")
ATTENTION, MLP = _weights("self_attn.", *_QKV, "o_proj"), _weights("mlp.", *_MLP)
QKV_BIASES = _weights("self_attn.", *_QKV, kind="bias")
ATTENTION_BIASES = [*QKV_BIASES, "self_attn.o_proj.bias"]
QK_NORMS = _weights("self_attn.", "q_norm", "k_norm")
NORMS = _weights("", "input_layernorm", "post_attention_layernorm")
MLP_NORMS = _weights("", "pre_feedforward_layernorm", "post_feedforward_layernorm")
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


class Translation(NamedTuple):
    """A model as transformers has it."""

    config: Config
    parameters: list[str]  # the names of all its tensors


def translate(model: GgufModel) -> Translation:
    """Returns a model's configuration, or refuses one that it might not describe exactly."""
    if not (architecture := ARCHITECTURES.get(model.architecture)):
        raise UnsupportedFileError(
            f"its architecture is {quoted(model.architecture)}, and only these are read: "
            f"{', '.join(ARCHITECTURES)}. Serve the model's safetensors instead"
        )
    config = _common_settings(model)
    parameters = ["model.embed_tokens.weight", *architecture(model, config)]
    if not config["tie_word_embeddings"]:
        parameters.append("lm_head.weight")
    model.refuse_unread()
    return Translation(config, parameters)


def _common_settings(model: GgufModel) -> Config:
    if not (embedding := model.tensors.get("token_embd.weight")) or len(embedding.shape) != 2:
        raise DamagedFileError("it has no embedding")
    if (num_layers := model.own("block_count", PositiveInt)) > len(model.tensors):
        raise DamagedFileError(f"it has too few tensors for {num_layers} layers")
    hidden_size = model.own("embedding_length", PositiveInt)
    heads = model.own("attention.head_count", PositiveInt)
    head_dim = model.own("attention.key_length", PositiveInt, hidden_size // heads)
    model.expect("attention.value_length", head_dim)
    model.expect("rope.dimension_count", head_dim)
    model.expect("attention.causal", True)
    model.expect("vocab_size", embedding.shape[0])
    kv_heads = list[NonNegativeInt] if model.architecture == "lfm2" else PositiveInt
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": model.own("feed_forward_length", PositiveInt),
        "num_hidden_layers": num_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": model.own("attention.head_count_kv", kv_heads, heads),
        "head_dim": head_dim,
        "max_position_embeddings": model.own("context_length", PositiveInt),
        "rms_norm_eps": model.own("attention.layer_norm_rms_epsilon", Positive),
        "rope_parameters": _rope(model, head_dim),
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }


def _rope(model: GgufModel, head_dim: int) -> Config:
    rope = {"rope_type": "default", "rope_theta": model.own("rope.freq_base", Positive, 1e4)}
    if ROPE_DIVISORS in model.tensors:
        return rope | _llama_3_rope(model, rope["rope_theta"], head_dim)
    model.expect("rope.scaling.finetuned", True)  # Granite says with False that it has no rope
    kind = model.own("rope.scaling.type", str, "linear")
    if kind == "none":
        return rope
    factor = model.own("rope.scaling.factor", Positive, 1.0)
    if kind == "linear":
        return rope if factor == 1 else rope | {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        raise model.unsupported(f"{model.architecture}.rope.scaling.type")
    original_length = model.own("rope.scaling.original_context_length", PositiveInt)
    return rope | {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": original_length,
        "beta_fast": model.own("rope.scaling.yarn_beta_fast", Positive, 32.0),
        "beta_slow": model.own("rope.scaling.yarn_beta_slow", Positive, 1.0),
        "truncate": model.own("rope.scaling.yarn_truncate", bool, model.architecture != "gpt-oss"),
    }


def _llama_3_rope(model: GgufModel, theta: float, head_dim: int) -> Config:
    """The file has only what each frequency is divided by, so the settings are checked by that."""
    divisors = model.tensors[ROPE_DIVISORS].dequantize()
    if divisors.shape == (head_dim // 2,) and (factor := float(divisors.max())) >= 1:
        low, high = LLAMA_3_ROPE.values()
        turns = LLAMA_3_CONTEXT / (2 * pi * theta ** (2 * np.arange(head_dim // 2) / head_dim))
        kept = np.clip((turns - low) / (high - low), 0, 1)
        if np.allclose(divisors, 1 / (kept + (1 - kept) / factor), rtol=1e-4):
            length = {"original_max_position_embeddings": LLAMA_3_CONTEXT}
            return {"rope_type": "llama3", "factor": factor} | LLAMA_3_ROPE | length
    raise UnsupportedFileError("it scales its rotary frequencies otherwise than Llama 3 does")


# Each of these completes the configuration, and returns the names of the decoder's parameters.


def _llama(model: GgufModel, config: Config) -> list[str]:
    if not model.own("expert_count", NonNegativeInt, 0):
        model.expect("expert_used_count", 0)
        return _like_llama(model, config, "llama")
    config |= {"model_type": "mixtral", "sliding_window": None} | _routing(model)
    return _decoder(config, [*ATTENTION, *NORMS, "mlp.gate.weight", *EXPERTS])


def _like_llama(model: GgufModel, config: Config, model_type: str) -> list[str]:
    config["model_type"] = model_type
    config["attention_bias"] = "blk.0.attn_q.bias" in model.tensors
    config["mlp_bias"] = "blk.0.ffn_up.bias" in model.tensors
    biases = ATTENTION_BIASES * config["attention_bias"]
    biases += _weights("mlp.", *_MLP, kind="bias") * config["mlp_bias"]
    return _decoder(config, [*ATTENTION, *NORMS, *MLP, *biases])


def _granite(model: GgufModel, config: Config) -> list[str]:
    config |= {
        "attention_multiplier": model.own("attention.scale", Positive, config["head_dim"] ** -0.5),
        "embedding_multiplier": model.own("embedding_scale", Positive, 1.0),
        "residual_multiplier": model.own("residual_scale", Positive, 1.0),
        "logits_scaling": model.own("logit_scale", Positive),
    }
    return _like_llama(model, config, "granite")


def _smollm3(model: GgufModel, config: Config) -> list[str]:
    has_rope = [bool((layer + 1) % 4) for layer in range(config["num_hidden_layers"])]
    model.expect("attention.rope_pattern", has_rope)
    config["no_rope_layers"] = list(map(int, has_rope))
    return _like_llama(model, config, "smollm3")


def _qwen2(model: GgufModel, config: Config) -> list[str]:
    config["model_type"] = "qwen2"
    return _decoder(config, [*ATTENTION, *QKV_BIASES, *NORMS, *MLP])


def _qwen3(model: GgufModel, config: Config) -> list[str]:
    config["model_type"] = "qwen3"
    return _decoder(config, [*ATTENTION, *QK_NORMS, *NORMS, *MLP])


def _qwen3_moe(model: GgufModel, config: Config) -> list[str]:
    model.expect("expert_shared_feed_forward_length", 0)
    config |= _routing(model) | {"model_type": "qwen3_moe", "norm_topk_prob": True}
    config["moe_intermediate_size"] = model.own("expert_feed_forward_length", PositiveInt)
    return _decoder(config, [*ATTENTION, *QK_NORMS, *NORMS, "mlp.gate.weight", *EXPERTS])


def _olmo2(model: GgufModel, config: Config) -> list[str]:
    config["model_type"] = "olmo2"
    norms = _weights("", "post_attention_layernorm", "post_feedforward_layernorm")
    return _decoder(config, [*ATTENTION, *QK_NORMS, *norms, *MLP])


def _gemma(model: GgufModel, config: Config) -> list[str]:
    config |= {"model_type": "gemma", "hidden_act": "gelu_pytorch_tanh"}
    return _decoder(config, [*ATTENTION, *NORMS, *MLP])


def _gemma2(model: GgufModel, config: Config) -> list[str]:
    config |= {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _gemma_attention_scalar(config, layers_of_27b=46),
        "sliding_window": model.own("attention.sliding_window", PositiveInt, 4096),
        "attn_logit_softcapping": model.own("attn_logit_softcapping", Positive),
        "final_logit_softcapping": model.own("final_logit_softcapping", Positive),
    }
    return _decoder(config, [*ATTENTION, *NORMS, *MLP_NORMS, *MLP])


def _gemma3(model: GgufModel, config: Config) -> list[str]:
    local = {"rope_type": "default", "rope_theta": model.own("rope.freq_base_swa", Positive, 1e4)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    config |= {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": _gemma_attention_scalar(config, layers_of_27b=62),
        "sliding_window": model.own("attention.sliding_window", PositiveInt),
        "final_logit_softcapping": model.own("final_logit_softcapping", Positive, None),
        "rope_parameters": ropes,
    }
    return _decoder(config, [*ATTENTION, *QK_NORMS, *NORMS, *MLP_NORMS, *MLP])


def _gemma_attention_scalar(config: Config, layers_of_27b: int) -> int:
    """No file records it. Only the 27B models depart from the size of a head."""
    if config["num_hidden_layers"] == layers_of_27b:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])


def _gpt_oss(model: GgufModel, config: Config) -> list[str]:
    config |= _routing(model) | {
        "model_type": "gpt_oss",
        "intermediate_size": model.own("expert_feed_forward_length", PositiveInt),
        "sliding_window": model.own("attention.sliding_window", PositiveInt),
    }
    attention = [*ATTENTION, *ATTENTION_BIASES, "self_attn.sinks"]
    experts = [*EXPERTS, *(f"{each}_bias" for each in EXPERTS)]
    return _decoder(config, [*attention, *NORMS, "mlp.router.weight", "mlp.router.bias", *experts])


def _lfm2(model: GgufModel, config: Config) -> list[str]:
    kv_heads = model.own("attention.head_count_kv", list[NonNegativeInt])  # 0 for a convolution
    if len(kv_heads) != config["num_hidden_layers"] or len(set(kv_heads) - {0}) != 1:
        raise model.unsupported("lfm2.attention.head_count_kv")
    config |= {
        "model_type": "lfm2",
        "num_key_value_heads": max(kv_heads),
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "norm_eps": config.pop("rms_norm_eps"),
        "conv_L_cache": model.own("shortconv.l_cache", PositiveInt),
        "block_auto_adjust_ff_dim": False,
    }
    shared = _weights("", "operator_norm", "ffn_norm") + _weights("feed_forward.", "w1", "w2", "w3")
    attention = _weights("self_attn.", *_QKV, "out_proj", "q_layernorm", "k_layernorm")
    convolution = _weights("conv.", "conv", "in_proj", "out_proj")
    layers = ([*shared, *(attention if heads else convolution)] for heads in kv_heads)
    return [*_numbered(layers), "model.embedding_norm.weight"]


def _routing(model: GgufModel) -> Config:
    experts = model.own("expert_count", PositiveInt)
    used = model.own("expert_used_count", Annotated[int, Field(gt=0, le=experts)])
    return {"num_local_experts": experts, "num_experts_per_tok": used}


def _decoder(config: Config, layer: list[str]) -> list[str]:
    return [*_numbered([layer] * config["num_hidden_layers"]), "model.norm.weight"]


def _numbered(layers: Iterable[list[str]]) -> list[str]:
    return [f"model.layers.{index}.{name}" for index, names in enumerate(layers) for name in names]


# By the file's general.architecture.
ARCHITECTURES: dict[str, Callable[[GgufModel, Config], list[str]]] = {
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "olmo2": _olmo2,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
}
