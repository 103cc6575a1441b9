"""Which base models the engine runs, held to PEFT, and which it refuses."""

import asyncio
import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from lorafleet.errors import ConfigurationError
from tests.deployments.engines.harness import (
    assert_matches_peft,
    collect,
    load,
    make_request,
    read_updates,
    write_canonical,
)
from tests.models import CONTEXT_LENGTH, VOCAB_SIZE, load_peft, make_adapter, random_prompt

pytestmark = pytest.mark.slow

SHAPE = {
    "vocab_size": VOCAB_SIZE + 3,
    "hidden_size": 60,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT_LENGTH,
    "initializer_range": 0.15,
}


def rope(kind, **extra):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **extra}}


def make_model(folder, family, dtype=torch.bfloat16, **overrides):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | overrides))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases and norms start as zeros and ones, which hide mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


async def assert_batch_matches_peft(engine, base, adapters, length=40):
    for digest, folder in adapters.items():
        await load(engine, digest, write_canonical(read_updates(folder), folder))
    requests = [
        make_request(digest, random_prompt(seed, length + seed), 6)
        for seed, digest in enumerate([None, *adapters])
    ]
    answers = await asyncio.gather(*(collect(engine.generate(r)) for r in requests))
    for request, tokens in zip(requests, answers, strict=True):
        assert_matches_peft(tokens, load_peft(base, adapters.get(request.digest)), request)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32}),
        ("llama", {"tie_word_embeddings": True, "hidden_act": "gelu", "dtype": torch.float16}),
        ("llama", rope("linear")),
        ("llama", rope("yarn", original_max_position_embeddings=128)),
        (
            "llama",
            rope(
                "llama3",
                original_max_position_embeddings=128,
                low_freq_factor=1.0,
                high_freq_factor=4.0,
            ),
        ),
        ("mistral", {"sliding_window": CONTEXT_LENGTH}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 24}),
    ],
)
async def test_gives_pefts_answers(start, tmp_path, family, options):
    base = make_model(tmp_path / "base", family, **options)
    adapter = make_adapter(base, tmp_path / "adapter", seed=0, rank=5)
    await assert_batch_matches_peft(start(base, threads=1), base, {"adapter": adapter})


async def test_smollm2_gives_pefts_answers(start, tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    patterns = ["config.json", "model.safetensors"]
    base = Path(snapshot_download(model, allow_patterns=patterns))
    adapters = {
        f"rank-{rank}": make_adapter(base, tmp_path / str(rank), rank, rank, lora_alpha=rank / 4)
        for rank in (3, 16)
    }
    await assert_batch_matches_peft(start(base), base, adapters, length=30)


async def test_weights_are_not_rounded_to_the_type_that_the_configuration_names(start, tmp_path):
    base = make_model(tmp_path, "llama", torch.float32)
    edit_config(base, dtype="bfloat16")
    await assert_batch_matches_peft(start(base), base, {})


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("gpt2", {}, "gpt2"),
        ("mixtral", {}, "experts"),
        ("gemma2", {}, "soft caps"),
        ("mistral", {"sliding_window": CONTEXT_LENGTH - 1}, "sliding window"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 64}, "sliding window"),
        ("llama", rope("dynamic"), "'dynamic' rope"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized"),
    ],
)
async def test_refuses_a_model_by_name(start, tmp_path, family, options, named):
    AutoConfig.for_model(family, **options).save_pretrained(tmp_path)
    with pytest.raises(ConfigurationError, match=named):
        start(tmp_path)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"device": "cuda"}, "cuda"),
        ({"options": {"enforce_eager": True}}, "enforce_eager"),
        ({"kv_cache_bytes": 1024 * CONTEXT_LENGTH - 1}, "kv_cache_bytes"),
    ],
)
async def test_refuses_settings_by_name(start, base, settings, named):
    with pytest.raises(ConfigurationError, match=named):
        start(base, **settings)


async def test_refuses_a_checkpoint_that_lacks_a_tensor(start, tmp_path):
    file = make_model(tmp_path, "llama") / "model.safetensors"
    tensors = load_file(file)
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(ConfigurationError, match=r"layers\.1\.mlp\.up_proj"):
        start(tmp_path)
