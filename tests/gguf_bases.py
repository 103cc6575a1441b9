"""Tiny GGUF models, written with the gguf package, and twins of them that transformers loads."""

import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType

from tests.models import CHAT_TEMPLATE, load_base, make_family_base, make_tokenizer

# Each type that is read, by the end of a module's name. The larger blocks have 256 weights.
MIXED = {
    "embed_tokens": "Q4_K",
    "0.self_attn.q_proj": "Q4_K",
    "0.self_attn.k_proj": "Q5_K",
    "0.self_attn.v_proj": "Q6_K",
    "0.self_attn.o_proj": "Q2_K",
    "0.mlp.gate_proj": "Q3_K",
    "0.mlp.up_proj": "IQ4_XS",
    "0.mlp.down_proj": "IQ4_NL",
    "1.self_attn.q_proj": "Q4_0",
    "1.self_attn.k_proj": "Q4_1",
    "1.self_attn.v_proj": "Q5_0",
    "1.self_attn.o_proj": "Q5_1",
    "1.mlp.gate_proj": "MXFP4",
    "1.mlp.up_proj": "F16",
    "1.mlp.down_proj": "BF16",
    "lm_head": "Q8_0",
}
# Where a block has its float16 scales, for the types that the package cannot quantize to.
SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def quantize(values, kind):
    """Returns the bytes of these values, or else of random ones that are about as large."""
    try:
        return gguf.quantize(values, kind).view(np.uint8)
    except NotImplementedError:
        weights, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(values.view(np.uint32).flat[0])
    blocks = random.integers(256, size=(values.size // weights, size), dtype=np.uint8)

    def scaled(scale):
        for start, factor in zip(SCALES_AT.get(kind.name, (0,)), (1, 2), strict=False):
            blocks[:, start : start + 2] = np.array([scale * factor], np.float16).view(np.uint8)
        return blocks.reshape(*values.shape[:-1], -1)

    return scaled(values.std() / np.sqrt(np.mean(gguf.dequantize(scaled(1), kind) ** 2)))


def vocabulary_settings():
    model = json.loads(make_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if "<|" in token else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def make_llama(folder, types=MIXED, **shape):
    """Saves the dequantized twin in `folder`, and returns the GGUF model's settings and tensors."""
    shape = {"hidden_size": 256, "intermediate_size": 64, "initializer_range": 0.08} | shape
    model = load_base(make_family_base(folder, "llama", **shape))
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    tensors = {}
    for name, parameter in model.named_parameters():
        path = name.removesuffix(".weight")
        kind = TensorType[next((types[end] for end in types if path.endswith(end)), "F32")]
        data = quantize(parameter.detach().numpy().copy(), kind)
        parameter.data = torch.from_numpy(gguf.dequantize(data, kind).copy())
        if path.endswith(("q_proj", "k_proj")):  # each head's two halves, row by row
            halves = np.arange(len(data)).reshape(-1, 2, config.head_dim // 2)
            data = data[halves.mT.ravel()]
        tensors[f"{names.get_name(path)}.weight"] = data, kind
    model.save_pretrained(folder)
    settings = {
        "general.architecture": "llama",
        "llama.block_count": config.num_hidden_layers,
        "llama.context_length": config.max_position_embeddings,
        "llama.embedding_length": config.hidden_size,
        "llama.feed_forward_length": config.intermediate_size,
        "llama.attention.head_count": config.num_attention_heads,
        "llama.attention.head_count_kv": config.num_key_value_heads,
        "llama.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    return settings | vocabulary_settings(), tensors


def write_gguf(file, settings, tensors, **options):
    """Writes tensors that are each bytes and their type. What is None is left out."""
    writer = gguf.GGUFWriter(file, settings["general.architecture"], **options)
    for key, value in settings.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
