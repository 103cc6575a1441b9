"""JSON output and tool calls, through OpenAI's own client."""

import json
import shutil
from typing import Literal

import openai
import pydantic
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import models
from tests.end_to_end.api.test_openai import EXTENSIONS, GREEDY, MESSAGES, TOKENIZER, favouring
from tests.templates import HERMES, LLAMA, WEATHER

pytestmark = pytest.mark.slow

TOOLS = [{"type": "function", "function": each} for each in (WEATHER, {"name": "time"})]
CALLS = [("weather", {"city": "京都"}), ("time", {})]


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "京都"]


class Trip(pydantic.BaseModel):
    to: Place
    by_train: bool


def calls_in(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]


@pytest.fixture(scope="module")
def callers(fleet, base, adapter, tmp_path_factory):
    """`hermes` has learnt to answer MESSAGES with CALLS. `llama` has only its template."""
    chat = {"tools": TOOLS, "chat_template": HERMES, "add_generation_prompt": True}
    prompt = TOKENIZER.apply_chat_template(MESSAGES, **chat)["input_ids"]
    calls = (json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in CALLS)
    text = "On it." + "".join(f"\n<tool_call>{call}</tool_call>" for call in calls)
    answer = TOKENIZER.encode(text + TOKENIZER.eos_token)
    torch.manual_seed(0)
    model = get_peft_model(models.load_base(base), LoraConfig(target_modules=models.PROJECTIONS))
    models.learn_by_heart(model, prompt, answer, learning_rate=0.02)
    folder = tmp_path_factory.mktemp("callers")
    model.save_pretrained(folder / "hermes")
    shutil.copytree(adapter, folder / "llama")
    shutil.copytree(folder / "hermes", folder / "stubborn")
    # Whatever weather tool it is offered, this one sees the prompt that it has learnt.
    shown = json.dumps(TOOLS, ensure_ascii=False)
    stubborn = f"{{% set tools = {shown} if 'weather' in tools | string else tools %}}{HERMES}"
    with fleet.client() as client:
        for name, template in [("hermes", HERMES), ("llama", LLAMA), ("stubborn", stubborn)]:
            (folder / name / "chat_template.jinja").write_text(template)
            client.model(name).push(folder / name)
    return len(prompt)


def test_json_output_through_the_helpers(api):
    request = {"model": "support", "messages": MESSAGES, "n": 4, "seed": 1}
    reply = api.chat.completions.parse(response_format=Trip, **request)
    trips = [choice.message.parsed for choice in reply.choices]
    assert [type(trip) for trip in trips] == [Trip] * 4
    with api.chat.completions.stream(response_format=Trip, **request) as stream:
        assert [c.message.parsed for c in stream.get_final_completion().choices] == trips

    reply = api.chat.completions.create(
        response_format={"type": "json_object"}, logit_bias=favouring("}"), **request
    )
    assert [json.loads(choice.message.content) for choice in reply.choices] == [{}] * 4


def test_a_forced_call_needs_nothing_of_the_template(api):
    forced = {"type": "function", "function": {"name": "Trip"}}
    tools = [*TOOLS, openai.pydantic_function_tool(Trip)]
    (choice,) = api.chat.completions.create(
        model="support", messages=MESSAGES, tools=tools, tool_choice=forced
    ).choices
    (call,) = choice.message.tool_calls
    Trip.model_validate_json(call.function.arguments)
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    with pytest.raises(openai.BadRequestError, match="cannot show tools"):
        api.chat.completions.create(messages=MESSAGES, tools=tools, **GREEDY)


@pytest.mark.parametrize(("is_parallel", "num_calls"), [(True, 2), (False, 1)])
def test_the_model_decides_to_call(api, callers, is_parallel, num_calls):
    request = {"model": "hermes", "messages": MESSAGES, "tools": TOOLS, "temperature": 0}
    request |= {"parallel_tool_calls": is_parallel, "max_completion_tokens": 200}
    whole = api.chat.completions.create(**request)
    assert whole.usage.prompt_tokens == callers
    with api.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        assert (choice.message.content, choice.finish_reason) == ("On it.", "tool_calls")
        assert calls_in(choice.message) == CALLS[:num_calls]


def test_the_pieces_of_streamed_calls_add_up(api, fleet, callers):
    request = {"messages": MESSAGES, "tools": TOOLS, "temperature": 0, "max_tokens": 200}
    chunks = api.chat.completions.create(model="hermes", stream=True, **request)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    first, *rest = [each for each in deltas if each.index == 0]
    assert first.function.name == "weather"
    assert not any(each.id or each.function.name for each in rest)
    assert "".join(each.function.arguments for each in (first, *rest)) == '{"city": "京都"}'

    with fleet.client() as client:
        options = {"tools": [WEATHER, {"name": "time"}], "temperature": 0, "max_tokens": 200}
        parts = list(client.model("hermes").stream_chat(MESSAGES, **options))
    calls = [call for part in parts for call in part.tool_calls]
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    for call in calls:
        own = [each for part in parts for each in part.tool_call_deltas if each.id == call.id]
        assert (own[0].name, "".join(each.arguments for each in own)) == (call.name, call.arguments)


@pytest.mark.parametrize(("strict", "city"), [(False, "京都"), (True, "Oslo")])
def test_a_strict_tool_keeps_to_its_schema_when_the_model_decides(api, callers, strict, city):
    parameters = WEATHER["parameters"] | {"$defs": {"City": {"enum": ["Oslo"]}}}
    weather = WEATHER | {"parameters": parameters, "strict": strict}
    (choice,) = api.chat.completions.create(
        model="stubborn",
        messages=MESSAGES,
        tools=[{"type": "function", "function": weather}, TOOLS[1]],
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=200,
    ).choices
    assert choice.message.content == "On it."
    assert calls_in(choice.message) == [("weather", {"city": city})]


def test_a_required_call_and_its_result_reach_the_template(api, callers):
    tools = [openai.pydantic_function_tool(Place), openai.pydantic_function_tool(Trip)]
    request = {"model": "llama", "tools": tools, "seed": 3, "logit_bias": favouring("]")}
    reply = api.chat.completions.parse(messages=MESSAGES, tool_choice="required", **request)
    message = reply.choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Place | Trip)

    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "Wet"}]}
    reply = api.chat.completions.create(
        messages=[*MESSAGES, message, result], max_tokens=1, **request, **EXTENSIONS
    )
    shown = TOKENIZER.decode(reply.prompt_token_ids)
    assert f'{{"name": "{call.function.name}", "parameters": {{"' in shown
    assert "tool\n\nWet" in shown


def test_with_tools_and_a_format_the_answer_is_either(api, callers):
    tools = [openai.pydantic_function_tool(Place)]
    reply = api.chat.completions.parse(
        model="llama",
        messages=MESSAGES,
        tools=tools,
        response_format=Trip,
        n=16,
        temperature=99,
        seed=0,
    )
    kinds = {(c.finish_reason, type(c.message.parsed)) for c in reply.choices}
    assert kinds == {("stop", Trip), ("tool_calls", type(None))}
