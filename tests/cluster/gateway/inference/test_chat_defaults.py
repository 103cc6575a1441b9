"""A body's chat becomes the prompt that transformers would make of it."""

import pytest

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.access.resolver import ResolvedModel
from lorafleet_cluster.gateway.api.openai.requests import ChatBody
from lorafleet_cluster.gateway.inference.tokenizer import ModelTokenizer
from lorafleet_cluster.gateway.time_slicing import TimeSlicer
from lorafleet_deployments.config import Pool
from lorafleet_deployments.fairness.policy import Share
from lorafleet_store.records import Base
from tests.cluster.gateway.inference.test_preprocess import prepare
from tests.cluster.gateway.scripted import CODEC
from tests.models import VOCAB_SIZE, make_tokenizer
from tests.templates import HERMES

TOKENIZER = make_tokenizer()
USER = {"role": "user", "content": "Hi"}
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}|{% endfor %}"
SWITCHED = TURNS + "{{ '<think></think>' if enable_thinking is false else reasoning_effort }}"


async def prompt_of(template, text=None, **body):
    text = CODEC.text.model_copy(update={"chat_template": template} | (text or {}))
    base = Base.model_construct(id="b", context_length=999, vocab_size=VOCAB_SIZE, text=text)
    codec = ModelTokenizer(TOKENIZER.backend_tokenizer, text, TimeSlicer(), Share("t"))
    request = ChatBody.model_validate({"model": "b", "messages": [USER]} | body).to_request()
    model = ResolvedModel("b", base, None, (Pool(name="p"),))
    prepared = await prepare(request, model, codec)
    return TOKENIZER.decode(prepared.runs[0].request.prompt)


def transformers_prompt(template, messages=(USER,), **variables):
    return TOKENIZER.apply_chat_template(
        list(messages), chat_template=template, tokenize=False, eos_token="", **variables
    )


async def test_tools_reach_the_template_as_they_were_sent():
    parameters = {"required": [], "type": "object"}
    function = {"parameters": parameters, "return": {"type": "string"}, "name": "f"}
    tools = [{"function": function | {"description": "d", "strict": True}, "type": "function"}]
    sent = [tools[0] | {"cache_control": {"type": "ephemeral"}}]
    assert await prompt_of(HERMES, tools=sent) == transformers_prompt(HERMES, tools=tools)


async def test_so_do_variables_and_the_fields_of_messages():
    template = TURNS + "{{ messages[1].thinking }}{{ style }}{{ documents | tojson }}"
    earlier = {"role": "assistant", "content": "a", "reasoning_content": "b", "thinking": "c"}
    messages = [USER | {"cache_control": {"type": "ephemeral"}, "id": 1}, earlier, USER]
    variables = {"style": "brief", "documents": [{"text": "é"}]}
    found = await prompt_of(template, messages=messages, chat_template_kwargs=variables)
    assert found == transformers_prompt(template, messages, **variables)


async def test_reasoning_is_another_name_for_reasoning_content():
    earlier = {"role": "assistant", "content": "a", "reasoning": "b"}
    assert await prompt_of(TURNS, messages=[earlier]) == "assistant: ba|"


async def test_a_versions_defaults_fill_in_what_a_chat_leaves_out():
    template = TURNS + "{{ a }}{{ b }}"
    text = {"system_prompt": "Rhyme", "template_variables": {"a": 1, "b": 2}}
    assert await prompt_of(template, text) == "system: Rhyme|user: Hi|12"
    own = {"messages": [{"role": "developer", "content": ""}], "chat_template_kwargs": {"b": 3}}
    assert await prompt_of(template, text, **own) == "system: |13"


@pytest.mark.parametrize(
    ("template", "effort", "ending"),
    [
        (SWITCHED, "none", "<think></think>"),
        (SWITCHED, "high", "high"),
        (TURNS + "<think>", "none", "<think>\n</think>\n\n"),
        (TURNS + "{# thinking, in <think> #}", "none", "<think>\n\n</think>\n\n"),
        (TURNS + "{{ 'Use <think> tags.' if thinking }}", "none", ""),
        (TURNS, "none", ""),
    ],
)
async def test_an_effort_switches_thinking(template, effort, ending):
    assert await prompt_of(template, reasoning_effort=effort) == f"user: Hi|{ending}"


async def test_an_effort_that_no_template_would_read_is_refused():
    with pytest.raises(InvalidRequestError, match="has no reasoning"):
        await prompt_of(TURNS, reasoning_effort="high")
