"""What llama.cpp's own converter makes of each architecture, read back as a base."""

import gguf
import numpy as np
import pytest
import torch

from lorafleet_deployments.engines.builtin.loader import read_model
from lorafleet_deployments.models.files import locate_model
from lorafleet_deployments.models.gguf.architectures import ARCHITECTURES
from lorafleet_deployments.models.gguf.header import read_header
from tests.deployments.intake.answers import logits
from tests.deployments.intake.conftest import SHAPES
from tests.deployments.intake.readers import producers
from tests.gguf_bases import quantize, write_gguf
from tests.models import load_base, make_family_base, random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gguf_folders")]

Q4_0, F32 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.F32
PROMPT = random_prompt(seed=0, length=40)
WINDOW = {"sliding_window": 8}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0} | {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "beta_fast": 8.0} | {
    "original_max_position_embeddings": 128
}
GEMMA_3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}
# By architecture, and then any remark. Each has a model type, and settings that a file must carry.
CASES = {
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", WINDOW | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", WINDOW | {"rope_parameters": GEMMA_3_ROPE}),
    "gpt-oss": ("gpt_oss", WINDOW | {"num_local_experts": 6, "intermediate_size": 64}),
    "granite": (
        "granite",
        {"attention_multiplier": 0.1, "embedding_multiplier": 3.0}
        | {"residual_multiplier": 0.5, "logits_scaling": 2.0},
    ),
    "lfm2": ("lfm2", {}),
    "llama 3.2": ("llama", {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    "llama as Mistral": ("mistral", {"sliding_window": None, "rms_norm_eps": 0.01}),
    "llama as Mixtral": ("mixtral", {}),
    "olmo2": ("olmo2", {}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3moe": ("qwen3_moe", {"moe_intermediate_size": 64}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
}


def test_every_architecture_has_a_case():
    assert {case.split()[0] for case in CASES} == set(ARCHITECTURES)


def is_matrix(shape):
    return len(shape) > 1 and shape[-1] % 32 == 0


def quantize_file(source, target):
    """Rounds each matrix to Q4_0, which gives the same weights in any order of its rows."""
    settings, entries = read_header(source)
    kinds = {
        name: Q4_0 if is_matrix(entry.shape) and "bias" not in name else F32
        for name, entry in entries.items()
    }
    tensors = {n: (quantize(entries[n].dequantize(), kind), kind) for n, kind in kinds.items()}
    return write_gguf(target, settings, tensors)


@torch.no_grad()
def quantize_model(model):
    for name, parameter in model.named_parameters():
        is_transposed = model.config.model_type == "gpt_oss" and parameter.ndim == 3
        rows = parameter.mT if is_transposed else parameter
        if is_matrix(rows.shape) and "bias" not in name:
            rounded = gguf.dequantize(gguf.quantize(rows.contiguous().numpy(), Q4_0), Q4_0)
            rows.copy_(torch.from_numpy(rounded))
    return model


def eager_logits(model):
    model.set_attn_implementation("eager")  # the default leaves out Gemma 2's cap on scores
    return logits(model, PROMPT)


@pytest.mark.parametrize("case", CASES)
def test_a_converted_model_answers_as_its_original(produce, tmp_path, case):
    family, settings = CASES[case]
    folder, file = tmp_path / "original", tmp_path / "model.gguf"
    make_family_base(folder, family, dtype=torch.float32, **SHAPES.get(family, {}) | settings)
    options = ["--outfile", file, "--outtype", "f32"]
    produce(producers.llama_cpp_convert, "convert_hf_to_gguf.py", folder, *options)
    assert read_header(file).settings["general.architecture"] == case.split()[0]

    original = load_base(folder)
    exact = eager_logits(original)
    found = eager_logits(read_model(locate_model(str(file))[0]))
    np.testing.assert_allclose(found, exact, atol=1e-3, rtol=0)

    quantized = quantize_file(file, tmp_path / "quantized.gguf")
    found = eager_logits(read_model(locate_model(str(quantized))[0]))
    np.testing.assert_allclose(found, eager_logits(quantize_model(original)), atol=1e-3, rtol=0)
    assert np.abs(found - exact).max() > 0.05
