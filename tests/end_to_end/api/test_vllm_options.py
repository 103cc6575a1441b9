"""vLLM's options through the SDK and in streams. `test_like_vllm.py` holds HTTP to vLLM itself."""

import math

import pytest

import lorafleet
from tests import models

pytestmark = pytest.mark.slow

TOKENIZER = models.make_tokenizer()
BEGUN = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "It is "}]
GREEDY = {"max_tokens": 12, "temperature": 0}
A, B = TOKENIZER.convert_tokens_to_ids(list("ab"))


@pytest.mark.parametrize(
    "options",
    [
        {"min_tokens": 5, "logit_bias": {0: 100}},
        {"stop": ["aa"], "include_stop_str_in_output": True, "logit_bias": {A: 100}},
        {"add_generation_prompt": False, "add_special_tokens": True},
        {"continue_final_message": True},
        {"truncate_prompt_tokens": 4, "priority": -1, "cache_salt": "salt"},
        {"structured_outputs": {"regex": "[0-9]{3}"}},
        {"structured_outputs": {"choice": ("yes", "no")}},
        {"structured_outputs": {"grammar": 'root ::= "x" [0-9]'}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_sdk_gets_what_a_stream_over_http_does(client, api, options):
    answer = client.model("support").chat(BEGUN, return_prompt_token_ids=True, **GREEDY, **options)
    first, *rest = api.chat.completions.create(
        model="support",
        messages=BEGUN,
        stream=True,
        extra_body=options | {"return_token_ids": True},
        **GREEDY,
    )
    assert answer.prompt_token_ids == first.prompt_token_ids
    assert answer.text == "".join(chunk.choices[0].delta.content for chunk in rest)
    assert answer.text != client.model("support").chat(BEGUN, **GREEDY).text


def test_each_answer_has_its_prompts_logprobs_and_no_echo(client):
    model = client.model("support")
    echoed = model.complete("Hello there", echo=True, logprobs=2, max_tokens=0)
    answers = model.complete_many(["Hello there"], n=2, prompt_logprobs=2, **GREEDY)
    for answer in answers:
        assert (answer.text, answer.logprobs) == (model.complete("Hello there", **GREEDY).text, [])
        assert answer.prompt_logprobs == echoed.prompt_logprobs
    assert all(token.rank for token in echoed.prompt_logprobs[1:])


def test_processed_logprobs_reach_the_sdk_and_http_alike(client, api):
    model, mode = client.model("support"), {"logprobs_mode": "processed_logprobs"}
    options = {"max_tokens": 1, "temperature": 0.5, "logprobs": 3, "seed": 1}
    raw = model.complete([A, B], prompt_logprobs=1, top_k=2, **options)
    processed = model.complete([A, B], prompt_logprobs=1, top_k=2, **options, **mode)
    first, second, _ = (each.logprob / 0.5 for each in raw.logprobs[0].top)
    total = math.log(math.exp(first) + math.exp(second))
    expected = pytest.approx([first - total, second - total, -9999], abs=1e-4)
    assert [each.logprob for each in processed.logprobs[0].top] == expected
    assert processed.prompt_logprobs == raw.prompt_logprobs

    extras = mode | {"top_k": 2, "return_tokens_as_token_ids": True}
    reply = api.completions.create(model="support", prompt=[A, B], extra_body=extras, **options)
    assert list(reply.choices[0].logprobs.top_logprobs[0].values()) == expected


def test_a_repeated_prompt_is_reported_as_cached(client):
    ask = client.model("support").complete
    cached = [ask([B] * 200, max_tokens=1, cache_salt="s").usage.cached_tokens for _ in range(3)]
    assert (cached[0], cached[-1]) == (0, 192)  # it has two replicas to find


@pytest.mark.parametrize("trim", ["", " | trim"])
def test_an_adapters_own_template_and_tokenizer_take_them_too(new_tenant, base, tmp_path, trim):
    tokenizer = models.make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.chat_template = "!" + models.CHAT_TEMPLATE.replace(".content", f".content{trim}")
    models.make_resized_adapter(base, tmp_path, models.VOCAB_SIZE + 64, tokenizer)
    model = new_tenant(f"own-template-{len(trim)}").client.model("own")
    model.push(tmp_path)

    def prompt_ids(**options):
        answer = model.chat(BEGUN, max_tokens=1, return_prompt_token_ids=True, **options)
        return answer.prompt_token_ids

    for options in ({"add_generation_prompt": False}, {"continue_final_message": True}):
        expected = tokenizer.apply_chat_template(BEGUN, **options)["input_ids"]
        assert prompt_ids(**options) == expected
        assert prompt_ids(truncate_prompt_tokens=5, **options) == expected[-5:]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "Leave out ignore_eos"),
        ({"structured_outputs": {"regex": "a"}, "json_schema": {}}, "not both"),
        ({"structured_outputs": {"regex": "a"}, "tools": [{"name": "f"}]}, "no room for calls"),
        ({"structured_outputs": {"choice": "ab"}}, "list of strings"),
        ({"structured_outputs": {"choice": []}}, "exactly one"),
        ({"truncate_prompt_tokens": 0}, "must be from 1"),
        ({"logprobs_mode": "raw_logits"}, "processed_logprobs"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(client, options, problem):
    with pytest.raises(lorafleet.InvalidRequestError, match=problem):
        client.model("support").chat(BEGUN, **GREEDY, **options)
