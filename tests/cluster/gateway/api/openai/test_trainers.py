"""Bodies as trainers send them to vLLM, and the fields that they read in its replies."""

import json

import pytest

from tests.cluster.gateway.scripted import CODEC, LETTERS, running_gateway
from tests.templates import HERMES, WEATHER

pytestmark = pytest.mark.slow

COMMON = {
    "model": "b",
    "n": 8,
    "max_tokens": 2,
    "temperature": 0.7,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "logprobs_mode": "processed_logprobs",
}
NAMES = [f"token_id:{each}" for each in LETTERS[:2]]


@pytest.fixture
async def gateway(store, tmp_path):
    async with running_gateway(store, tmp_path, template=HERMES, places=4) as gateway:
        yield gateway


async def post(gateway, route, **fields):
    async with gateway.http() as http:
        return (await http.post(route, json=COMMON | fields)).raise_for_status().json()


async def test_a_small_fleet_takes_a_batch_of_groups_as_one_request(gateway):
    async with gateway.client() as client:
        await client.tenant("default").update(quotas={"concurrent_requests": 1})
    prompts = [[1, 2, 3 + number] for number in range(32)]
    reply = await post(gateway, "/v1/completions", prompt=prompts, logprobs=0, top_k=0)

    choices = reply["choices"]
    assert [each["prompt_token_ids"] for each in choices] == [p for p in prompts for _ in range(8)]
    for choice in choices:
        assert choice["token_ids"] == LETTERS[:2]
        assert choice["logprobs"]["token_logprobs"] == [-1, -1]
        assert choice["logprobs"]["top_logprobs"] == [{name: -1} for name in NAMES]
    assert reply["usage"]["prompt_tokens"] == 32 * 3
    samplings = [request.sampling for _, request in gateway.replicas.attempts]
    assert all(each.reports_processed and each.top_k is None for each in samplings)


@pytest.mark.parametrize("is_excluded", [True, False])
async def test_a_chat_can_show_tools_and_leave_calls_in_the_text(gateway, is_excluded):
    call = f"<tool_call>{json.dumps({'name': WEATHER['name'], 'arguments': {}})}</tool_call>"
    gateway.replicas.texts.append(call)
    reply = await post(
        gateway,
        "/v1/chat/completions",
        messages=[{"role": "user", "content": "Hi"}],
        tools=[{"type": "function", "function": WEATHER}],
        tool_choice="none",
        exclude_tools_when_tool_choice_none=is_excluded,
        n=1,
        max_tokens=200,
        logprobs=True,
        top_logprobs=0,
        top_k=-1,
        cache_salt="7",
        skip_special_tokens=False,
    )
    assert (WEATHER["name"] in CODEC.tokenizer.decode(reply["prompt_token_ids"])) != is_excluded
    (choice,) = reply["choices"]
    assert choice["message"]["content"] == call
    named = [each["token"] for each in choice["logprobs"]["content"]]
    assert named == [f"token_id:{each}" for each in choice["token_ids"]]
