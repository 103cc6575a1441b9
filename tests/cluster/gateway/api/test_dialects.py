"""What every dialect shares with a chat: its prompt, keys, quotas, bills and resuming."""

import json

import pytest

from tests.cluster.gateway.scripted import CODEC, CONTEXT, KEY
from tests.templates import WEATHER

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {
    "/v1/responses": {"model": "b", "input": "Hello", "max_output_tokens": 10},
    "/v1/messages": {"model": "b", "messages": HELLO, "max_tokens": 10},
}
QUERIES = {
    "/v1/messages/count_tokens": {"model": "b", "messages": HELLO},
    "/tokenize": {"model": "b", "prompt": "Hello"},
    "/detokenize": {"model": "b", "tokens": [5]},
}
THOUGHT, SAID, ARGUMENTS = "They ask.", "On it.", {"city": "京都"}
CALL = json.dumps({"name": "weather", "arguments": ARGUMENTS}, ensure_ascii=False)
ANSWER = f"<think>{THOUGHT}</think>{SAID}" + 2 * f"<tool_call>{CALL}</tool_call>"


def events_of(reply):
    """Also checks that each event is named after its type."""
    pairs = [block.split("\n") for block in reply.text.strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in events]
    return events


def last_prompt(gateway):
    return CODEC.decode(gateway.replicas.attempts[-1][1].prompt)


async def test_a_conversation_is_the_same_prompt_in_every_dialect(chatting):
    function = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
    chat = {
        "tools": [{"type": "function", "function": WEATHER}],
        "messages": [
            {"role": "system", "content": "Be brief.\nBe kind."},
            *HELLO,
            {
                "role": "assistant",
                "content": SAID,
                "reasoning_content": THOUGHT,
                "tool_calls": [{"id": each, "function": function} for each in "AB"],
            },
            *({"role": "tool", "tool_call_id": each, "content": "Wet"} for each in "AB"),
            {"role": "user", "content": "And\nnow?"},
        ],
    }
    responses = {
        "tools": [{"type": "function"} | WEATHER],
        "instructions": "Be brief.",
        "input": [
            {"role": "developer", "content": "Be kind."},
            *HELLO,
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": THOUGHT}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": SAID}]},
            *({"type": "function_call", "call_id": each} | function for each in "AB"),
            *({"type": "function_call_output", "call_id": each, "output": "Wet"} for each in "AB"),
            {
                "role": "user",
                "content": [{"type": "input_text", "text": t} for t in ("And", "now?")],
            },
        ],
    }

    def texts(*each):
        return [{"type": "text", "text": t, "cache_control": {"type": "ephemeral"}} for t in each]

    uses = [{"type": "tool_use", "id": i, "name": "weather", "input": ARGUMENTS} for i in "AB"]
    results = [{"type": "tool_result", "tool_use_id": i, "content": texts("Wet")} for i in "AB"]
    thinking = {"type": "thinking", "thinking": THOUGHT, "signature": ""}
    tool = {"input_schema": WEATHER["parameters"], "cache_control": {"type": "ephemeral"}}
    messages = {
        "tools": [tool | {"name": "weather", "description": WEATHER["description"]}],
        "system": texts("x-anthropic-billing-header: cch=1", "Be brief.", "Be kind."),
        "messages": [
            *HELLO,
            {"role": "assistant", "content": [thinking, *texts(SAID), *uses]},
            {"role": "user", "content": results + texts("And")},
            {"role": "user", "content": "now?"},
        ],
    }

    async def post(path, body):
        reply = await chatting.raw.post(path, json=body | {"model": "b", "max_tokens": 1})
        assert reply.is_success, reply.text
        return reply.json()

    await post("/v1/chat/completions", chat)
    prompt, ids = last_prompt(chatting), list(chatting.replicas.attempts[-1][1].prompt)
    for path, body in {"/v1/responses": responses, "/v1/messages": messages}.items():
        await post(path, body)
        assert last_prompt(chatting) == prompt
    assert await post("/v1/messages/count_tokens", messages) == {"input_tokens": len(ids)}
    assert (await post("/tokenize", chat))["tokens"] == ids


@pytest.mark.parametrize("path", SHORT)
async def test_a_stream_resumes_and_is_billed_once(chatting, path):
    chatting.replicas.faults = ["dies"]
    reply = await chatting.raw.post(path, json=SHORT[path] | {"stream": True, "explain": True})
    events = events_of(reply)
    deltas = [event["delta"] for event in events if event["type"].endswith(("k_delta", ".delta"))]
    assert "".join(d if isinstance(d, str) else d["text"] for d in deltas) == "abcdefghij"
    (first, request), (second, _) = chatting.replicas.attempts
    served = events[-2].get("served") or events[-1]["response"]["served"]
    assert (served["route"]["replica"], served["replica"]) == (first, second)
    billed = {"requests": 1, "prompt_tokens": len(request.prompt), "output_tokens": 10}
    assert await chatting.bill() == billed


async def test_cached_tokens_are_reported_in_each_dialects_way(chatting):
    chatting.replicas.cached_tokens = 16
    of_responses, of_messages = [
        (await chatting.raw.post(path, json=body)).json()["usage"] for path, body in SHORT.items()
    ]
    total = len(last_prompt(chatting))
    assert of_responses["input_tokens"] == total
    assert of_responses["input_tokens_details"]["cached_tokens"] == 16
    assert (of_messages["input_tokens"], of_messages["cache_read_input_tokens"]) == (total - 16, 16)


async def test_a_key_may_come_as_x_api_key(chatting):
    del chatting.raw.headers["authorization"]
    for path, body in (SHORT | QUERIES).items():
        for key, status in [(KEY, 200), ("lf-unknown", 401), ("", 401)]:
            reply = await chatting.raw.post(path, json=body, headers={"x-api-key": key})
            assert reply.status_code == status, path


async def test_queries_count_as_requests_and_are_billed_nothing(chatting):
    async with chatting.client() as operator:
        await operator.tenant("few").create(quotas={"requests_per_minute": len(QUERIES)})
        key = await operator.tenant("few").create_key()
    chatting.raw.headers["authorization"] = f"Bearer {key.secret}"
    for path, body in QUERIES.items():
        assert (await chatting.raw.post(path, json=body)).is_success
    for path, body in (QUERIES | SHORT).items():
        reply = await chatting.raw.post(path, json=body)
        assert (reply.status_code, reply.json()["error"]["quota"]) == (429, "requests_per_minute")
        assert "retry-after" in reply.headers
    assert not await chatting.bill()


async def test_tokenize_and_detokenize(chatting):
    async def post(path, **body):
        return (await chatting.raw.post(path, json={"model": "b"} | body)).json()

    encoding = CODEC.tokenizer.encode(text := "Hi, 京都")
    assert await post("/tokenize", prompt=text, return_token_strs=True) == {
        "model": "b",
        "count": len(encoding.ids),
        "max_model_len": CONTEXT,
        "tokens": encoding.ids,
        "token_strs": encoding.tokens,
    }
    assert await post("/detokenize", tokens=encoding.ids) == {"prompt": text}
    assert await post("/detokenize", tokens=[]) == {"prompt": ""}
    assert (await post("/tokenize", prompt=""))["tokens"] == []
    assert (await post("/tokenize", prompt="a" * (CONTEXT + 1)))["count"] == CONTEXT + 1
    for tokens in ([-1], [256], [2**64], [5] * (CONTEXT + 1)):
        assert (await post("/detokenize", tokens=tokens))["error"]["param"] == "tokens"
    for prompt in ([5], ["a", "b"], []):
        assert (await post("/tokenize", prompt=prompt))["error"]["param"].startswith("prompt")


async def test_tokens_that_spell_more_than_a_body_are_refused(chatting, monkeypatch):
    async def post(path, **body):
        return (await chatting.raw.post(path, json={"model": "b"} | body)).json()

    monkeypatch.setattr("lorafleet_cluster.gateway.inference.tokenizer.MAX_BODY_BYTES", 2000)
    assert len((await post("/detokenize", tokens=[5] * 2000))["prompt"]) == 2000
    assert (await post("/detokenize", tokens=[5] * 2001))["error"]["param"] == "tokens"
    assert (await post("/tokenize", prompt="a" * 2001))["count"] == 2001
    refusal = await post("/tokenize", prompt="a" * 2001, return_token_strs=True)
    assert refusal["error"]["param"] == "return_token_strs"
    refusal = await post("/v1/completions", prompt=[[5] * 700] * 3, echo=True, max_tokens=1)
    assert refusal["error"]["param"] == "echo"


async def test_a_value_of_any_kind_in_any_field_is_no_fault_of_ours(chatting):
    fields = "model input messages system tools tool_choice text reasoning thinking include prompt"
    fields += " output_config metadata tokens context_management n"
    odd = [0, "", [[]], {"type": []}, [{"type": {}}], [{"role": "user", "content": [7]}]]
    for path, body in (SHORT | QUERIES).items():
        for text in ("", "[]", "{", '{"messages": "\\ud800"}'):
            assert (await chatting.raw.post(path, content=text)).status_code == 400
        for name in fields.split():
            for value in odd:
                reply = await chatting.raw.post(path, json=body | {name: value})
                assert reply.status_code < 500, (path, name, value)
