"""Tiny models of recent families, with awkward shapes and with every mechanism switched on."""

import torch

from lorafleet_deployments.models.describe import describe_modules
from tests.models import VOCAB_SIZE, make_family_base

AWKWARD = {
    "vocab_size": VOCAB_SIZE + 3,
    "hidden_size": 60,
    "intermediate_size": 100,
    "num_attention_heads": 6,
    "pad_token_id": None,
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_WINDOWED = {"sliding_window": 13, "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 32,
    "factor": 16.0,
}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 28}
_GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "sliding_window": 13,
    "head_dim": 12,
    "global_head_dim": 24,
    "vocab_size_per_layer_input": AWKWARD["vocab_size"],
    "final_logit_softcapping": 3.0,
    "pad_token_id": 1,  # its multimodal wrapper needs one
}
# By a name of the case: its model type and its settings.
RECENT_FAMILIES = {
    "qwen3_5": ("qwen3_5", _QWEN3_5),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _QWEN3_5 | _EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 20},
    ),
    "gemma4": (
        "gemma4",
        _GEMMA4
        | {
            "hidden_size_per_layer_input": 10,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        }
        | {
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 28,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        _WINDOWED
        | {"head_dim": 12, "num_local_experts": 5, "num_experts_per_tok": 3, "swiglu_limit": 1.0}
        | {"rope_parameters": _YARN},
    ),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "conv_bias": True}
        | {"block_auto_adjust_ff_dim": False},
    ),
    "nemotron_h": (
        "nemotron_h",
        _EXPERTS
        | {"num_hidden_layers": 5, "layers_block_type": [LINEAR, "moe", FULL, "mlp", LINEAR]}
        | {"head_dim": 12, "mamba_num_heads": 6, "mamba_head_dim": 10, "ssm_state_size": 7}
        | {"n_groups": 2, "chunk_size": 16, "n_routed_experts": 6}
        | {"moe_shared_expert_intermediate_size": 20, "rescale_prenorm_residual": False},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _EXPERTS
        | {"num_key_value_heads": 6, "first_k_dense_replace": 1, "rope_parameters": _YARN}
        | {
            "kv_lora_rank": 18,
            "q_lora_rank": 22,
            "n_routed_experts": 8,
            "n_group": 4,
            "topk_group": 2,
        }
        | {"qk_rope_head_dim": 6, "qk_nope_head_dim": 10, "v_head_dim": 14},
    ),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "logits_scaling": 2.5}
        | {"residual_multiplier": 0.7, "attention_multiplier": 0.2},
    ),
    "cohere2": ("cohere2", _WINDOWED | {"logit_scale": 0.6}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "olmo3": ("olmo3", _WINDOWED),
    "glm4": ("glm4", {"head_dim": 12}),
    "mistral3": (
        "mistral3",
        {"model_type": "ministral3", "head_dim": 12}
        | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    ),
}


def make_recent_base(folder, case, dtype=torch.bfloat16, **overrides):
    model_type, settings = RECENT_FAMILIES[case]
    return make_family_base(folder, model_type, dtype=dtype, **AWKWARD | settings | overrides)


def all_linear(base):
    """PEFT's settings for LoRA on every linear layer of the decoder, and on its experts."""
    model_type, modules = describe_modules(base)
    if (
        model_type == "nemotron_h"
    ):  # PEFT refuses it, since a fused kernel would skip it in training
        modules = {path: each for path, each in modules.items() if not path.endswith("out_proj")}
    return {
        "target_modules": [path for path, module in modules.items() if module.kind == "linear"],
        "target_parameters": [path for path, module in modules.items() if module.is_stack] or None,
    }
