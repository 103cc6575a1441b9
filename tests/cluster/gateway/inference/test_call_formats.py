"""Each family's calls and reasoning: as its own template writes them, and however they are cut."""

# ruff: noqa: RUF001  (DeepSeek's tags have full-width bars)

import asyncio
import json
import random
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import pytest
from llguidance import LLMatcher, LLTokenizer

from lorafleet_cluster.gateway.events import CompletionOutput, OutputAccumulator, ToolCall
from lorafleet_cluster.gateway.inference import call_formats as formats
from lorafleet_cluster.gateway.inference import reasoning
from lorafleet_cluster.gateway.inference.call_arguments import Signature, plain_object
from lorafleet_cluster.gateway.inference.structured_output import (
    choose_output_format,
    strict_arguments,
)
from lorafleet_cluster.gateway.inference.tool_parsers import CallParser
from lorafleet_cluster.gateway.request import Chat, InferenceRequest, Tool
from lorafleet_deployments.protocol import ReasoningTags
from lorafleet_deployments.text.json_schema import schema_to_grammar
from tests.cluster.gateway.inference.test_postprocess import byte_level, codec_of, ids, stream
from tests.deployments.intake.readers.conftest import require_producers
from tests.deployments.intake.readers.producers import INSTALLED

ARGUMENTS = {
    "code": '    if a < b:\n        print("é\\n")\n',
    "days": 3,
    "note": None,
    "rest": {"a": [1.5, None, "b", {}]},
    "wet": True,
    "zip": "75001",
}
PROPERTIES = {
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "note": {"type": "string", "anyOf": [{"type": "string"}, {"type": "null"}]},
    "rest": {"type": "object"},
    "wet": {"type": "boolean"},
    "zip": {"type": "string"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES}
TOOLS = [
    {"name": "f", "description": "F.", "parameters": SCHEMA},
    {"name": "f2", "description": "G.", "parameters": {"type": "object", "properties": {}}},
]
SIGNATURES = {tool["name"]: Signature(tool["parameters"]) for tool in TOOLS}
HELLO = [{"role": "user", "content": "Hello"}]

# A template of TRL's, the token that ends its calls, how many it can show, and whether it thinks.
FAMILIES = [
    ("llama3_1", "<|eot_id|>", 1, False),
    ("llama3_2", "<|eot_id|>", 1, False),
    ("mistral_7b_v0_3", "</s>", 2, False),
    ("mistral_nemo", "</s>", 2, False),
    ("mistral_medium_3_5", "</s>", 2, True),
    ("qwen2_5", "<|im_end|>", 2, False),
    ("qwen3", "<|im_end|>", 2, True),
    ("qwen3_5_think", "<|im_end|>", 2, True),
    ("qwen3_coder_v2", "<|im_end|>", 2, False),
    ("gemma4", "<|tool_response>", 2, True),
    ("gemma4_v5", "<|tool_response>", 2, True),
    ("gptoss", "<|call|>", 1, True),
    ("lfm2_v2", "<|im_end|>", 2, False),
    ("lfm2_2_5_v5", "<|im_end|>", 2, True),
    ("nemotron_3_nano", "<|im_end|>", 2, True),
    ("glm4moe", "<|observation|>", 2, True),
    ("glm4_7", "<|observation|>", 2, True),
    ("smollm3", "<|im_end|>", 2, False),
    ("olmo3_instruct", "<|im_end|>", 2, False),
]


def codec_for(family):
    """Returns the family's template, with a tokenizer in which each of its tags is special."""
    require_producers()
    template = (INSTALLED / "trl" / "chat_templates" / f"{family}.jinja").read_text()
    codec = codec_of(byte_level().tokenizer, template)
    codec.text.special_tokens.update(bos_token="<s>", eos_token="</s>")
    codec.tokenizer.add_special_tokens(sorted(set(reasoning.TAG.findall(template))))
    return codec


async def format_for(codec, messages=HELLO, **options):
    request = InferenceRequest(model="m", prompts=[Chat(messages)], **options)
    return await choose_output_format(request, codec)


def answer_of(codec, prompt, text, output_format):
    """Returns the whole answer that the gateway makes of a model's text."""
    prompt_ids, whole = ids(codec, prompt), OutputAccumulator()
    tags = reasoning.tags_after(codec, prompt_ids)
    kinds = {"reader": output_format.new_parser(), "reasoning": tags, "stands_alone": True}
    for part in stream(codec, prompt_ids, ids(codec, text), ending="stop", **kinds):
        whole.add(part)
    return whole.result()


def chat_with(calls):
    made = [
        {"type": "function", "id": f"abcdefgh{n}", "function": {"name": name, "arguments": values}}
        for n, (name, values) in enumerate(calls)
    ]
    thought = dict.fromkeys(("reasoning_content", "thinking"), "Let me see.")
    result = {"role": "tool", "content": "Wet", "tool_call_id": "abcdefgh0", "name": "f"}
    return [*HELLO, {"role": "assistant", "content": "", "tool_calls": made} | thought, result]


def calls_in(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]


@pytest.mark.parametrize(("family", "end", "num_calls", "thinks"), FAMILIES)
async def test_what_a_familys_template_writes_is_read_back(family, end, num_calls, thinks):
    codec, calls = codec_for(family), [("f", ARGUMENTS), ("f2", {})][:num_calls]
    found = await format_for(codec, chat_with(calls), tools=TOOLS, stream=True)
    prompt = await codec.render(found.shown_in(Chat(HELLO)))
    later = await codec.render(found.shown_in(Chat(chat_with(calls))))
    header = prompt.rpartition("Hello")[2]
    text = later.rpartition("Hello")[2].removeprefix(header).partition(end)[0]

    answer = await asyncio.to_thread(answer_of, codec, prompt, text, found)
    assert (calls_in(answer), answer.text) == (calls, "")
    assert answer.reasoning == ("Let me see." if thinks else "")
    assert answer.finished.reason == "tool_calls"


@pytest.mark.parametrize("family", ["deepseekv3", "deepseekv3_v5"])
async def test_deepseeks_calls_are_shown_and_read_back(family):
    """Its templates show no tools, which those that fine-tunes bring do."""
    codec, calls = codec_for(family), [("f", ARGUMENTS), ("f2", {})]
    found = await format_for(codec, chat_with(calls))
    form, text = found.support.form, await codec.render(found.shown_in(Chat(chat_with(calls))))
    text = text[text.index(form.opening) :].partition("<｜end▁of▁sentence｜>")[0]
    answer = read(form, [text])
    assert (calls_in(answer), answer.text) == (calls, "")


@pytest.mark.parametrize("thought", ["", "Hm."])
@pytest.mark.parametrize("tools", [[], TOOLS])
async def test_gpt_oss_answers_without_its_channels_names(thought, tools):
    codec = codec_for("gptoss")
    before = thought and f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant"
    text, found = f"{before}<|channel|>final<|message|>Hi.", await format_for(codec, tools=tools)
    answer = await asyncio.to_thread(answer_of, codec, "<|start|>assistant", text, found)
    assert (answer.reasoning, answer.text) == (thought, "Hi.")


# Without templates

PAIRS = '<arg_key>days</arg_key>\n<arg_value>3</arg_value><arg_key>zip</arg_key><arg_value>7 a"'
BODY = '{"days": 3, "zip": "7 a\\""}'
LISTED = f'[{{"name": "f", "arguments": {BODY}}}]'
SAMPLES = {
    "HERMES": f'<tool_call>\n{{"arguments": {BODY}, "name": "f"}}\n</tool_call>',
    "LLAMA": f'{{"name": "f", "parameters": {BODY}}}',
    "QWEN_XML": "<tool_call>\n<function=f>\n<parameter=days>\n3\n</parameter>\n"
    '<parameter=zip>\n7 a"\n</parameter>\n</function>\n</tool_call>',
    "GLM": f"<tool_call>f\n{PAIRS}</arg_value></tool_call>",
    "GEMMA": '<|tool_call>call:f{days:3,zip:<|"|>7 a"<|"|>}<tool_call|>',
    "HARMONY": f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{BODY}",
    "MISTRAL": f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{BODY}",
    "MISTRAL_LIST": f"[TOOL_CALLS] {LISTED}",
    "DEEPSEEK_V3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n"
    f"```json\n{BODY}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "DEEPSEEK_V3_1": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>"
    f"f<｜tool▁sep｜>{BODY}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "LFM2": "<|tool_call_start|>[f(days=3, zip='7\\x20a\"')]<|tool_call_end|>",
    "OLMO": '<function_calls>f(days=3, zip="7 a\\"")</function_calls>',
    "COHERE": '<|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "f", '
    f'"parameters": {BODY}}}\n]<|END_ACTION|>',
    "NEMOTRON": f"<TOOLCALL>{LISTED}</TOOLCALL>",
    "GRANITE": f"<|tool_call|>{LISTED}",
}
each_format = pytest.mark.parametrize(
    ("form", "sample"), [(getattr(formats, n), text) for n, text in SAMPLES.items()], ids=SAMPLES
)


def parts_of(form, pieces, is_streamed):
    parser = CallParser(form, SIGNATURES, is_streamed=is_streamed)
    for piece in pieces:
        parser.read(piece, part := CompletionOutput(0))
        yield part
    parser.finish(part := CompletionOutput(0))
    yield part


def read(form, pieces, is_streamed=False):
    whole, ended = OutputAccumulator(), []
    for part in parts_of(form, pieces, is_streamed):
        whole.add(part)
        ended += part.ended_calls
    return replace(whole.result(), ended_calls=ended)


def without_ids(events):
    return [(e.name, e.arguments) if isinstance(e, ToolCall) else e for e in events]


@each_format
def test_a_call_is_read(form, sample):
    answer = read(form, sample)
    assert (calls_in(answer), answer.text) == ([("f", json.loads(BODY))], "")


@each_format
def test_any_cutting_of_any_text_gives_the_same_result(form, sample):
    rng = random.Random(0)
    for _ in range(200):
        text = sample * rng.randint(1, 2)
        for _ in range(rng.randrange(3)):
            start, source = rng.randrange(len(text) + 1), rng.randrange(len(sample))
            new = rng.choice(["", " \n", "\\", sample[source : source + rng.randrange(15)]])
            text = text[:start] + new + text[start + rng.choice([0, 0, 1, 9, 999]) :]
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randrange(40))), len(text)]
        pieces = [text[start:end] for start, end in pairwise(cuts)]

        whole, streamed = read(form, [text]), read(form, pieces, is_streamed=True)
        assert without_ids(read(form, pieces).content) == without_ids(whole.content)
        assert without_ids(read(form, [text], True).content) == without_ids(streamed.content)
        assert streamed.text == whole.text
        assert without_ids(streamed.ended_calls) == without_ids(whole.tool_calls)
        assert all(isinstance(arguments, dict) for _, arguments in calls_in(whole))
        for call in streamed.tool_calls:
            if call not in streamed.ended_calls:
                with pytest.raises(json.JSONDecodeError):
                    json.loads(call.arguments)
        if not (whole.tool_calls or form.framing):
            assert whole.text == text


@each_format
def test_a_call_that_is_cut_short_is_none(form, sample):
    for length in range(sample.index("7") + 2):
        assert not read(form, [sample[:length]]).tool_calls


@each_format
def test_a_long_argument_streams_at_an_even_cost(form, sample):
    """A parser that copied or reread the text so far would allocate that much for each piece."""
    if form is formats.HERMES:
        sample = f'<tool_call>{{"name": "f", "arguments": {BODY}}}</tool_call>'
    before, _, after = sample.partition("7")
    parts = parts_of(form, [before, *["word "] * 3000, "7" + after], is_streamed=True)
    assert next(parts).tool_calls[0].name == "f"
    assert [next(parts).more_arguments for _ in range(2990)] == ["word "] * 2990
    tracemalloc.start()
    try:
        next(parts)
        assert tracemalloc.get_traced_memory()[1] < len("word ") * 1000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Zip"}, "1", "1"),
        ({"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "None of it", "None of it"),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"type": ["string", "integer"]}, "1", 1),
        ({"type": "integer"}, "many", "many"),
        ({"$ref": "#/properties/a"}, "[1, 'b']", [1, "b"]),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, text, value):
    signature = Signature({"properties": {"a": schema}, "$defs": {"Zip": {"enum": ["1"]}}})
    call = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>"
    CallParser(formats.QWEN_XML, {"f": signature}).read(call, part := CompletionOutput(0))
    assert calls_in(part) == [("f", {"a": value})]


def test_a_huge_schema_is_not_walked_for_each_parameter():
    class Counted(dict):
        reads = 0

        def get(self, *arguments):
            Counted.reads += 1
            return super().get(*arguments)

    choices = [Counted(enum=["a"] * 1000 + [None]) for _ in range(2000)]
    signature = Signature({"properties": {"a": {"anyOf": choices}}})
    assert signature.types_of("a") == {"string", "null"}
    assert Counted.reads < len(choices)


# Strict tools

STRICT = {"properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
STRICT_TOOLS = [Tool(name="f", parameters=STRICT, strict=True), Tool(name="f2")]
THINK = ReasoningTags("<think>", "</think>")


def matcher_for(form, tags):
    schema = json.dumps(strict_arguments(STRICT_TOOLS))
    grammar = schema_to_grammar(schema, tags, form.syntax(["f", "f2"]))
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0)


def allows(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def call_in(form, name, arguments):
    syntax = form.syntax([name])
    head = syntax.heads[0].replace("*", "")
    return form.opening + (syntax.before + head + arguments + syntax.tail + syntax.closing).strip()


@pytest.mark.slow
@each_format
def test_strict_calls_keep_to_their_schemas_amid_free_text(form, sample):
    matcher, good = matcher_for(form, THINK), call_in(form, "f", '{"a": 1}')
    bad, loose = good.replace("1}", "3}"), call_in(form, "f2", '{"a": 3}')
    lead = "One moment. " if form.opening else ""
    for text in ("", "a < b", '{"a": 3}', good, lead + loose, f"<think>{bad}</think>\n{good}"):
        assert allows(matcher, text), text
    for text in (bad, lead + bad, good + bad, f"<think></think>{bad}", sample, good[:-1]):
        assert not allows(matcher, text), text
    answer = read(replace(form, arguments=plain_object), [lead + good])
    assert (calls_in(answer), answer.text) == ([("f", {"a": 1})], lead.strip())


@pytest.mark.slow
@pytest.mark.parametrize("tags", [None, replace(THINK, is_open=True)])
def test_strict_calls_follow_an_open_thought_or_none(tags):
    matcher, good = matcher_for(formats.HERMES, tags), call_in(formats.HERMES, "f", '{"a": 1}')
    thought = "<tool_call>?</think>" if tags else ""
    assert allows(matcher, f"{thought}{good}\n{good} Done.")
    assert not allows(matcher, thought + good.replace("1}", "3}"))
