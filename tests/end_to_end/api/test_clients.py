"""OpenAI's and Anthropic's clients and the Agents SDK, unchanged, on a model that calls tools."""

import agents
import anthropic
import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import models
from tests.end_to_end.api.test_openai_tools import Trip
from tests.templates import showing_tools

pytestmark = pytest.mark.slow

QUESTION, RESULT, ANSWER = "Rain in Oslo?", "Wet", "Take a coat."
ASKED = [{"role": "user", "content": QUESTION}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Tells the weather."}
# It shows only a tool's description, so that each client's spelling of a schema is the same prompt.
CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
TEMPLATE = (
    showing_tools(f"<tool_call>\n{CALL}\n</tool_call>")
    .replace("tool | tojson", "tool.function.description")
    .replace("assistant\n", "assistant{{ '\\n\\n' }}")  # as an earlier turn begins
)


@pytest.fixture(scope="module")
def forecaster(new_tenant, base, tmp_path_factory):
    """It has learnt to call the tool, and to answer after its result. It is greedy by default."""
    tokenizer = models.make_tokenizer()
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": RESULT},
        {"role": "assistant", "content": ANSWER},
    ]
    chat = {"tools": [{"function": TOOL}], "chat_template": TEMPLATE}
    prompt = tokenizer.apply_chat_template(ASKED, **chat)["input_ids"]
    whole = tokenizer.apply_chat_template(ASKED + turns, **chat)["input_ids"]
    assert whole[: len(prompt)] == prompt
    torch.manual_seed(0)
    model = get_peft_model(models.load_base(base), LoraConfig(target_modules=models.PROJECTIONS))
    models.learn_by_heart(model, prompt, whole[len(prompt) :], learning_rate=0.02)
    model.save_pretrained(folder := tmp_path_factory.mktemp("forecaster"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    tenant = new_tenant("forecasters")
    tenant.client.model("forecaster").push(folder)
    tenant.prompt = prompt
    return tenant


async def test_the_agents_sdk_calls_a_tool_and_answers(fleet, forecaster):
    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        cities.append(city)
        return RESULT

    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="Forecaster", model="forecaster", tools=[weather])
    async with openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key=forecaster.key) as client:
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
        whole = await agents.Runner.run(agent, QUESTION, run_config=config)
        streamed = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        async for _ in streamed.stream_events():
            pass
    assert (whole.final_output, streamed.final_output, cities) == (ANSWER, ANSWER, ["Oslo"] * 2)


def test_anthropics_client_calls_a_tool_and_answers(fleet, forecaster):
    request = {"model": "forecaster", "tools": [TOOL | {"input_schema": PARAMETERS}]}
    with anthropic.Anthropic(base_url=fleet.url, api_key=forecaster.key) as client:
        count = client.messages.count_tokens(messages=ASKED, **request)
        with client.messages.stream(messages=ASKED, max_tokens=200, **request) as stream:
            (call,) = stream.get_final_message().content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        reply = client.messages.create(messages=ASKED + turns, max_tokens=200, **request)
    assert count.input_tokens == len(forecaster.prompt)
    assert (call.name, call.input) == ("weather", {"city": "Oslo"})
    assert (reply.content[0].text, reply.model) == (ANSWER, "forecaster@1")


def test_each_clients_helpers_parse_json_output(fleet, api):
    request = {"model": "support", "extra_body": {"seed": 1}}
    trip = api.chat.completions.parse(messages=ASKED, response_format=Trip, **request)
    trips = [api.responses.parse(input=QUESTION, text_format=Trip, **request).output_parsed]
    with api.responses.stream(input=QUESTION, text_format=Trip, **request) as stream:
        trips.append(stream.get_final_response().output_parsed)
    with anthropic.Anthropic(base_url=fleet.url, api_key=fleet.key) as client:
        reply = client.messages.parse(messages=ASKED, max_tokens=500, output_format=Trip, **request)
    assert trips == [trip.choices[0].message.parsed] * 2
    assert isinstance(trips[0], Trip)
    assert isinstance(reply.parsed_output, Trip)
