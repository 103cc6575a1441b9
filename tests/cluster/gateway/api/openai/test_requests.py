import json

import pytest
from openai import types
from pydantic import ValidationError

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.api.openai.requests import ChatBody, CompletionBody
from lorafleet_cluster.gateway.request import DERIVED_PARAMS
from lorafleet_cluster.validation import validating_request
from lorafleet_deployments.protocol import SamplingParams

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


def parse(kind, **fields):
    with validating_request():
        return kind.model_validate_json(json.dumps({"model": "m"} | fields)).to_request()


def chat(**fields):
    return parse(ChatBody, **{"messages": [{"role": "user", "content": "Hi"}]} | fields)


def calling(arguments, **extras):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call | extras]}


def test_parameters_that_change_nothing_are_accepted():
    labels = {"metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k"}
    labels["prompt_cache_options"] = {"mode": "implicit"}
    defaults = {"n": 1, "best_of": 1, "seed": None, "tools": [], "stop": None, "store": False}
    assert chat(response_format={"type": "text"}, **labels, **defaults) == chat()


def test_null_means_unset_at_every_depth():
    def nulls(shape, **given):
        return dict.fromkeys(shape.__annotations__) | given

    message = {"role": "assistant", "content": "Hi"}
    sent = nulls(
        types.chat.completion_create_params.CompletionCreateParamsStreaming,
        model="m",
        messages=[nulls(types.chat.ChatCompletionAssistantMessageParam, **message)],
        stream_options=nulls(types.chat.ChatCompletionStreamOptionsParam),
        tools=[{"type": None, "function": nulls(types.FunctionDefinition, name="f")}],
        response_format={"type": "text", "json_schema": None},
    )
    assert chat(**sent) == chat(messages=[message], tools=[{"function": {"name": "f"}}])
    sent = nulls(types.completion_create_params.CompletionCreateParamsStreaming, prompt="Hi")
    assert parse(CompletionBody, **sent | {"model": "m"}) == parse(CompletionBody, prompt="Hi")


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("best_of", {"best_of": 2}),
        ("temprature", {"temprature": 0}),
        ("min_tokens", {"min_tokens": -1}),
        ("structured_outputs", {"structured_outputs": {"regex": "a", "choice": ["a"]}}),
        ("structured_outputs.structural_tag", {"structured_outputs": {"structural_tag": "{}"}}),
        (
            "structured_outputs",
            {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
        ),
        ("chat_template_kwargs", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}),
        ("messages[0]", {"messages": [{"role": "user", "contnet": "Hi"}]}),
        ("messages[0].prefix", {"messages": [{"role": "assistant", "content": "", "prefix": 1}]}),
        ("tools[0].function", {"tools": [{"function": {"name": "f", "args": {"properties": {}}}}]}),
        ("functions", {"functions": [{"name": "f"}]}),
        ("modalities", {"modalities": ["text", "audio"]}),
        ("json_schema", {"json_schema": {}}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("n", {"n": 1025}),
        ("user", {"user": "u" * 257}),
        ("logit_bias.1", {"logit_bias": {"1": 101}}),
        ("tools[0].function", {"tools": [{}]}),
        ("tools[0].type", {"tools": [{"type": "custom", "function": {"name": "f"}}]}),
        ("tool_choice", {"tool_choice": "function"}),
        ("tool_choice.type", {"tool_choice": "any"}),
        ("response_format", {"response_format": {"type": "json_schema"}}),
        ("messages[0].role", {"messages": [{"role": "function", "content": ""}]}),
        ("messages[0].content", {"messages": [{"role": "user", "content": [IMAGE]}]}),
        ("messages[0].audio", {"messages": [{"role": "assistant", "audio": {"id": "1"}}]}),
        ("messages[0].tool_calls[0].function.arguments", {"messages": [calling("{")]}),
        ("messages[0].tool_calls[0].function.arguments", {"messages": [calling("[]")]}),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(param, fields):
    with pytest.raises(InvalidRequestError, match=next(iter(fields))) as error:
        chat(**fields)
    assert error.value.param == param


def test_other_spellings():
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    (prompt,) = chat(messages=[{"role": "developer", "content": parts}]).prompts
    assert prompt.messages == [{"role": "system", "content": "Be\nbrief"}]
    options = chat(max_completion_tokens=5, stop="x", logprobs=True, user="ann")
    assert (options.max_tokens, options.stop, options.logprobs) == (5, ["x"], 0)
    assert options.user == "ann"


def test_a_reply_can_be_sent_back_as_it_came():
    reply = {"role": "assistant", "content": "", "refusal": None, "tool_calls": [], "parsed": {}}
    result = {"role": "tool", "content": "7", "tool_call_id": "1"}
    call = {"type": "function", "id": "1", "function": {"name": "f", "arguments": {"a": None}}}
    (prompt,) = chat(messages=[reply, calling('{"a": null}', index=0), result]).prompts
    assert prompt.messages == [
        {"role": "assistant", "content": ""},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        result,
    ]


@pytest.mark.parametrize(("sent", "meant"), [(False, None), (0, 0), (3, 3)])
def test_a_completions_logprobs(sent, meant):
    assert parse(CompletionBody, prompt="Hi", logprobs=sent).logprobs == meant


@pytest.mark.parametrize(
    ("sent", "meant"),
    [("Hi", ["Hi"]), ([1, 2], [[1, 2]]), (["a", "b"], ["a", "b"]), ([[1], [2]], [[1], [2]])],
)
def test_one_prompt_or_several(sent, meant):
    assert parse(CompletionBody, prompt=sent).prompts == meant


UNKNOWN = {f"k{number}": 1 for number in range(50)}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (CompletionBody, {"prompt": [[]] * 10_000}),
        (CompletionBody, {"prompt": "Hi"} | dict.fromkeys(map(str, range(1000)), 1)),
        (CompletionBody, {"prompt": "Hi", "logit_bias": dict.fromkeys(range(2000), "")}),
        (CompletionBody, {"prompt": "Hi", "stop": [1] * 1000}),
        (ChatBody, {"messages": [{"role": "user"} | UNKNOWN] * 100}),
        (ChatBody, {"messages": [{"role": "user", "tool_calls": [1] * 1000}]}),
        (ChatBody, {"messages": [{"role": "user", "tool_calls": [{}] * 100}] * 100}),
        (ChatBody, {"messages": [], "tools": [UNKNOWN] * 100}),
    ],
)
def test_a_body_is_refused_without_finding_all_that_is_wrong(kind, fields):
    with pytest.raises(ValidationError) as refusal:
        kind.model_validate_json(json.dumps({"model": "m"} | fields))
    assert refusal.value.error_count() <= 1 + len(UNKNOWN)


def test_schemas_have_a_limit_in_all():
    tool = {"function": {"name": "f", "parameters": {"description": "a" * 400_000}}}
    assert chat(tools=[tool] * 2)
    with pytest.raises(InvalidRequestError, match="1 MiB"):
        chat(tools=[tool] * 3)


def test_every_sampling_param_that_is_not_derived_is_an_option():
    sent = {"temperature": 2, "top_k": 2**40, "seed": -3, "presence_penalty": 1, "min_p": 0.5}
    params = SamplingParams(**chat(**sent, logit_bias={"7": 1}).sampling_options())
    assert params == SamplingParams(**sent, logit_bias=((7, 1),))
    for name in DERIVED_PARAMS:
        with pytest.raises(InvalidRequestError, match=f"{name}: Not supported"):
            chat(**{name: 1})
