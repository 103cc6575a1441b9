"""The recent families as their makers publish them: with towers, and with every setting stated."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.models import load_base, make_family_base
from tests.recent_families import RECENT_FAMILIES, make_recent_base

QWEN_VL = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
PUBLISHED_FAMILIES = (*RECENT_FAMILIES, *QWEN_VL)

_HEADS = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
_QWEN_TOWER = {"depth": 1, "num_heads": 2, "hidden_size": 16, "intermediate_size": 16}
_GEMMA_TOWER = _HEADS | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8}
# The multimodal model type around a decoder, and its towers.
WRAPPERS = {
    "qwen3_5": ("qwen3_5", {"vision_config": _QWEN_TOWER | {"out_hidden_size": 60}}),
    "qwen3_5_moe": ("qwen3_5_moe", {"vision_config": _QWEN_TOWER | {"out_hidden_size": 60}}),
    "gemma4": ("gemma4", {"vision_config": _GEMMA_TOWER | {"position_embedding_size": 16}}),
}


def make_published_base(folder, case, **overrides):
    if case in QWEN_VL:
        file = make_family_base(folder, case, **overrides) / "model.safetensors"
        tensors = load_file(file)
        stacks = {key: t.mT.contiguous() for key, t in tensors.items() if ".experts." in key}
        save_file(tensors | stacks, file, {"format": "pt"})  # Qwen3-VL's are transposed
        return folder
    make_recent_base(folder, case, **overrides)
    if case in WRAPPERS:
        model_type, towers = WRAPPERS[case]
        text = load_base(folder)
        config = AutoConfig.for_model(
            model_type,
            text_config=text.config.get_text_config().to_dict(),
            tie_word_embeddings=text.config.tie_word_embeddings,
            **towers,
        )
        whole = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        whole.get_decoder().load_state_dict(text.get_decoder().state_dict())
        whole.lm_head.load_state_dict(text.lm_head.state_dict())
        whole.to(torch.bfloat16).save_pretrained(folder)
    return folder
