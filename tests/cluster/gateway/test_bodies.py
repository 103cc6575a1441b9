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
        chat(**fields)


def test_other_spellings():
    parts = [{"type": "text", "text": "Hi"}]
    assert chat(messages=[{"role": "user", "content": parts}]).to_prompt() == chat().to_prompt()
    assert chat(max_completion_tokens=5, stop="x") == chat(max_tokens=5, stop=["x"])


@pytest.mark.parametrize(("sent", "meant"), [(["Hi"], "Hi"), ([[1, 2]], [1, 2]), ([1], [1])])
def test_a_list_of_one_prompt(sent, meant):
    assert CompletionBody(model="m", prompt=sent).to_prompt() == meant
