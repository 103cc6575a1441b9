import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.events import CompletionOutput
from lorafleet_cluster.gateway.inference import call_formats
from lorafleet_cluster.gateway.inference.call_arguments import Signature
from lorafleet_cluster.gateway.inference.structured_output import choose_output_format
from lorafleet_cluster.gateway.inference.tool_parsers import CallParser
from lorafleet_cluster.gateway.request import Chat, InferenceRequest
from tests.cluster.gateway.inference.test_postprocess import byte_level, codec_of, ids, stream
from tests.templates import HERMES, LLAMA, WEATHER, XML

PLAIN = "{% for message in messages %}{{ message.content }}{% endfor %}"
HELLO = Chat([{"role": "user", "content": "Hello"}])
TOOLS = [WEATHER, {"name": "time"}]
F, G = ("f", '{"a": 1.10}'), ("g", "{}")
JSON_F, JSON_G = '{"name": "f", "arguments": {"a": 1.10}}', '{"name":"g","parameters":{}}'
TAG_F, TAG_G = f"<tool_call>\n{JSON_F}\n</tool_call>", f"<tool_call>{JSON_G}</tool_call>"
QUOTING = '{"a": "\\"</tool_call>é"}'


def hermes(names, is_parallel=True):
    return CallParser(call_formats.HERMES, dict.fromkeys(names, Signature({})), is_parallel)


def llama(names):
    return CallParser(call_formats.LLAMA, dict.fromkeys(names, Signature({})))


def read(reader, text, size):
    part = CompletionOutput(0)
    for start in range(0, len(text), size):
        reader.read(text[start : start + size], part)
    reader.finish(part)
    return part.text, [(call.name, call.arguments) for call in part.tool_calls]


@pytest.mark.parametrize(
    ("kind", "text", "content", "calls"),
    [
        (hermes, f"{TAG_F}\n{TAG_G}\n", "", [F, G]),
        (hermes, f"One moment.\n{TAG_F} Done.", "One moment. Done.", [F]),
        (hermes, f"<tool_call>{JSON_F}", "", [F]),
        (hermes, '<tool_call>{"name": "g"}</tool_call>', "", [G]),
        (hermes, TAG_F.replace(F[1], QUOTING), "", [("f", QUOTING)]),
        (hermes, TAG_F.replace(F[1], json.dumps(F[1])), "", [F]),
        (hermes, f"<tool_call>{{]</tool_call>{TAG_G}", "<tool_call>{]</tool_call>", [G]),
        (hermes, f"Write <tool_call> so: {TAG_G}", "Write <tool_call> so:", [G]),
        (llama, f" {JSON_F}\n", "", [F]),
        (llama, f"{JSON_F}; {JSON_G}", "", [F, G]),
        (llama, f"[{JSON_F}, {JSON_G}]", "", [F, G]),
        (llama, '{"type": "function", "name": "g", "parameters": {}}', "", [G]),
        (llama, f'[{JSON_F}, {{"name": "g', ', {"name": "g', [F]),
    ],
)
def test_calls_are_found_however_the_text_is_cut(kind, text, content, calls):
    for size in (1, 2, 3, 7, len(text)):
        assert read(kind({"f", "g"}), text, size) == (content, calls)


@pytest.mark.parametrize("kind", [hermes, llama])
@pytest.mark.parametrize(
    "text",
    [
        "a <tool_cal",
        " a < b \n",
        TAG_F[:30],
        TAG_F.replace('"f"', '"unknown"'),
        TAG_F.replace("1.10", "NaN"),
        TAG_F.replace(F[1], "[]"),
        TAG_F.replace(F[1], '"{"'),
        JSON_F[:-1],
        JSON_F.replace('"f"', '"unknown"'),
        '{"name": "f"}',
        '{"name": "f", "age": 3}',
        f"Send {JSON_F}",
        '{"name": "f", "arguments": ' + "[" * 3000 + "}",
    ],
    ids=lambda text: text[:60],
)
def test_what_only_looks_like_a_call_is_content(kind, text):
    for size in (1, 5, len(text)):
        assert read(kind({"f", "g"}), text, size) == (text, [])


@pytest.mark.parametrize("kind", [hermes, llama])
@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["<tool_call>", "</tool_call>", JSON_F, *'{}"< \\a'])).map("".join))
def test_without_a_call_no_text_is_lost(kind, text):
    assert read(kind({"g"}), text, 3) == (text, [])


@pytest.mark.parametrize(
    ("kind", "text"),
    [(hermes, "a <b"), (hermes, "<tool_call> a"), (llama, '{"a')],
)
def test_content_is_not_kept_back(kind, text):
    part = CompletionOutput(0)
    kind({"f"}).read(text, part)
    assert part.text == text


@pytest.mark.parametrize("are_special", [False, True])
@pytest.mark.parametrize(("is_parallel", "text"), [(True, TAG_F + TAG_G), (False, TAG_F)])
def test_an_answer_with_calls(are_special, is_parallel, text):
    codec, reader = byte_level(), hermes({"f", "g"}, is_parallel)
    add = codec.tokenizer.add_special_tokens if are_special else codec.tokenizer.add_tokens
    add(["<tool_call>", "</tool_call>"])
    parts = stream(codec, [1], ids(codec, f"é{TAG_F}{TAG_G}"), reader=reader, ending="stop")
    assert "".join(part.text for part in parts) == "é"
    assert sum(len(part.tool_calls) for part in parts) == 1 + is_parallel
    assert parts[-1].finished.reason == "tool_calls"
    assert parts[-1].finished.output_tokens == len(ids(codec, f"é{text}"))


async def form(template, prompt=HELLO, **options):
    request = InferenceRequest(model="m", prompts=[prompt], **{"tools": TOOLS} | options)
    return await choose_output_format(request, codec_of(byte_level().tokenizer, template))


@pytest.mark.parametrize(
    ("template", "kind"), [(HERMES, call_formats.HERMES), (LLAMA, call_formats.LLAMA)]
)
async def test_the_template_decides_how_calls_are_read(template, kind):
    auto = await form(template)
    assert (auto.support.form, auto.schema) == (kind, None)
    text = await codec_of(None, template).render(auto.shown_in(HELLO))
    assert json.loads(text.splitlines()[0]) == {"type": "function", "function": WEATHER}


async def test_with_none_the_model_sees_no_tools():
    assert await form(PLAIN, tool_choice="none") == await form(PLAIN, tools=[])


async def test_forced_calls_need_no_known_style():
    assert (await form(XML, tool_choice="required")).schema
    assert (await form(PLAIN, forced_tool="time")).schema


@pytest.mark.parametrize(
    "value",
    [
        {"name": "time"},
        {"name": "time", "parameters": {}},
        {"name": "time", "arguments": "{}"},
        {"name": "time", "arguments": {}, "type": "clock"},
        [{"name": "time", "arguments": {}}],
    ],
    ids=json.dumps,
)
async def test_json_output_beside_tools_is_a_call_only_in_a_calls_own_form(value):
    reader, text = (await form(HERMES, json_schema={})).new_parser, json.dumps(value)
    assert read(reader(), text, 3) == (text, [])
    assert read(reader(), '{"name":"time", "arguments": {}}', 3) == ("", [("time", "{}")])


async def test_forced_calls_that_are_cut_short_leave_no_content():
    reader = (await form(HERMES, tool_choice="required")).new_parser
    call = '{"name": "time", "arguments": {}}'
    text = f"[{call}, {call}]"
    for length in range(len(text) + 1):
        calls = [("time", "{}")] * text[:length].count(call)
        assert read(reader(), text[:length], 3) == ("", calls)


ONLY_WITH_TOOLS = "{% if tools %}" + HERMES + "{% else %}" + PLAIN + "{% endif %}"
CALLED = Chat([{"role": "assistant", "content": "", "tool_calls": [{}]}])


@pytest.mark.parametrize(
    ("cause", "template", "options"),
    [
        ("cannot show tools", PLAIN, {}),
        ("cannot show tools", PLAIN, {"tool_choice": "required"}),
        ("cannot show tool calls", PLAIN, {"tools": [], "prompt": CALLED}),
        ("cannot show tool calls", ONLY_WITH_TOOLS, {"tool_choice": "none", "prompt": CALLED}),
        ("style that lorafleet cannot read", XML, {}),
        ("no such tool", HERMES, {"forced_tool": "other"}),
        ("no such tool", HERMES, {"tool_choice": "required", "tools": []}),
        ("same name", HERMES, {"tools": [WEATHER, WEATHER]}),
        ('type "object"', HERMES, {"tools": [{"name": "f", "parameters": {"type": "array"}}]}),
        ("for a chat", HERMES, {"prompt": "Hello"}),
        ("ignore_eos", HERMES, {"tool_choice": "required", "ignore_eos": True}),
    ],
)
async def test_refusals(cause, template, options):
    with pytest.raises(InvalidRequestError, match=cause):
        await form(template, **options)


def test_calls_have_ids_that_mistrals_templates_take_back():
    llama({"f", "g"}).read(JSON_F + JSON_G, part := CompletionOutput(0))
    assert [(len(id), id.isalnum()) for id in {c.id for c in part.tool_calls}] == [(9, True)] * 2
