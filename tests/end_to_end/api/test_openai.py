"""The HTTP API, through OpenAI's own client."""

import json

import openai
import pytest
import torch

from tests import models

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "support", "max_tokens": 40, "temperature": 0}
EXTENSIONS = {"extra_body": {"ignore_eos": True, "return_token_ids": True}}
TOKENIZER = models.make_tokenizer()


def favouring(text, bias=100):
    return dict.fromkeys(TOKENIZER.encode(text), bias)


def test_completion(api, base, adapter):
    expected = models.greedy(models.load_peft(base, adapter), [5, 6, 7], 40)
    reply = api.completions.create(prompt=[5, 6, 7], logprobs=2, **GREEDY, **EXTENSIONS)
    (choice,) = reply.choices
    assert (choice.prompt_token_ids, choice.token_ids) == ([5, 6, 7], expected.token_ids)
    assert choice.logprobs.token_logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert [max(top.values()) for top in choice.logprobs.top_logprobs] == (
        choice.logprobs.token_logprobs
    )
    assert (reply.model, choice.finish_reason) == ("support@1", "length")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (3, 43)

    chunks = list(api.completions.create(prompt=[5, 6, 7], stream=True, **GREEDY, **EXTENSIONS))
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == choice.token_ids


def test_chat(api, client):
    expected = client.model("support").chat(MESSAGES, max_tokens=40, temperature=0, ignore_eos=True)
    request = {"messages": MESSAGES, **GREEDY, **EXTENSIONS}
    reply = api.chat.completions.create(logprobs=True, top_logprobs=3, **request)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert len(reply.prompt_token_ids) == expected.usage.prompt_tokens
    assert [len(token.top_logprobs) for token in choice.logprobs.content] == [3] * 40

    *chunks, last = api.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **request
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert chunks[-1].choices[0].finish_reason == "length"
    assert (last.choices, last.usage.completion_tokens) == ([], 40)


def test_several_prompts_with_several_answers_each(api):
    request = {"model": "support", "max_tokens": 30, "seed": 7, **EXTENSIONS}
    prompts = [[5, 6, 7], [8, 9]]
    reply = api.completions.create(prompt=prompts, n=3, **request)
    texts = [choice.text for choice in reply.choices]
    assert len(set(texts)) == 6
    assert [choice.prompt_token_ids for choice in reply.choices] == sorted(prompts * 3)
    assert texts[::3] == [
        api.completions.create(prompt=p, **request).choices[0].text for p in prompts
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 180)

    *chunks, last = api.completions.create(
        prompt=prompts, n=3, stream=True, stream_options={"include_usage": True}, **request
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert ["".join(c.text for c in choices if c.index == i) for i in range(6)] == texts
    assert all(chunk.to_dict()["usage"] is None for chunk in chunks)
    assert last.usage == reply.usage
    assert {chunk.id for chunk in chunks} == {last.id}


def test_leaving_aborts_every_answer(api, fleet):
    with api.completions.create(
        model="support", prompt="Hi", n=6, max_tokens=30_000, stream=True, **EXTENSIONS
    ) as chunks:
        next(chunks)
    fleet.wait_until_idle()


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_rates_the_prompt_as_peft_does(api, base, adapter, max_tokens):
    text = "Once é 字"
    ids = TOKENIZER.encode(text)
    logprobs = models.load_peft(base, adapter)(torch.tensor([ids])).logits[0].log_softmax(-1)
    expected = [logprobs[n, token].item() for n, token in enumerate(ids[1:])]
    request = GREEDY | {"max_tokens": max_tokens, "echo": True, "logprobs": 1}
    reply = api.completions.create(prompt=[text], **request)
    (choice,) = reply.choices
    first, *rest = choice.logprobs.token_logprobs
    assert (first, len(rest)) == (None, len(expected) + max_tokens)
    assert rest[: len(expected)] == pytest.approx(expected, abs=1e-3)
    assert choice.text.startswith(text) if max_tokens else choice.text == text
    assert choice.logprobs.tokens[len(ids) - 1] == "bytes:\\x97"
    assert choice.logprobs.text_offset[len(ids) - 1 :][:2] == [7, 8][: 1 + max_tokens]
    assert (reply.usage.completion_tokens, choice.finish_reason) == (max_tokens, "length")


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 2}]
)
def test_penalties_lessen_repetition(api, penalty):
    def variety(**fields):
        request = GREEDY | {"prompt": "Hi", "logit_bias": favouring("0123456789")}
        return len(set(api.completions.create(**request, extra_body=fields).choices[0].text[:12]))

    assert variety(**penalty) > variety()


def test_characters_made_of_several_tokens(api):
    only = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": "é字👋"}}}
    request = {"messages": MESSAGES, "response_format": only, "logprobs": True, **GREEDY}
    choices = [chunk.choices[0] for chunk in api.chat.completions.create(stream=True, **request)]
    assert "".join(choice.delta.content for choice in choices) == '"é字👋"'
    tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == '"é字👋"<|end|>'
    (choice,) = api.chat.completions.create(stop="字👋", **request).choices
    assert (choice.message.content, choice.finish_reason) == ('"é', "stop")


def test_a_reply_explains_itself(api, client):
    request = {"prompt": "Hi", "extra_body": {"explain": True, "ignore_eos": True}, **GREEDY}
    whole = api.completions.create(**request)
    assert whole.id == f"cmpl-{whole._request_id}"
    *chunks, last = api.completions.create(stream=True, **request)
    assert not any("served" in chunk.to_dict() for chunk in chunks)
    digest = client.model("support").complete("Hi", max_tokens=1).served.digest
    for served in (whole.served, last.served):
        assert (served["digest"], served["quantization"]) == (digest, None)
        assert served["tier"] in ("slot", "host", "disk", "store")
        assert served["route"]["replica"] == served["replica"]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("completions", {"prompt": "Hi", "max_tokens": 9}),
        (
            "chat/completions",
            {
                "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
                "max_completion_tokens": 9,
            },
        ),
    ],
)
def test_requests_like_guidellms(http, route, fields):
    assert http.get("/health").status_code == 200
    body = {"model": "support", "stream": True, "stop": None, "ignore_eos": True} | fields
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    *_, last, done = http.post(f"/v1/{route}", json=body).text.strip().split("\n\n")
    assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == 9
    assert done == "data: [DONE]"


def test_models(api):
    listed = {model.id: model for model in api.models.list()}
    assert [api.models.retrieve(name) for name in ("tiny", "support")] == [
        listed["tiny"],
        listed["support"],
    ]
    assert api.models.retrieve("support@1").parent == "tiny"
    with pytest.raises(openai.NotFoundError, match="no adapter"):
        api.models.retrieve("acme/nobody")


def test_errors_arrive_as_openais_own(api):
    with pytest.raises(openai.NotFoundError):
        api.chat.completions.create(model="nobody", messages=MESSAGES, stream=True)
    with pytest.raises(openai.BadRequestError, match="Leave out reasoning_effort"):
        api.chat.completions.create(messages=MESSAGES, reasoning_effort="high", **GREEDY)
    unenforced = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"not": {}}}}
    for param, fields in [
        ("response_format", {"response_format": unenforced}),
        ("prompt", {"prompt": ["a"] * 1025}),
        ("logprobs", {"prompt": [5] * 30_000, "echo": True, "logprobs": 20}),
    ]:
        with pytest.raises(openai.BadRequestError) as error:
            api.completions.create(prompt="Hi", extra_body=fields, **GREEDY)
        assert (error.value.param, error.value.type) == (param, "invalid_request_error")
        assert error.value.request_id


@pytest.mark.parametrize(("path", "status"), [("/v1/embeddings", 404), ("/v1/completions", 405)])
def test_a_wrong_route_gets_the_same_shape(http, path, status):
    response = http.get(path)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"model": 1}', pytest.param(b" " * (5 << 20), id="huge")]
)
def test_malformed_bodies(http, body):
    response = http.post("/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_request")


def test_only_the_probes_are_open(fleet):
    with fleet.http(key="") as http:
        assert [http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
        assert http.get("/v1/models").status_code == 401
        assert http.post("/v1/completions").status_code == 401
        assert http.post("/v1/chat/completions").status_code == 401
