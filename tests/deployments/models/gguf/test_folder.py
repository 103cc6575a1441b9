"""What a GGUF model's record says, and which models are refused."""

import json
from contextlib import suppress

import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.models.checkpoint import stored_tensors
from lorafleet_deployments.models.describe import describe_base
from lorafleet_deployments.models.files import locate_model
from lorafleet_deployments.models.gguf.header import read_header
from lorafleet_deployments.models.quantized import QuantizedWeight
from lorafleet_deployments.models.stored import read_floats
from tests.gguf_bases import MIXED, make_llama, quantize, write_gguf
from tests.models import CHAT_TEMPLATE, load_base

ONES = quantize(np.ones(32, np.float32), TensorType.F32), TensorType.F32


def test_the_record_comes_from_the_file(locate, llama):
    *tokens, _, _ = llama[0]["tokenizer.ggml.tokens"]
    changes = {
        "tokenizer.ggml.tokens": [*tokens, "<|eom_id|>", "[PAD319]"],
        "tokenizer.ggml.token_type": [3, 3, *[1] * 316, 3, 5],
        "tokenizer.ggml.merges": llama[0]["tokenizer.ggml.merges"][:-2],
        "tokenizer.ggml.eot_token_id": 1,
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    warnings = []
    base, _ = describe_base(
        "tiny", locate(changes, {"output.weight": None}), None, "", warn=warnings.append
    )
    assert (base.model_type, base.quantization, base.is_tied) == ("llama", "gguf", True)
    assert (base.vocab_size, base.num_tokens, base.context_length) == (320, 319, 512)
    assert base.text.stop_token_ids == (0, 1, 318)
    assert (base.text.sampling.temperature, base.text.sampling.top_k) == (0.6, 20)
    assert base.text.chat_template == CHAT_TEMPLATE
    assert base.text.special_tokens == {"eos_token": "<|end|>"}
    assert not warnings


def test_a_float32_setting_is_the_decimal_that_its_author_wrote(locate):
    folder = locate({"llama.attention.layer_norm_rms_epsilon": 1e-5})
    assert json.loads((folder / "config.json").read_text())["rms_norm_eps"] == 1e-5


def test_any_rows_are_the_twin_s(tmp_path, gguf_folders):
    file = write_gguf(tmp_path / "m.gguf", *make_llama(tmp_path / "twin"))
    tensors, random = stored_tensors(locate_model(str(file))[0]), np.random.default_rng(0)
    assert sum(isinstance(each, QuantizedWeight) for each in tensors.values()) == len(MIXED) - 2
    for name, expected in load_base(tmp_path / "twin").state_dict().items():
        rows = slice(*sorted(random.choice(len(expected) + 1, 2, replace=False)))
        np.testing.assert_array_equal(read_floats(tensors[name], rows), expected[rows])


def test_a_16_bit_file_is_not_quantized(tmp_path, gguf_folders):
    model = make_llama(tmp_path / "twin", dict.fromkeys(("proj", "tokens", "head"), "BF16"))
    folder, _ = locate_model(str(write_gguf(tmp_path / "m.gguf", *model)))
    assert describe_base("tiny", folder, None, "")[0].quantization is None


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"general.architecture": "phi3"}, {}, "architecture is 'phi3'"),
        ({"general.type": "adapter"}, {}, "Push it to a base"),
        ({"general.type": "mmproj"}, {}, "no model"),
        ({"llama.block_count": None}, {}, "lacks the setting llama.block_count"),
        ({"llama.block_count": 2**30}, {}, "too few tensors"),
        ({"llama.attention.head_count": [4, 2]}, {}, "llama.attention.head_count"),
        ({"llama.attention.head_count_kv": 3}, {}, "heads"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ({"llama.rope.dimension_count": 32}, {}, "llama.rope.dimension_count"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.attention.sliding_window": 8}, {}, "llama.attention.sliding_window"),
        ({"llama.pooling_type": 1}, {}, "llama.pooling_type"),
        ({"tokenizer.ggml.model": "t5"}, {}, "'t5'"),
        ({"tokenizer.ggml.pre": None}, {}, "splits text as 'default'"),
        ({"tokenizer.ggml.merges": ["a b c"]}, {}, "cannot merge 'a b c'"),
        ({"tokenizer.ggml.eos_token_id": 999}, {}, "999"),
        ({}, {"rope_freqs.weight": (ONES[0][:8], ONES[1])}, "otherwise than Llama 3"),
        ({}, {"blk.1.attn_v.bias": ONES}, "'blk.1.attn_v.bias', which is not read"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({}, {"output.weight": (np.zeros((320, 66), "u1"), TensorType.IQ2_XXS)}, "type IQ2_XXS"),
    ],
)
def test_refusals(locate, settings, tensors, cause):
    with pytest.raises(ConfigurationError, match=r"GGUF file .*tiny\.gguf") as refused:
        describe_base("tiny", locate(settings, tensors), None, "")
    assert cause in str(refused.value)


@pytest.mark.parametrize("kept", [0, 3, 100, 20_000, -100])
def test_a_download_that_was_cut_is_named(write, kept):
    file = write()
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ConfigurationError, match=r"tiny\.gguf is truncated or damaged"):
        locate_model(str(file))


@pytest.mark.slow
def test_a_damaged_header_raises_no_other_error(write):
    file, random = write(), np.random.default_rng(0)
    whole, size = file.read_bytes(), read_header(file).tensors["token_embd.weight"].offset
    for place in [*random.integers(600, size=150), *random.integers(size, size=150)]:
        file.write_bytes(whole[:place] + random.bytes(1) + whole[place + 1 :])
        with suppress(ConfigurationError):
            locate_model(str(file))
