"""A checkpoint's quantization is found wherever vLLM would find it."""

import json

import pytest

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin.support import check_architecture
from lorafleet_deployments.models.config import quantization_method, read_config
from lorafleet_deployments.models.describe import describe_base
from tests.models import make_tokenizer
from tests.shapes import save_shape

MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
AWQ = {"quant_method": "awq"}


@pytest.mark.parametrize(
    ("config", "own_file", "method"),
    [
        ({}, MODELOPT, "modelopt"),
        ({"quantization_config": MODELOPT}, None, "modelopt"),
        ({"quantization_config": AWQ}, MODELOPT, "awq"),
        (
            {"compression_config": {"quant_method": "compressed-tensors"}},
            None,
            "compressed-tensors",
        ),
        ({"model_type": "gemma3", "text_config": {"quantization_config": AWQ}}, None, "awq"),
    ],
)
def test_a_quantized_checkpoint_is_never_taken_for_a_plain_one(tmp_path, config, own_file, method):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    if own_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(own_file))
    assert quantization_method(read_config(tmp_path)) == method
    with pytest.raises(ConfigurationError, match="quantized checkpoints"):
        check_architecture(read_config(tmp_path), context_length=1)


@pytest.mark.parametrize("damaged", ["{", "[1]"])
def test_a_damaged_file_is_named(tmp_path, damaged):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert quantization_method(read_config(tmp_path)) is None
    (tmp_path / "hf_quant_config.json").write_text(damaged)
    with pytest.raises(ConfigurationError, match=r"hf_quant_config\.json"):
        read_config(tmp_path)


def test_a_base_whose_layers_differ_in_their_heads_is_described(tmp_path):
    heads = {"num_key_value_heads": 4, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
    make_tokenizer().save_pretrained(
        save_shape(tmp_path, "gemma4_text", num_hidden_layers=6, **heads)
    )
    assert describe_base("gemma", tmp_path, None, "")[0].num_kv_heads == 2
