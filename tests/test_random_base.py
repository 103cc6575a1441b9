"""The speed benchmark's random bases."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed import random_base
from benchmarks.speed.shapes import SHAPES

SMALL = {"hidden_size": 32, "intermediate_size": 8, "vocab_size": 900}
SMALLER = {
    "random-Qwen3.5-0.8B": {"num_hidden_layers": 4},
    "random-gemma-4-E2B": {"vocab_size_per_layer_input": 900, "hidden_size_per_layer_input": 4},
    "random-LFM2-350M": {"block_ff_dim": 8},
}


@pytest.mark.parametrize(
    ("name", "millions"),
    [("random-Qwen3.5-0.8B", 752), ("random-gemma-4-E2B", 4629), ("random-LFM2-350M", 354)],
)
def test_a_shape_has_its_models_size(name, millions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name]))
    assert round(model.num_parameters() / 1e6) == millions


@pytest.mark.parametrize("name", SHAPES)
def test_transformers_loads_every_weight_and_token(name, tmp_path, monkeypatch):
    monkeypatch.setattr(random_base, "SHARD_BYTES", 2**18)
    random_base.write(SHAPES[name] | SMALL | SMALLER[name], tmp_path)

    model, faults = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(faults.values())
    assert model.dtype == torch.bfloat16
    logits = model.float()(torch.tensor([[100, 200, 300]])).logits
    assert 0 < logits.std() < 100
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert all(tokenizer.decode([n]).isalpha() for n in range(4, SMALL["vocab_size"]))
