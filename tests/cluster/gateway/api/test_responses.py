"""The Responses API, through OpenAI's client, which here checks each reply against its types."""

import json

import openai
import pytest

from tests.cluster.gateway.api.test_dialects import (
    ANSWER,
    ARGUMENTS,
    SAID,
    SHORT,
    THOUGHT,
    last_prompt,
)
from tests.cluster.gateway.scripted import KEY
from tests.templates import WEATHER

pytestmark = pytest.mark.slow

PATH = "/v1/responses"
ASKED = {"model": "b", "input": "Hello", "tools": [{"type": "function"} | WEATHER]}


@pytest.fixture
async def responses(chatting):
    settings = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    async with openai.AsyncOpenAI(base_url=f"{chatting.url}/v1", **settings) as client:
        yield client.responses


async def test_reasoning_text_and_calls_are_items_that_can_be_sent_back(chatting, responses):
    chatting.replicas.texts = [ANSWER, ANSWER, "Wet."]
    whole = await responses.create(**ASKED)
    async with responses.stream(**ASKED) as stream:
        events = [event async for event in stream]
        streamed = await stream.get_final_response()
    for response in (whole, streamed):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == (THOUGHT, SAID)
        assert [(c.name, json.loads(c.arguments)) for c in calls] == [("weather", ARGUMENTS)] * 2
        assert {each.status for each in (response, *response.output)} == {"completed"}
        assert response.usage.output_tokens == len(ANSWER.encode()) + 1
        assert response.usage.input_tokens == len(last_prompt(chatting).encode())
        assert response.usage.output_tokens_details.reasoning_tokens == ANSWER.index(SAID)
        assert response.served["pool"] == "p"

    assert [event.sequence_number for event in events] == list(range(len(events)))
    for index, text in enumerate([THOUGHT, SAID, *(call.arguments for call in calls)]):
        added, *inside, done = [e for e in events if getattr(e, "output_index", None) == index]
        assert (added.type, done.type) == (
            "response.output_item.added",
            "response.output_item.done",
        )
        assert {added.item.id, *(event.item_id for event in inside)} == {streamed.output[index].id}
        assert "".join(getattr(event, "delta", "") for event in inside) == text

    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "4"} for c in calls]
    reply = await responses.create(**ASKED | {"input": streamed.output + results})
    assert reply.output_text == "Wet."
    assert all(each in last_prompt(chatting) for each in (THOUGHT, SAID, calls[1].call_id))


async def test_an_answer_that_is_cut_short_is_incomplete(responses):
    whole = await responses.create(**SHORT[PATH])
    *_, last = [event async for event in await responses.create(**SHORT[PATH], stream=True)]
    assert last.type == "response.incomplete"
    for response in (whole, last.response):
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.output_text == "abcdefghij"


async def test_arguments_stream_and_a_call_that_is_broken_off_is_incomplete(chatting, responses):
    chatting.replicas.texts = [ANSWER + '<tool_call>{"name": "weather", "arguments": {"city": ?']
    *events, last = [event async for event in await responses.create(**ASKED, stream=True)]
    calls = [item for item in last.response.output if item.type == "function_call"]
    assert [call.status for call in calls] == ["completed", "completed", "incomplete"]
    assert [e.item for e in events if e.type == "response.output_item.done"] == last.response.output
    deltas = [e for e in events if e.type == "response.function_call_arguments.delta"]
    assert sum(delta.item_id == calls[0].id for delta in deltas) > 1
    await responses.create(**ASKED | {"input": last.response.output}, max_output_tokens=1)


async def test_options_reach_the_engine(chatting, responses):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    options = {"temperature": 0.5, "metadata": {"a": "b"}, "extra_body": {"top_k": 3}}
    options |= {"store": False, "include": ["reasoning.encrypted_content"]}
    text = {"format": {"type": "json_schema", "name": "A", "schema": schema}}
    reply = await responses.create(**SHORT[PATH], **options, text=text, reasoning={"effort": "low"})
    sampling = chatting.replicas.attempts[-1][1].sampling
    assert (sampling.temperature, sampling.top_k) == (0.5, 3)
    assert json.loads(sampling.json_schema) == reply.text.format.schema_ == schema
    assert last_prompt(chatting).startswith("effort low")
    assert reply.metadata == {"a": "b"}


async def test_a_failure_midway_raises_in_the_client(chatting, responses):
    chatting.replicas.faults = ["dies", "dies"]
    with pytest.raises(openai.APIError, match="replica"):
        _ = [event async for event in await responses.create(**SHORT[PATH], stream=True)]


async def test_what_needs_stored_state_or_hosted_tools_is_refused_by_name(chatting):
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    call = {"type": "function_call", "call_id": "", "name": "f", "arguments": "{}"}
    refused = {
        "previous_response_id": {"previous_response_id": "resp_1"},
        "conversation": {"conversation": "conv_1"},
        "store": {"store": True},
        "background": {"background": True},
        "item_reference": {"input": [{"type": "item_reference", "id": "msg_1"}]},
        "web_search": {"tools": [{"type": "web_search"}]},
        "file_search": {"tool_choice": {"type": "file_search"}},
        "input_image": {"input": [image]},
        "truncation": {"truncation": "auto"},
        "logprobs": {"include": ["message.output_text.logprobs"]},
        "over 8192 tool calls": {"input": [call] * 8193},
        "over 32768 messages and parts": {"input": [{"role": "user", "content": [{}] * 32768}]},
    }
    for name, fields in refused.items():
        reply = await chatting.raw.post(PATH, json=SHORT[PATH] | fields)
        assert reply.status_code == 400
        assert name in reply.json()["error"]["message"]
    assert not chatting.replicas.attempts
