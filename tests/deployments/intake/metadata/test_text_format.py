"""Templates and stop tokens, where their files are found, and text files that are bad."""

import json

import pytest

from lorafleet_deployments.intake.metadata.text_format import AdapterText
from lorafleet_deployments.text.sandbox import MAX_TEMPLATE_BYTES
from lorafleet_deployments.text.sandbox_worker import compile_template
from tests.deployments.intake.metadata.conftest import CHAT, NAMED, amend
from tests.models import VOCAB_SIZE, make_tokenizer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_copy_saved_on_windows(tiny, tmp_path, encoding):
    make_tokenizer().save_pretrained(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes((path.read_text() + "\n").replace("\n", "\r\n").encode(encoding))
    assert tiny.read(tmp_path) == AdapterText()
    assert {file.name for file in tiny.upload.used} == {path.name for path in tmp_path.iterdir()}


def test_a_new_token_needs_a_row(tiny, tmp_path):
    amend(tmp_path / "added_tokens.json", **{"<tool>": VOCAB_SIZE})
    tiny.read(tmp_path).check_vocabulary(VOCAB_SIZE + 1)
    assert "adds the token '<tool>' as id 320" in tiny.refusal(tmp_path)


def test_the_generation_config_adds_stops(tiny, tmp_path):
    config = tmp_path / "generation_config.json"
    amend(config, eos_token_id=0, top_p=1.0, num_beams=4, stop_strings=["END"])
    assert tiny.read(tmp_path) == AdapterText()
    assert "sets num_beams, stop_strings, which" in tiny.upload.warnings[0]
    amend(config, eos_token_id=[9, 7])
    assert tiny.read(tmp_path).format.stop_token_ids == (0, 7, 9)


@pytest.mark.parametrize(
    ("ending", "stops"),
    [
        ("<|turn|>\n", ["<|turn|>"]),
        ("\n<|turn|>\n<|start|>assistant\n", ["<|turn|>"]),
        ("</label>", ["</label>"]),
        ("</label><|turn|>", ["<|turn|>"]),
        ("<|turn|><|end|>", []),
        ("{% if add_generation_prompt %}<|turn|>{% else %}<|end|>{% endif %}", []),
        ("\n\n", []),
    ],
)
def test_it_stops_where_its_template_ends_a_turn(tiny, tmp_path, ending, stops):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["</label>", "\n\n"])
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}" + ending + "{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    expected = (tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(stops))
    assert tiny.read(tmp_path).format.stop_token_ids == expected
    assert tiny.upload.warnings == []


def test_the_end_of_a_turn_when_it_brings_only_a_template(tiny, tmp_path):
    template = tmp_path / "chat_template.jinja"
    insist = "{% if messages[0].role != 'system' %}{{ raise_exception('No') }}{% endif %}"
    template.write_text(insist + "{{ messages[-1].content }}<|start|>")
    assert tiny.read(tmp_path).format.stop_token_ids == (0, 1)
    template.write_text("{{ messages[-1].content }}\n### End")
    assert tiny.read(tmp_path).format.stop_token_ids == (0,)
    assert "ends an answer with '### End'" in tiny.upload.warnings[0]


@pytest.mark.parametrize("in_own_files", [True, False])
def test_a_chat_with_tools_gets_the_template_for_them(tiny, tmp_path, in_own_files):
    tokenizer = make_tokenizer()
    macro = "{% macro name(tool) %}{{ tool.name }}{% endmacro %}"
    for_tools = "\n " + macro + "{{ name(tools[0]) }}\n  "
    tokenizer.chat_template = {"default": "  {% if 1 %}Hi{% endif %}\n\n", "tool_use": for_tools}
    tokenizer.save_pretrained(tmp_path, save_jinja_files=in_own_files)
    template = tiny.read(tmp_path).format.chat_template
    assert tiny.upload.warnings == []
    for tools in (None, [{"name": "add"}]):
        expected = tokenizer.apply_chat_template(CHAT, tools=tools, tokenize=False)
        assert compile_template(template).render(messages=CHAT, tools=tools) == expected


def test_verls_tokenizer_is_in_the_folder_beside_the_adapters(tiny, tmp_path):
    (tmp_path / "huggingface").mkdir()
    (tmp_path / "huggingface/chat_template.jinja").write_text("Hi")
    assert tiny.read(tmp_path, "lora_adapter").format.chat_template == "Hi"


def test_files_above_a_named_adapter_count(tiny, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("Hi")
    (tmp_path / "named").mkdir()
    amend(tmp_path / "named" / "generation_config.json", eos_token_id=7)
    text = tiny.read(tmp_path, "named").format
    assert (text.chat_template, text.stop_token_ids) == ("Hi", (0, 7))
    assert tiny.upload.warnings == ["Taken from a folder above the adapter's: chat_template.jinja."]


def test_a_template_may_refuse_some_chats(tiny, tmp_path):
    template = "{{ raise_exception('Begin with a system message') }}"
    (tmp_path / "chat_template.jinja").write_text(template)
    assert tiny.read(tmp_path).format.chat_template == template


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("chat_template.jinja", b"{% for m in messages %}", "does not compile"),
        ("chat_template.jinja", b"{{ messages | shout }}", "No filter named 'shout'"),
        ("chat_template.jinja", b"{{ 'a' * 10**6 }}", "wrote more than its limit"),
        ("chat_template.jinja", b"{{ messages * 10**10 }}", "ran out of memory"),
        ("chat_template.jinja", b"a" * (MAX_TEMPLATE_BYTES + 1), "the limit is 131,072"),
        ("chat_template.jinja", "Привет".encode("cp1251"), "Save it as UTF-8"),
        ("tokenizer_config.json", '{"chat_template": "é"}'.encode("cp1252"), "Save it as UTF-8"),
        ("tokenizer_config.json", {"chat_template": NAMED[:1]}, "named ['rag']"),
        ("tokenizer_config.json", {"chat_template": 5}, "malformed"),
        ("tokenizer_config.json", {"chat_template": "\ud800"}, "malformed"),
        ("tokenizer_config.json", {"added_tokens_decoder": [1]}, "malformed"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("added_tokens.json", {"<tool>": 325}, "id 325, but transformers gives it 320"),
        ("added_tokens.json", {"a" * 3000: 320}, "longer than the limit"),
        ("generation_config.json", {"eos_token_id": [0, "7"]}, "Set it to a token id"),
        ("generation_config.json", {"eos_token_id": 320}, "outside the vocabulary"),
        ("generation_config.json", {"top_p": 1.5}, "top_p is 1.5 in generation_config.json"),
        ("generation_config.json", b'{"temperature": NaN}', "temperature is nan"),
        ("lorafleet_defaults.json", {"sampling": {"top-k": 1}}, "'sampling.top-k' is wrong"),
        ("tokenizer.json", {"model": {}}, "damaged"),
        ("tokenizer.model", b"IQ== 0\n", "No tokenizer can be made from tokenizer.model"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files(tiny, tmp_path, file, content, cause):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    (tmp_path / file).write_bytes(data)
    assert cause in tiny.refusal(tmp_path)
