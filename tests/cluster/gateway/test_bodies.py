import json

import pytest

from cluster.gateway.openai_api.bodies import ChatBody, CompletionBody
from cluster.validation import checking_a_request
from lorafleet.errors import InvalidRequestError


def chat(**fields):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]} | fields
    with checking_a_request():
        return ChatBody.model_validate_json(json.dumps(body))


def test_parameters_that_change_nothing_are_accepted():
    assert chat(n=1, presence_penalty=0.0, user="u", seed=None, tools=[], stop=None) == chat()


@pytest.mark.parametrize(
    "fields",
    [{"n": 2}, {"logit_bias": {"1": 5}}, {"tools": [{}]}, {"temprature": 0}, {"top_logprobs": 2}],
)
def test_parameters_that_would_change_the_answer_are_refused_by_name(fields):
    with pytest.raises(InvalidRequestError, match=next(iter(fields))):
        chat(**fields).to_options()


def test_other_spellings():
    parts = [{"type": "text", "text": "Hi"}]
    assert chat(messages=[{"role": "user", "content": parts}]).to_prompt() == chat().to_prompt()
    options = chat(max_completion_tokens=5, stop="x", logprobs=True).to_options()
    assert (options.max_tokens, options.stop, options.logprobs) == (5, ["x"], 0)


def test_a_message_may_carry_only_empty_extras():
    reply = {"role": "assistant", "content": "", "refusal": None, "tool_calls": []}
    assert chat(messages=[reply]).to_prompt().messages == [{"role": "assistant", "content": ""}]
    with pytest.raises(InvalidRequestError, match="tool_calls"):
        chat(messages=[reply | {"tool_calls": [{"id": "1"}]}])


@pytest.mark.parametrize(("sent", "meant"), [(False, None), (0, 0), (3, 3)])
def test_a_completions_logprobs(sent, meant):
    assert CompletionBody(model="m", prompt="Hi", logprobs=sent).logprobs == meant


@pytest.mark.parametrize(("sent", "meant"), [(["Hi"], "Hi"), ([[1, 2]], [1, 2]), ([1], [1])])
def test_a_list_of_one_prompt(sent, meant):
    assert CompletionBody(model="m", prompt=sent).to_prompt() == meant
