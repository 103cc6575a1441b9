"""A version's sampling defaults, system prompt and variables, from its files and from its push."""

import json
from dataclasses import replace

import pytest
from transformers import GenerationConfig

from lorafleet_deployments.intake.export import peft as exported
from lorafleet_deployments.intake.metadata.text_format import AdapterText
from lorafleet_store.records import MAX_DEFAULT_BYTES, SamplingDefaults
from tests.deployments.intake.metadata.conftest import amend
from tests.models import CHAT_TEMPLATE, CONTEXT_LENGTH, make_tokenizer

pytestmark = pytest.mark.slow

WARM = {"do_sample": True, "temperature": 0.6, "top_k": 20, "max_new_tokens": 9}
NEUTRAL = {"temperature": 1, "top_k": 0, "max_tokens": CONTEXT_LENGTH}
SECRET = "not-to-be-kept"
SWIFT = {"swift_version": "4.6.0", "template": "qwen3", "system": None, "hub_token": SECRET}
THINKS = "{% if enable_thinking %}Think.{% endif %}" + CHAT_TEMPLATE


@pytest.fixture
def warm(tiny):
    """A base whose own generation_config.json is WARM."""
    sampling = SamplingDefaults(temperature=0.6, top_k=20, max_tokens=9)
    text = tiny.base.text.model_copy(update={"sampling": sampling})
    return replace(tiny, base=tiny.base.model_copy(update={"text": text}))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (WARM | {"top_p": 0.9}, {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "max_tokens": 9}),
        ({"do_sample": True, "min_p": 0.1}, NEUTRAL | {"min_p": 0.1}),
        ({"repetition_penalty": 1.1}, NEUTRAL | {"repetition_penalty": 1.1}),
        ({"do_sample": False}, NEUTRAL | {"temperature": 0}),
    ],
)
def test_its_generation_config_replaces_the_bases(warm, tmp_path, settings, expected):
    GenerationConfig(**settings).save_pretrained(tmp_path)
    assert warm.read(tmp_path).format.sampling.given() == expected
    assert warm.upload.warnings == []


def test_no_file_or_a_copy_leaves_the_bases(warm, tmp_path):
    assert warm.read(tmp_path) == AdapterText()
    GenerationConfig(**WARM, top_p=1.0).save_pretrained(tmp_path)
    assert warm.read(tmp_path) == AdapterText()
    assert warm.read(tmp_path, sampling={"top_k": 20}).format.sampling.given() == {"top_k": 20}


@pytest.mark.parametrize(("settings", "temperature"), [({}, 0), ({"do_sample": True}, 1)])
def test_a_greedy_base_stays_so_unless_its_file_samples(tiny, tmp_path, settings, temperature):
    text = tiny.base.text.model_copy(update={"sampling": SamplingDefaults(temperature=0)})
    greedy = replace(tiny, base=tiny.base.model_copy(update={"text": text}))
    amend(tmp_path / "generation_config.json", max_new_tokens=5, **settings)
    assert greedy.read(tmp_path).format.sampling.temperature == temperature


def test_a_record_without_defaults_is_stored_as_it_always_was(warm, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("Hi")
    stored = json.loads(warm.read(tmp_path).format.model_dump_json())
    assert list(stored) == ["tokenizer", "chat_template", "special_tokens", "stop_token_ids"]


def test_the_push_goes_over_its_files(tiny, tmp_path):
    amend(tmp_path / "args.json", **SWIFT | {"system": "Sois brève."})
    assert tiny.read(tmp_path).format.system_prompt == "Sois brève."
    assert tiny.read(tmp_path, system_prompt="") == AdapterText()
    amend(tmp_path / "generation_config.json", temperature=0.6, top_k=20)
    text = tiny.read(tmp_path, system_prompt="Shout.", sampling={"temperature": 0}).format
    assert text.system_prompt == "Shout."
    assert text.sampling.given() == {"temperature": 0, "top_k": 20}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("args.json", json.dumps(SWIFT | {"system": "Hi", "enable_thinking": False})),
        (
            "training_args.yaml",
            "default_system: Hi\nenable_thinking: false\nfinetuning_type: lora\n"
            f"swanlab_api_key: {SECRET}\ntemplate: qwen3\n",
        ),
    ],
)
def test_a_trainers_arguments_are_applied_and_not_stored(tiny, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert tiny.read(tmp_path, "checkpoint-5").format.template_variables == {}
    assert tiny.upload.used == set()
    (tmp_path / "chat_template.jinja").write_text(THINKS)
    text = tiny.read(tmp_path).format
    assert (text.system_prompt, text.template_variables) == ("Hi", {"enable_thinking": False})
    (warning,) = tiny.upload.warnings
    assert "its own template 'qwen3'" in warning


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("args.json", {"system": "Linux", "template": "mine"}, None),
        ("args.json", ["--lr", "1"], None),
        ("args.json", SWIFT | {"template_backend": "jinja"}, None),
        ("args.json", SWIFT | {"use_chat_template": False}, "text prompts"),
        ("args.json", SWIFT | {"response_prefix": "<think>"}, "response_prefix"),
        ("training_args.yaml", "finetuning_type: lora\nrope_scaling: yarn", "sets rope_scaling"),
        ("args.json", json.dumps(SWIFT)[:-1], "could not be read"),
        ("training_args.yaml", f"key: [{SECRET}", "could not be read"),
        ("training_args.yaml", "key: !!python/name:os.getcwd", "could not be read"),
        ("Modelfile", 'SYSTEM "Hi"', "Modelfile is not applied"),
    ],
)
def test_what_is_not_applied(tiny, tmp_path, name, content, said):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    assert tiny.read(tmp_path) == AdapterText()
    assert said in tiny.upload.warnings[-1] if said else tiny.upload.warnings == []
    assert SECRET not in str(tiny.upload.warnings)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("args.json", SWIFT | {"quant_method": "bnb"}, "quant_method is 'bnb'"),
        ("training_args.yaml", {"finetuning_type": "lora", "quantization_bit": 4}, "_bit is 4"),
    ],
)
def test_a_base_that_the_trainer_quantized_is_another(reader, saved, name, settings, cause):
    saved.set(name, **settings)
    assert cause in (refusal := reader.refusal(saved.folder))
    assert "--accept other-base" in refusal


def test_the_tokens_that_ms_swift_adds_need_a_tokenizer(tiny, tmp_path):
    amend(tmp_path / "args.json", **SWIFT, new_special_tokens=["<yes>"])
    assert "lists '<yes>' in new_special_tokens" in tiny.refusal(tmp_path)
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<yes>"]})
    tokenizer.save_pretrained(tmp_path)
    assert list(tiny.read(tmp_path).new_tokens.values()) == ["<yes>"]


@pytest.mark.parametrize(
    ("template", "defaults", "cause"),
    [
        (
            "Hi",
            {"system_prompt": "é" * (MAX_DEFAULT_BYTES // 2 + 1)},
            "system prompt has 65,538 bytes",
        ),
        (
            "Hi",
            {"template_variables": {"a": "a" * MAX_DEFAULT_BYTES}},
            "variables has 65,544 bytes",
        ),
        ("{{ 1 + (n or 0) }}", {"template_variables": {"n": "1"}}, "With these variables"),
        (
            "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}",
            {"system_prompt": "Hi"},
            "With the system prompt, the chat template gave the error 'No system'",
        ),
    ],
)
def test_defaults_that_cannot_be_served(tiny, tmp_path, template, defaults, cause):
    (tmp_path / "chat_template.jinja").write_text(template)
    assert cause in tiny.refusal(tmp_path, **defaults)


def test_defaults_that_the_template_ignores(tiny, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    tiny.read(tmp_path, system_prompt="Hi", template_variables={"tone": "dry"})
    assert tiny.upload.warnings == [
        "The chat template never reads the variables ['tone'].",
        "The chat template leaves the system prompt out.",
    ]


@pytest.mark.parametrize(
    ("defaults", "in_transformers"),
    [
        ({"system_prompt": "Sois brève.", "template_variables": {"enable_thinking": None}}, WARM),
        ({"sampling": {"temperature": 0}}, {"do_sample": False, "max_new_tokens": 9}),
        ({"sampling": {"temperature": 0.6}}, WARM),
        ({"sampling": {"top_k": -1, "min_p": 0.1}}, WARM | {"top_k": 0, "min_p": 0.1}),
    ],
)
def test_a_pull_gives_them_back(warm, tmp_path, defaults, in_transformers):
    text = warm.read(tmp_path, **defaults).format
    exported.write_text_files(text, warm.base.text, warm.tokenizer, tmp_path)
    assert in_transformers.items() <= GenerationConfig.from_pretrained(tmp_path).to_dict().items()
    assert warm.read(tmp_path).format == text
