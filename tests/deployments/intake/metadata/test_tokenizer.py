"""An adapter's tokenizer gives the ids that transformers gives, unless it means the base's."""

import io
import json
import shutil
import subprocess
import sys

import pytest
import sentencepiece
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer

from lorafleet_deployments.intake.export import peft as exported
from lorafleet_deployments.intake.metadata.text_format import AdapterText
from tests.deployments.intake.metadata.conftest import NAMED, PROMPT, against, amend
from tests.models import CHAT_TEMPLATE, VOCAB_SIZE, make_base, make_family_base, make_tokenizer

pytestmark = pytest.mark.slow


def test_a_trainers_copy_of_a_real_tokenizer_is_settled_without_transformers(published, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(published.folder)
    tokenizer.pad_token = tokenizer.unk_token
    tokenizer("Training leaves these set.", padding="max_length", truncation=True, max_length=16)
    tokenizer.save_pretrained(tmp_path)
    script = """
import pathlib, sys
sys.modules["transformers"] = None
from lorafleet_deployments.intake.metadata.text_format import AdapterText, read_text_format
from lorafleet_deployments.intake.metadata.trainer_args import TrainerArgs
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_store.records import Base, Defaults
folder, tokenizer = map(pathlib.Path, sys.argv[1:])
base = Base.model_validate_json(sys.stdin.read())
upload, root = UploadedFiles(folder), pathlib.PurePosixPath()
assert read_text_format(upload, root, base, tokenizer, TrainerArgs(), Defaults()) == AdapterText()
"""
    command = [sys.executable, "-c", script, tmp_path, published.tokenizer]
    subprocess.run(command, input=published.base.model_dump_json(), text=True, check=True)


def test_the_publishers_own_files_from_an_older_transformers(published, tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("adapter"), "a:\n\n  1. x"
    for path in published.folder.glob("*.json"):
        shutil.copy(path, folder)
    own = published.read(folder)
    served = own.tokenizer or published.tokenizer.read_bytes()
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert Tokenizer.from_buffer(served).encode(text).ids == expected
    assert published.upload.warnings == []
    as_published = against(published.folder, tmp_path_factory.mktemp("blobs"), "file")
    assert as_published.read(folder) == AdapterText()
    if own.format:  # its pull must have the same digest, or the two could not be mixed
        (file := folder / "served").write_bytes(served)
        pulled = tmp_path_factory.mktemp("pulled")
        exported.write_text_files(own.format, published.base.text, file, pulled)
        assert published.read(pulled) == own


def test_the_file_stands_though_its_class_would_rebuild_it(tiny, tmp_path):
    tokenizer = make_tokenizer()
    lower_case(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    end = dict.fromkeys(["bos_token", "unk_token"], "<|end|>")
    amend(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", **end)
    amend(tmp_path / "added_tokens.json", **{"<tool>": VOCAB_SIZE})
    add_token(tokenizer)
    served = Tokenizer.from_buffer(tiny.read(tmp_path).tokenizer).encode(PROMPT).ids
    assert served == tokenizer.encode(PROMPT)
    assert served != AutoTokenizer.from_pretrained(tmp_path).encode(PROMPT)


def test_settings_that_change_no_prompt_leave_it_the_bases(tiny, tmp_path):
    tokenizer = make_tokenizer()
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, trim_offsets=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([splitter])
    tokenizer.backend_tokenizer.model.dropout = 0.5
    tokenizer.save_pretrained(tmp_path)
    assert tiny.read(tmp_path) == AdapterText()


@pytest.mark.parametrize("add_bos_token", [False, True])
def test_add_eos_token_is_for_training(tiny, tmp_path, add_bos_token):
    tokenizer = make_tokenizer()
    tokenizer.bos_token = "<|start|>"
    tokenizer.add_bos_token = add_bos_token
    expected = tokenizer.encode(PROMPT)
    tokenizer.add_eos_token = True
    tokenizer.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).encode(PROMPT) == [*expected, 0]
    own = tiny.read(tmp_path)
    served = Tokenizer.from_buffer(own.tokenizer or tiny.tokenizer.read_bytes())
    assert served.encode(PROMPT).ids == expected
    assert (own == AdapterText()) is not add_bos_token
    assert "add_eos_token" in tiny.upload.warnings[0]


def test_a_base_that_ends_its_prompts_so_by_design(tmp_path):
    base, own, tokenizer = make_base(tmp_path / "base"), tmp_path / "own", make_tokenizer()
    tokenizer.add_eos_token = True
    tokenizer.save_pretrained(base)
    add_token(tokenizer)
    tokenizer.save_pretrained(own)
    served = Tokenizer.from_buffer(against(base, tmp_path).read(own).tokenizer)
    assert served.encode(PROMPT).ids == tokenizer.encode(PROMPT)
    assert served.encode(PROMPT).ids[-1] == tokenizer.eos_token_id


def add_token(tokenizer):
    tokenizer.add_tokens(["<tool>"])


def new_eos(tokenizer):
    tokenizer.add_special_tokens({"eos_token": "<tool>"})


def lower_case(tokenizer):
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()


def prepend_start(tokenizer):
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", 1)]
    )


def change_template(tokenizer):
    tokenizer.chat_template = "Sois brève. " + CHAT_TEMPLATE


def name_templates(tokenizer):
    tokenizer.chat_template = {"rag": "Documents", "default": "Be brief. " + CHAT_TEMPLATE}


def change_eos(tokenizer):
    tokenizer.eos_token = "<|start|>"


def print_pad(tokenizer):
    tokenizer.pad_token = "<|start|>"
    tokenizer.chat_template = "{{ pad_token }}" + CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("change", "is_own_tokenizer", "stops"),
    [
        (add_token, True, (0,)),
        (new_eos, True, (0, VOCAB_SIZE)),
        (lower_case, True, (0,)),
        (prepend_start, True, (0,)),
        (change_template, False, (0,)),
        (name_templates, False, (0,)),
        (change_eos, False, (0, 1)),
        (print_pad, False, (0,)),
    ],
)
def test_a_changed_tokenizer(
    tiny, agrees_with_transformers, tmp_path, change, is_own_tokenizer, stops
):
    tokenizer = make_tokenizer()
    change(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    own = tiny.read(tmp_path)
    agrees_with_transformers(own, tmp_path)
    assert (own.tokenizer is not None, own.format.stop_token_ids) == (is_own_tokenizer, stops)
    assert tiny.upload.warnings == []


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("added_tokens.json", {"<tool>": VOCAB_SIZE}),
        ("tokenizer_config.json", {"added_tokens_decoder": {VOCAB_SIZE: {"content": "<tool>"}}}),
        ("tokenizer_config.json", {"additional_special_tokens": ["<tool>"]}),
        ("tokenizer_config.json", {"chat_template": NAMED}),
        ("special_tokens_map.json", {"eos_token": {"content": "<|start|>"}}),
        ("special_tokens_map.json", {"eos_token": "a"}),
    ],
)
def test_a_change_in_one_file(tiny, agrees_with_transformers, tmp_path, file, settings):
    whole, alone = tmp_path / "whole", tmp_path / "alone"
    make_tokenizer().save_pretrained(whole, save_jinja_files=False)
    alone.mkdir()
    for folder in (whole, alone):
        amend(folder / file, **settings)
    own = tiny.read(whole)
    agrees_with_transformers(own, whole)
    assert tiny.read(alone) == own


def test_a_vocabulary_with_merges(tiny, agrees_with_transformers, tmp_path):
    make_tokenizer().backend_tokenizer.model.save(str(tmp_path))
    assert "do not say how text is split" in tiny.refusal(tmp_path)
    end = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|end|>")
    config = tmp_path / "tokenizer_config.json"
    amend(config, tokenizer_class="GPT2Tokenizer", chat_template=CHAT_TEMPLATE, **end)
    amend(config, additional_special_tokens=["<|start|>"])
    assert tiny.read(tmp_path) == AdapterText()
    amend(config, add_prefix_space=True)
    agrees_with_transformers(tiny.read(tmp_path), tmp_path)
    (tmp_path / "merges.txt").unlink()
    assert "go together" in tiny.refusal(tmp_path)


def test_a_sentencepiece_model_alone(tiny, agrees_with_transformers, tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROMPT, "some other words to learn pieces from"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    config = tmp_path / "tokenizer_config.json"
    amend(config, tokenizer_class="LlamaTokenizer", add_bos_token=True, chat_template=CHAT_TEMPLATE)
    own = tiny.read(tmp_path)
    agrees_with_transformers(own, tmp_path)
    assert own.format.stop_token_ids == (2,)  # the base's 0 is <unk> here
    assert "of the base's ids to other tokens" in tiny.upload.warnings[0]


def test_a_family_whose_files_name_the_wrong_class_splits_as_its_base(tmp_path):
    base = make_family_base(tmp_path / "base", "phi3")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Prepend("▁")
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(["Hello"], trainer)
    settings = json.dumps({"tokenizer_class": "LlamaTokenizer", "legacy": False})
    for folder in (base, own := tmp_path / "own"):
        folder.mkdir(exist_ok=True)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(settings)
        tokenizer.add_special_tokens(["[PAD]"])
    served = Tokenizer.from_buffer(against(base, tmp_path).read(own).tokenizer)
    assert served.encode("<s>Hello").ids == AutoTokenizer.from_pretrained(base).encode("<s>Hello")


def test_settings_cannot_name_a_file_to_open(tiny, tmp_path):
    folder, elsewhere = tmp_path / "adapter", tmp_path / "elsewhere"
    tokenizer = make_tokenizer()
    lower_case(tokenizer)
    tokenizer.save_pretrained(folder)
    expected = tiny.read(folder)
    add_token(tokenizer)
    tokenizer.save_pretrained(elsewhere)
    other = (elsewhere / "tokenizer.json").rename(elsewhere / "tokenizer.4.0.json")
    amend(folder / "tokenizer_config.json", fast_tokenizer_files=[str(other)])
    assert tiny.read(folder) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "AutoModel"},
        {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}},
    ],
)
def test_a_class_that_is_code(tiny, tmp_path, settings):
    tokenizer = make_tokenizer()
    lower_case(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    amend(tmp_path / "tokenizer_config.json", **settings)
    assert "needs Python code" in tiny.refusal(tmp_path)


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("decoder", decoders.Replace(Regex("(a+)+b"), ""), "Replace step"),
        ("normalizer", normalizers.Sequence([normalizers.Replace("e", "e" * 999)] * 4), "costly"),
    ],
)
def test_a_costly_tokenizer(tiny, tmp_path, part, value, cause):
    tokenizer = make_tokenizer()
    setattr(tokenizer.backend_tokenizer, part, value)
    tokenizer.save_pretrained(tmp_path)
    assert cause in tiny.refusal(tmp_path)
