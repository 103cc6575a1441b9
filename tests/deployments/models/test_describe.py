import hashlib
import json
import shutil

import pytest
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer, MixtralConfig, MixtralForCausalLM

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.models.describe import describe_base
from lorafleet_store.records import Base, Module
from tests.models import (
    CHAT_TEMPLATE,
    CONTEXT_LENGTH,
    VOCAB_SIZE,
    make_base,
    make_family_base,
    make_tokenizer,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    return make_base(tmp_path / "base")


def test_the_record(folder):
    base, tokenizer_json = describe_base("tiny", folder, "abc", "weights")
    assert (base.id, base.commit, base.architecture) == ("tiny", "abc", "LlamaForCausalLM")
    assert (base.context_length, base.vocab_size) == (CONTEXT_LENGTH, VOCAB_SIZE)
    assert len(base.modules) == 2 * (7 + 2) + 3
    assert base.modules["model.layers.1.self_attn.k_proj"] == Module(kind="linear", shape=(64, 128))
    assert base.modules["model.embed_tokens"] == Module(kind="embedding", shape=(VOCAB_SIZE, 128))
    assert base.modules["lm_head"] == Module(kind="head", shape=(VOCAB_SIZE, 128))
    assert base.modules["model.norm"] == Module(kind="norm", shape=(128,))
    assert base.text.tokenizer == hashlib.sha256(tokenizer_json).hexdigest()
    assert base.text.chat_template == CHAT_TEMPLATE
    assert base.text.special_tokens == {"eos_token": "<|end|>"}


@pytest.mark.parametrize("family", ["mistral3", "qwen2_5_vl", "qwen3_vl"])
def test_a_multimodal_model_with_no_text_only_form_is_a_base(family, tmp_path):
    base, _ = describe_base("tiny", make_family_base(tmp_path, family), None, "weights")
    linear = [path for path, module in base.modules.items() if module.kind == "linear"]
    assert len(linear) == 2 * 7  # none of the vision tower's
    assert all(path.startswith("model.language_model.layers.") for path in linear)


def test_a_copy_has_the_same_record(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert describe_base("tiny", copy, None, "weights") == describe_base(
        "tiny", folder, None, "weights"
    )


def test_stop_tokens_come_from_all_three_places(tmp_path):
    make_base(tmp_path, eos_token_id=5)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 7]}))
    assert describe_base("tiny", tmp_path, None, "weights")[0].text.stop_token_ids == (0, 5, 7, 9)


def test_it_stops_where_its_template_ends_a_turn(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}<|start|>\n")
    assert describe_base("tiny", folder, None, "weights")[0].text.stop_token_ids == (0, 1)


@pytest.mark.parametrize(
    ("settings", "sampling", "said"),
    [
        ({}, {}, []),
        ({"top_k": 20, "max_new_tokens": 9}, {"top_k": 20, "max_tokens": 9}, []),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}, []),
        ({"top_p": 7, "top_k": [], "min_p": 0.1}, {"min_p": 0.1}, ["top_k is []", "top_p is 7"]),
        ({"num_beams": 2}, {}, ["sets num_beams"]),
    ],
)
def test_its_sampling_defaults(folder, settings, sampling, said):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    warnings = []
    base, _ = describe_base("tiny", folder, None, "weights", warn=warnings.append)
    assert Base.model_validate_json(base.model_dump_json()).text.sampling.given() == sampling
    assert all(part in warning for part, warning in zip(said, warnings, strict=True))


def test_the_operator_chooses_where_transformers_rebuilds_the_file(folder):
    assert (
        describe_base("a", folder, None, "", "file")[1] == describe_base("a", folder, None, "")[1]
    )
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.normalizer = normalizers.Lowercase()
    saved.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "GPT2Tokenizer", "chat_template": CHAT_TEMPLATE}
    settings |= dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|end|>")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    warnings, found = [], {}
    for choice in ("transformers", "file"):
        _, tokenizer_json = describe_base("a", folder, None, "", choice, warnings.append)
        found[choice] = Tokenizer.from_buffer(tokenizer_json).encode("Hi").ids
    assert found["file"] == saved.encode("Hi").ids != found["transformers"]
    assert found["transformers"] == AutoTokenizer.from_pretrained(folder).encode("Hi")
    (warning,) = warnings
    assert "another normalizer, so that 'In 2048, 3.14' gets other ids" in warning


def test_the_tokenizer_neither_pads_nor_truncates(folder):
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=4)
    saved.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer.from_str(describe_base("tiny", folder, None, "weights")[1].decode())
    for text in ["a", "a good deal longer than four tokens"]:
        assert tokenizer.encode(text).ids == AutoTokenizer.from_pretrained(folder).encode(text)


def test_experts(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    MixtralForCausalLM(MixtralConfig(vocab_size=VOCAB_SIZE, **sizes)).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    experts = describe_base("moe", tmp_path, None, "weights")[0].modules[
        "model.layers.0.mlp.experts.down_proj"
    ]
    assert experts == Module(kind="experts", shape=(8, 32, 48))


@pytest.mark.parametrize("model_type", ["vit", "home-made"])
def test_what_is_no_causal_language_model(folder, model_type):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ConfigurationError, match="causal language model"):
        describe_base("tiny", folder, None, "weights")
