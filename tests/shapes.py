"""The configurations of full-sized models, for tests that need no weights."""

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _shape(family, hidden, intermediate, layers, heads, kv_heads, vocabulary, context, **others):
    return {
        "model_type": family,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "dtype": "bfloat16",
        **others,
    }


SHAPES = {
    "llama-135m": _shape("llama", 576, 1536, 30, 9, 3, 49152, 8192, tie_word_embeddings=True),
    "llama-8b": _shape("llama", 4096, 14336, 32, 32, 8, 128256, 131072),
    "llama-70b": _shape("llama", 8192, 28672, 80, 64, 8, 128256, 131072),
    "qwen3-8b": _shape("qwen3", 4096, 12288, 36, 32, 8, 151936, 40960),
    "qwen3-32b": _shape("qwen3", 5120, 25600, 64, 64, 8, 151936, 40960),
    "qwen3-30b-a3b": _shape(
        "qwen3_moe", 2048, 6144, 48, 32, 4, 151936, 40960, head_dim=128, num_experts=128
    ),
}
HUB_NAMES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama-135m",
    "meta-llama/Llama-3.3-70B-Instruct": "llama-70b",
    "Qwen/Qwen3-8B": "qwen3-8b",
    "Qwen/Qwen3-32B": "qwen3-32b",
}


def save_shape(folder, name, **overrides):
    """Save the config.json of one of SHAPES, or else of a model type's defaults."""
    settings = SHAPES.get(name, {"model_type": name}) | overrides
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[settings["model_type"]]
    AutoConfig.for_model(**settings, architectures=[architecture]).save_pretrained(folder)
    return folder
