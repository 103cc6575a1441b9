import hashlib
import json
import shutil

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer, MixtralConfig, MixtralForCausalLM

from adapter_store.base_model import describe
from adapter_store.records import Module
from lorafleet.errors import ConfigurationError
from tests.models import CHAT_TEMPLATE, CONTEXT_LENGTH, VOCAB_SIZE, make_base, make_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    return make_base(tmp_path / "base")


def test_the_record(folder):
    base, tokenizer_json = describe("tiny", folder, "abc", "weights")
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


def test_a_copy_has_the_same_record(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert describe("tiny", copy, None, "weights") == describe("tiny", folder, None, "weights")


def test_stop_tokens_come_from_all_three_places(tmp_path):
    make_base(tmp_path, eos_token_id=5)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 7]}))
    assert describe("tiny", tmp_path, None, "weights")[0].text.stop_token_ids == (0, 5, 7, 9)


def test_the_tokenizer_neither_pads_nor_truncates(folder):
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=4)
    saved.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer.from_str(describe("tiny", folder, None, "weights")[1].decode())
    for text in ["a", "a good deal longer than four tokens"]:
        assert tokenizer.encode(text).ids == AutoTokenizer.from_pretrained(folder).encode(text)


def test_experts(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    MixtralForCausalLM(MixtralConfig(vocab_size=VOCAB_SIZE, **sizes)).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    experts = describe("moe", tmp_path, None, "weights")[0].modules[
        "model.layers.0.mlp.experts.down_proj"
    ]
    assert experts == Module(kind="experts", shape=(8, 32, 48))


@pytest.mark.parametrize("model_type", ["vit", "home-made"])
def test_what_is_no_causal_language_model(folder, model_type):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ConfigurationError, match="causal language model"):
        describe("tiny", folder, None, "weights")
