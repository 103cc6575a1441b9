"""A config.json is refused if, and only if, transformers computes something else with it."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.metadata.base_check import (
    quantization_mismatch,
    settings_mismatch,
)
from tests.models import random_prompt

pytestmark = pytest.mark.slow

GONE = object()
OLD = {"rope_parameters": GONE, "rope_theta": 10000, "rope_scaling": None}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
NO_TYPES = {"layer_types": GONE}
CASES = [
    ("llama", OLD | {"head_dim": GONE, "mlp_bias": GONE, "torch_dtype": "float16"}, None),
    ("llama", {"rms_norm_eps": GONE, "hidden_act": GONE, "rope_parameters": GONE}, None),
    ("llama", {"use_cache": False, "pad_token_id": 3, "eos_token_id": [1, 2]}, None),
    ("llama", {"max_position_embeddings": 4096, "attention_dropout": 0.1}, None),
    ("llama", {"unsloth_fixed": True, "transformers_version": "4.40.0", "notes": "mine"}, None),
    ("llama", {"sliding_window": None, "is_causal": True, "partial_rotary_factor": 1.0}, None),
    ("gemma2", {"use_bidirectional_attention": False, "cache_implementation": "hybrid"}, None),
    ("llama", OLD | {"rope_theta": 5e5}, "rope_theta 500000.0, not 10000.0"),
    ("llama", OLD | {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type 'linear'"),
    ("llama", {"rope_parameters": YARN | {"rope_theta": 1e4}}, "rope_type 'yarn', not 'default'"),
    ("llama", {"rope_scaling": YARN}, "rope_type 'yarn'"),
    ("llama", {"rms_norm_eps": 0.01}, "rms_norm_eps 0.01"),
    ("llama", {"hidden_act": "gelu"}, "hidden_act 'gelu', not 'silu'"),
    ("llama", {"is_causal": False}, "is_causal False"),
    ("mistral", {"sliding_window": 8}, "sliding_window 8, not 4096"),
    ("qwen2", NO_TYPES | {"sliding_window": 8, "max_window_layers": 0}, None),
    (
        "qwen2",
        NO_TYPES | {"sliding_window": 8, "max_window_layers": 0, "use_sliding_window": True},
        "sliding_window 8",
    ),
    ("gemma3_text", OLD | NO_TYPES | {"rope_theta": 1e6, "rope_local_base_freq": 1e4}, None),
    ("gemma3_text", OLD | {"rope_theta": 1e6, "rope_local_base_freq": 50}, "sliding_attention 50"),
    ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping None, not 30.0"),
    ("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}, None),
    ("qwen3_moe", {"num_experts_per_tok": 1}, "num_experts_per_tok 1, not 2"),
    ("gpt2", {"n_ctx": 512, "resid_pdrop": 0.0, "task_specific_params": {}}, None),
    ("phi", OLD | {"partial_rotary_factor": 0.25}, "partial_rotary_factor 0.25, not 0.5"),
]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@torch.inference_mode()
def logits(weights, config):
    model = AutoModelForCausalLM.from_pretrained(
        weights, config=AutoConfig.from_pretrained(config), dtype=torch.float32
    )
    return model(torch.tensor([random_prompt(0, 40)])).logits


@pytest.mark.parametrize(("family", "changes", "named"), CASES)
def test_it_agrees_with_transformers(reader_of, tmp_path, family, changes, named):
    base = reader_of(family).base_folder
    theirs = {key: value for key, value in (config_of(base) | changes).items() if value is not GONE}
    (tmp_path / "config.json").write_text(json.dumps(theirs))
    found = "; ".join(settings_mismatch(theirs, config_of(base), family))
    assert torch.equal(logits(base, tmp_path), logits(base, base)) == (not found)
    assert named in found if named else not found


def test_a_published_config_saved_again_passes_without_torch(default_model, tmp_path):
    """As Axolotl leaves it, with a resized vocabulary."""
    config = AutoConfig.from_pretrained(default_model, use_cache=False, dtype="float32")
    config.vocab_size += 32
    config.save_pretrained(tmp_path)
    script = f"""
import sys
from lorafleet_deployments.intake.metadata.base_check import settings_mismatch as other_settings
assert other_settings({config_of(tmp_path)}, {config_of(default_model)}, "llama") == []
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_length_counts_where_rope_is_scaled_by_it(reader):
    ours = config_of(reader.base_folder) | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}
    theirs = ours | {"max_position_embeddings": 16}
    assert settings_mismatch(theirs, ours, "llama") == ["max_position_embeddings 16, not 512"]


def test_a_fragment_counts_for_what_it_says(reader):
    ours = config_of(reader.base_folder)
    for harmless in ({}, {"model_type": "llama"}, {"peft_type": "LORA", "r": 8}):
        assert settings_mismatch(harmless, ours, "llama") == []
    assert "rope_theta 5" in settings_mismatch({"rope_theta": 5}, ours, "llama")[0]
    assert settings_mismatch({"model_type": "qwen2"}, ours, "llama") == [
        "model_type 'qwen2', not 'llama'"
    ]


def test_only_the_text_half_of_a_multimodal_config_counts(reader_of):
    ours = config_of(reader_of("gemma3").base_folder)
    assert settings_mismatch(ours | {"vision_config": {}}, ours, "gemma3_text") == []
    theirs = ours["text_config"] | {"sliding_window": 8}
    assert settings_mismatch(theirs, ours, "gemma3_text") == ["sliding_window 8, not 4096"]


@pytest.mark.parametrize("damage", [{"rope_scaling": 4}, {"hidden_size": "x"}, {"layer_types": 1}])
def test_a_config_that_cannot_be_loaded_is_refused(reader, damage):
    ours = config_of(reader.base_folder)
    with pytest.raises(AdapterRefusedError, match="no valid config of a llama model"):
        settings_mismatch(ours | damage, ours, "llama")


def test_a_quantized_copy_is_another_base_unless_ours_is_that_one():
    def gptq(**settings):
        return {"quantization_config": {"quant_method": "gptq", "bits": 4} | settings}

    assert "'gptq'" in quantization_mismatch(gptq(), {})
    assert "'bits': 8" in quantization_mismatch(gptq(bits=8), gptq())
    assert "'bits': 4" in quantization_mismatch({"quantization": {"bits": 4, "group_size": 64}}, {})
    assert quantization_mismatch(gptq(use_exllama=False), gptq()) is None
    assert quantization_mismatch({"quantization_config": None}, {}) is None
