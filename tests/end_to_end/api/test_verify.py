"""`lorafleet verify` passes a fleet that is right, and fails one for each way of being wrong."""

import json
import shutil

import pytest
from tokenizers import pre_tokenizers, processors

import lorafleet
from lorafleet_cluster.commands import verify
from tests import models
from tests.deployments.intake.readers.peft.tinker_cases import download
from tests.deployments.intake.readers.peft.training import change_config, resize, train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

PROMPTS = ["The sea is"]
SWIFTS = {"swift_version": "3.9.0", "template": "default", "system": "Be a pirate."}
THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>{{ mood }}<think>\n{% endif %}"
)


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.fixture(scope="module")
def peculiar(base, tmp_path_factory):
    """It meets each rule by which the fleet departs from plain transformers."""
    folder, tokenizer = tmp_path_factory.mktemp("peculiar"), models.make_tokenizer()
    tokenizer.add_tokens(["<|turn|>", "<yes>", "</think>"], special_tokens=True)
    backend = tokenizer.backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.post_processor = processors.TemplateProcessing(
        "<|start|> $A <|end|>", special_tokens=[("<|end|>", 0), ("<|start|>", 1)]
    )
    tokenizer.chat_template = THINKING
    train(base, folder, resize(len(tokenizer)))
    tokenizer.save_pretrained(folder)
    sampling = {"do_sample": True, "temperature": 0.6, "repetition_penalty": 1.8}
    write(folder, {"args.json": SWIFTS, "generation_config.json": sampling})
    return folder


@pytest.mark.parametrize(
    "defaults",
    [
        None,
        lorafleet.Defaults(
            repetition_penalty=0.7, chat_template_kwargs={"mood": "calm"}, system_prompt="Be calm."
        ),
    ],
    ids=["by its files", "by its push"],
)
def test_it_passes_where_the_fleet_departs_on_purpose(client, base, peculiar, defaults):
    client.model("peculiar").push(peculiar, defaults=defaults)
    verdict = verify.verify(client, "peculiar", str(base), PROMPTS, peculiar if defaults else None)
    assert verdict.is_exact, verdict
    assert "2 texts, 2 chats and 5 forced tokens" in str(verdict)


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"chat_template.jinja": "{{ messages[-1].content }}"}, "prompt ids"),
        ({"args.json": SWIFTS}, "prompt ids"),
        ({"generation_config.json": {"repetition_penalty": 0.5}}, "text"),
        ({"tokenizer_config.json": {"extra_special_tokens": ["Q"]}}, "text"),
        ({"generation_config.json": {"eos_token_id": 1}}, "stop"),
    ],
    ids=["template", "system prompt", "penalty", "decoding", "stop token"],
)
def test_it_fails_if_the_record_lacks_what_the_files_say(client, base, tmp_path, files, kind):
    write(tmp_path, files)
    verdict = verify.verify(client, "support", str(base), PROMPTS, tmp_path)
    assert not verdict.is_exact
    assert str(verdict).splitlines()[0].endswith(f"NOT match PEFT and transformers: other {kind}.")


def test_it_names_the_base_the_precision_and_another_base(client, base, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    change_config(folder, base_model_name_or_path="unsloth/tiny-bnb-4bit")
    version = client.model("elsewhere").push(folder, accept="other-base")
    verdict = verify.verify(client, "elsewhere", str(base), PROMPTS)
    assert verdict.is_exact, verdict
    assert f"on tiny, as read from {base}, in float32. The fleet ran it in float32." in str(verdict)
    assert "bnb-4bit" in version.other_base
    assert f"trained on another base ({version.other_base})" in str(verdict)


def test_a_push_from_memory_is_checked_by_its_export(client, base, tmp_path):
    client.model("remembered").push(train(base, tmp_path))
    verdict = verify.verify(client, "remembered", str(base), PROMPTS)
    assert verdict.is_exact, verdict
    assert "intake itself is not checked" in str(verdict)


def test_it_does_not_trust_peft_with_tensors_that_it_ignores(client, base, tmp_path):
    download()(base, tmp_path / "adapter")
    client.model("tinkered").push(tmp_path / "adapter")
    verdict = verify.verify(client, "tinkered", str(base), PROMPTS)
    assert verdict.is_exact, verdict
    assert "intake itself is not checked" in str(verdict)
