"""The HTTP API, through OpenAI's own client."""

import openai
import pytest

from tests import models

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "support", "max_tokens": 40, "temperature": 0}
EXTENSIONS = {"extra_body": {"ignore_eos": True, "return_token_ids": True}}


@pytest.fixture
def api(fleet):
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key=fleet.key, max_retries=0) as api:
        yield api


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


def test_models(api):
    assert {"tiny", "support"} <= {model.id for model in api.models.list()}


def test_errors_arrive_as_openais_own(api):
    with pytest.raises(openai.NotFoundError):
        api.chat.completions.create(model="nobody", messages=MESSAGES, stream=True)
    with pytest.raises(openai.BadRequestError, match="reasoning_effort: Not supported"):
        api.chat.completions.create(messages=MESSAGES, reasoning_effort="high", **GREEDY)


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
