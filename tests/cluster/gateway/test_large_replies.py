"""A large reply is right, and the loop goes round while it is made. A slice here is one step."""

import asyncio
import json
from contextlib import asynccontextmanager
from string import ascii_lowercase

import grpc
import pytest

from lorafleet.errors import TenantSuspendedError
from lorafleet_cluster.gateway.api.dialect import GenerationResponse
from lorafleet_cluster.gateway.api.grpc import inference as over_grpc
from lorafleet_cluster.gateway.api.openai import responses as written
from lorafleet_cluster.gateway.events import Logprobs
from lorafleet_cluster.gateway.inference.postprocess import PART_LOGPROBS
from lorafleet_deployments.protocol import EngineOutput, Token
from lorafleet_deployments.replica.requests import ReplicaOutput
from tests.cluster.gateway.scripted import KEY, LETTERS, running_gateway

pytestmark = pytest.mark.slow

PROMPT, TEXT, N = ascii_lowercase * 6, ascii_lowercase * 4, 3
TOP = tuple((each, -1.0) for each in LETTERS[:20])
OPTIONS = {"max_tokens": len(TEXT), "n": N}
MOST_AT_ONCE = 2500  # log-probabilities, of the 6,500 that the smallest reply here has


async def all_at_once(request, *_):
    """As when a replica's outputs have piled up."""
    tokens = tuple(Token(LETTERS[at % 26], -at, TOP) for at in range(request.max_tokens))
    is_scored = request.sampling.prompt_logprobs is not None
    prompt = tuple(Token(each, -2.0, TOP) for each in request.prompt if is_scored)
    yield ReplicaOutput("r1", None, EngineOutput(tokens, "length", prompt), {})


@pytest.fixture
async def gateway(store, tmp_path, monkeypatch):
    monkeypatch.setattr("lorafleet_cluster.gateway.time_slicing.SLICE_S", 1e-9)
    async with (
        running_gateway(store, tmp_path, template="{{ messages[0].content }}") as gateway,
        in_pieces(monkeypatch),
    ):
        gateway.replicas.generate = all_at_once
        yield gateway


@asynccontextmanager
async def in_pieces(monkeypatch):
    """Counts the log-probabilities that are made or written in each round of the loop."""
    counts = [0]

    def counting(function, weight=1):
        def counted(*arguments):
            if not counts[-1]:
                asyncio.get_running_loop().call_soon(counts.append, 0)
            counts[-1] += weight
            return function(*arguments)

        return counted

    monkeypatch.setattr(Logprobs, "append", counting(Logprobs.append, 1 + len(TOP)))
    monkeypatch.setattr(over_grpc, "_logprob", counting(over_grpc._logprob))
    monkeypatch.setattr(written, "_token_name", counting(written._token_name))
    yield
    assert max(counts) <= MOST_AT_ONCE


def events(response):
    return [json.loads(line[6:]) for line in response.text.split("\n\n") if line[6:7] == "{"]


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_over_grpc(gateway, is_streamed):
    options = OPTIONS | {"logprobs": 20, "echo": True}
    async with gateway.client() as client:
        if is_streamed:
            parts = [part async for part in client.model("b").stream_complete(PROMPT, **options)]
            assert max(21 * len(part.logprobs) for part in parts) <= PART_LOGPROBS
        else:
            parts = await client.model("b").complete_many([PROMPT], **options)
    for index in range(N):
        own = [part for part in parts if part.index == index]
        assert "".join(part.text for part in own) == PROMPT + TEXT
        assert "".join(token.text for token in own[0].prompt_logprobs) == PROMPT
        rated = [(t.logprob, t.text_offset, len(t.top)) for p in own for t in p.logprobs or ()]
        assert rated == [(-at, len(PROMPT) + at, 20) for at in range(len(TEXT))]
        assert (own[-1].finish_reason, own[-1].usage.output_tokens) == ("length", len(TEXT))


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_a_completion(gateway, is_streamed):
    body = {"model": "b", "prompt": PROMPT, "logprobs": 20, "echo": True, "stream": is_streamed}
    async with gateway.http() as http:
        response = await http.post("/v1/completions", json=body | OPTIONS)
    replies = events(response) if is_streamed else [response.json()]
    for index in range(N):
        own = [c["logprobs"] for each in replies for c in each["choices"] if c["index"] == index]
        lists = {name: [item for each in own for item in each[name]] for name in own[0]}
        assert "".join(lists["tokens"]) == PROMPT + TEXT
        assert lists["text_offset"] == list(range(len(PROMPT + TEXT)))
        of_the_prompt = [None] + [-2] * (len(PROMPT) - 1)
        assert lists["token_logprobs"] == of_the_prompt + [-at for at in range(len(TEXT))]
        assert lists["top_logprobs"][0] is None
        assert all(len(top) >= 20 for top in lists["top_logprobs"][1:])


async def test_a_chat(gateway):
    body = {"model": "b", "messages": [{"role": "user", "content": "ab"}], "return_token_ids": True}
    async with gateway.http() as http:
        rated = {"logprobs": True, "top_logprobs": 20}
        response = await http.post("/v1/chat/completions", json=body | OPTIONS | rated)
    reply = response.json()
    assert int(response.headers["content-length"]) == len(response.content)
    assert (reply["prompt_token_ids"], reply["usage"]["total_tokens"]) == (LETTERS[:2], 2 + 3 * 104)
    for index, choice in enumerate(reply["choices"]):
        assert (choice["index"], choice["message"]["content"]) == (index, TEXT)
        assert (choice["token_ids"], choice["served"]["replica"]) == (LETTERS * 4, "r1")
        assert "".join(each["token"] for each in choice["logprobs"]["content"]) == TEXT


async def test_an_error_never_lands_inside_an_event(gateway, monkeypatch):
    async def stopping(response, send, is_last=False):
        if not is_last:
            asyncio.get_running_loop().call_soon(
                gateway.parts.abort_requests, TenantSuspendedError()
            )
        await flush(response, send, is_last)

    flush = GenerationResponse._flush
    monkeypatch.setattr(GenerationResponse, "_flush", stopping)
    body = {"model": "b", "prompt": PROMPT * 4, "logprobs": 20, "echo": True, "stream": True}
    async with gateway.http() as http:
        first, last = events(await http.post("/v1/completions", json=body | OPTIONS))
    assert first["choices"][0]["text"].startswith(PROMPT * 4)
    assert last["error"]["code"] == "tenant_suspended"


async def test_a_grpc_body_that_is_no_request_is_the_callers_error(gateway):
    async with grpc.aio.insecure_channel(f"127.0.0.1:{gateway.grpc_port}") as channel:
        generate = channel.unary_unary("/lorafleet.v1.InferenceService/Generate")
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await generate(b"\xff", metadata=[("authorization", f"Bearer {KEY}")])
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
