"""The Messages API, through Anthropic's client, which here checks each reply against its types."""

import anthropic
import pytest

from tests.cluster.gateway.api.test_dialects import (
    ANSWER,
    ARGUMENTS,
    HELLO,
    SAID,
    SHORT,
    THOUGHT,
    last_prompt,
)
from tests.cluster.gateway.scripted import KEY
from tests.templates import WEATHER

pytestmark = pytest.mark.slow

BRIEF = SHORT["/v1/messages"]
TOOLS = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
ASKED = BRIEF | {"max_tokens": 500, "tools": TOOLS}


@pytest.fixture
async def client(chatting):
    settings = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    async with anthropic.AsyncAnthropic(base_url=chatting.url, **settings) as client:
        yield client


async def whole_and_streamed(client, **request):
    whole = await client.messages.create(**request)
    async with client.messages.stream(**request) as stream:
        return whole, await stream.get_final_message()


async def test_thinking_text_and_calls_are_blocks_that_can_be_sent_back(chatting, client):
    chatting.replicas.texts = [ANSWER, ANSWER, "Wet."]
    for message in await whole_and_streamed(client, **ASKED):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == (THOUGHT, SAID, "tool_use")
        assert [(call.name, call.input) for call in calls] == [("weather", ARGUMENTS)] * 2
        assert message.usage.output_tokens == len(ANSWER.encode()) + 1
        assert message.usage.output_tokens_details.thinking_tokens == ANSWER.index(SAID)
        assert message.usage.input_tokens == len(last_prompt(chatting).encode())

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "4"} for call in calls]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    reply = await client.messages.create(**ASKED | {"messages": HELLO + turns})
    assert (reply.content[0].text, reply.stop_reason) == ("Wet.", "end_turn")
    assert all(each in last_prompt(chatting) for each in (THOUGHT, SAID, calls[1].id))
    assert reply.served["pool"] == "p"


async def test_a_calls_input_is_just_as_the_model_wrote_it(chatting):
    written = '{"city": "\\ud800", "far": 1e999, "near": 0.10000000000000000001}'
    chatting.replicas.texts = [
        f'<tool_call>{{"name": "weather", "arguments": {written}}}</tool_call>'
    ]
    assert f'"input":{written}}}' in (await chatting.raw.post("/v1/messages", json=ASKED)).text


async def test_a_stream_with_a_broken_call_does_not_ask_for_its_use(chatting, client):
    chatting.replicas.texts = [ANSWER + '<tool_call>{"name": "weather", "arguments": {"a": 1?'] * 2
    whole, streamed = await whole_and_streamed(client, **ASKED)
    assert [sum(b.type == "tool_use" for b in m.content) for m in (whole, streamed)] == [2, 3]
    assert (whole.stop_reason, streamed.stop_reason) == ("tool_use", "end_turn")


async def test_the_events_come_in_anthropics_order(client):
    stream = await client.messages.create(**BRIEF | {"max_tokens": 1}, stream=True)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert [e.type async for e in stream] == [
        "message_start",
        *block,
        "message_delta",
        "message_stop",
    ]


async def test_it_says_why_it_stopped(client):
    for stops, ending in [
        (["fg", "cd"], (["ab"], "stop_sequence", "cd")),
        (["a"], ([], "stop_sequence", "a")),
        ([], (["abcdefghij"], "max_tokens", None)),
    ]:
        for each in await whole_and_streamed(client, **BRIEF, stop_sequences=stops):
            assert ([b.text for b in each.content], each.stop_reason, each.stop_sequence) == ending


async def test_a_last_message_from_the_assistant_is_continued(chatting, client):
    for begun, ending in [("It is", "assistant\n\nIt is"), ("", "Hello\n<|start|>assistant\n")]:
        messages = [*HELLO, {"role": "assistant", "content": begun}]
        reply = await client.messages.create(**BRIEF | {"messages": messages})
        assert last_prompt(chatting).endswith(ending)
        assert reply.content[0].text == "abcdefghij"


async def test_a_request_as_an_agent_sends_it(chatting, client):
    await client.beta.messages.create(
        **BRIEF,
        betas=["interleaved-thinking-2025-05-14"],
        thinking={"type": "enabled", "budget_tokens": 1024},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "u" * 300},
        extra_body={"temperature": 0.5, "top_k": 3},
    )
    sampling = chatting.replicas.attempts[-1][1].sampling
    assert (sampling.temperature, sampling.top_k) == (0.5, 3)
    assert last_prompt(chatting).startswith("effort high")
    await client.messages.create(**BRIEF, thinking={"type": "disabled"})
    assert last_prompt(chatting).endswith("<think></think>")


async def test_errors_have_anthropics_shape(chatting, client):
    image = {"type": "image", "source": {"type": "base64", "data": ""}}
    refused = {
        "'image'": {"messages": [{"role": "user", "content": [image]}]},
        "web_search_20250305": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        "container": {"container": "c"},
        "no such tool": {"tool_choice": {"type": "tool", "name": "time"}},
    }
    for name, fields in refused.items():
        with pytest.raises(anthropic.BadRequestError, match=name) as refusal:
            await client.messages.create(**BRIEF | fields)
        assert refusal.value.body["type"] == "error"
        assert refusal.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await client.messages.count_tokens(model="absent", messages=HELLO)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        await client.with_options(api_key="lf-unknown").messages.create(**BRIEF)

    chatting.replicas.faults = ["dies", "dies"]
    stream = await client.messages.create(**BRIEF, stream=True)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        _ = [event async for event in stream]
