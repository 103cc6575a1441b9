"""A trainer's copy of the base's tokenizer passes, and one that would answer otherwise does not."""

import shutil

import numpy as np
import pytest
from tokenizers import normalizers, processors
from transformers import AutoTokenizer

from adapter_store.base_files import locate
from tests.models import CHAT_TEMPLATE, make_tokenizer

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def smollm2(make_reader):
    return make_reader(SMOLLM2, locate(SMOLLM2)[0])


@pytest.fixture
def for_smollm2(saved):
    path = "base_model.model.model.layers.0.self_attn.q_proj"
    a = np.ones((8, 576), np.float32)
    saved.change_tensors(lambda _: {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": a.T})
    saved.set(base_model_name_or_path=SMOLLM2)
    return saved.folder


def test_a_trainers_copy_of_a_real_tokenizer(smollm2, for_smollm2):
    tokenizer = AutoTokenizer.from_pretrained(smollm2.base_folder)
    tokenizer.pad_token = tokenizer.unk_token
    tokenizer("Training leaves these set.", padding="max_length", truncation=True, max_length=16)
    tokenizer.save_pretrained(for_smollm2)
    reading = smollm2.read(for_smollm2)
    assert reading.warnings == ()
    assert {"tokenizer.json", "chat_template.jinja"} <= set(reading.files)


def test_the_publishers_own_files_from_an_older_transformers(smollm2, for_smollm2):
    for path in smollm2.base_folder.glob("*.json"):
        shutil.copy(path, for_smollm2)
    assert "special_tokens_map.json" in smollm2.read(for_smollm2).files


def test_a_template_saved_on_windows(reader, saved):
    text = (CHAT_TEMPLATE + "\n").replace("\n", "\r\n")
    (saved.folder / "chat_template.jinja").write_bytes(text.encode("utf-8-sig"))
    assert "chat_template.jinja" in reader.read(saved.folder).files


def add_token(tokenizer):
    tokenizer.add_tokens(["<tool>"])


def change_template(tokenizer):
    tokenizer.chat_template = "Be brief. " + CHAT_TEMPLATE


def change_eos(tokenizer):
    tokenizer.eos_token = "<|start|>"


def lower_case(tokenizer):
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()


def prepend_start(tokenizer):
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", 1)]
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (add_token, "adds the token '<tool>'"),
        (change_template, "its own chat template"),
        (change_eos, "its own stop tokens"),
        (lower_case, "splits text differently"),
        (prepend_start, "other special tokens around a prompt"),
    ],
)
def test_a_changed_tokenizer(reader, saved, change, cause):
    tokenizer = make_tokenizer()
    change(tokenizer)
    tokenizer.save_pretrained(saved.folder)
    assert cause in reader.refusal(saved.folder)


def test_another_vocabulary(reader, saved):
    make_tokenizer().train_new_from_iterator(["other text"], 300).save_pretrained(saved.folder)
    assert "another vocabulary" in reader.refusal(saved.folder)


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("generation_config.json", {"eos_token_id": [0, 7]}, "eos_token_id is [0, 7]"),
        ("added_tokens.json", {"<tool>": 320}, "adds the token '<tool>'"),
        ("special_tokens_map.json", {"eos_token": {"content": "a"}}, "eos_token is 'a'"),
        ("tokenizer_config.json", {"chat_template": "Hi"}, "its own chat template"),
        ("tokenizer_config.json", {"added_tokens_decoder": [1]}, "malformed"),
        ("tokenizer.json", {"model": 1}, "tokenizer.json is damaged"),
        ("tokenizer.model", {}, "cannot be checked"),
    ],
)
def test_changed_settings(reader, saved, file, settings, cause):
    saved.set(file, **settings)
    assert cause in reader.refusal(saved.folder)


def test_a_template_above_a_named_adapter_counts(reader, saved, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("Hi")
    assert "its own chat template" in reader.refusal(saved.folder.parent)
