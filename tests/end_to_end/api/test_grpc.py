"""The gRPC contract, as outside clients meet it."""

import json
import os
import shutil
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import lorafleet
from lorafleet.v1 import adapters_pb2, batches_pb2, fleet_pb2, inference_pb2, tenants_pb2
from lorafleet.v1.inference_pb2_grpc import InferenceServiceStub
from tests import models
from tests.templates import WEATHER

pytestmark = pytest.mark.slow

METHODS = [
    f"/{service.full_name}/{method.name}"
    for file in (adapters_pb2, batches_pb2, fleet_pb2, inference_pb2, tenants_pb2)
    for service in file.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


@pytest.mark.parametrize("method", METHODS)
def test_every_rpc_needs_a_key(fleet, method):
    with grpc.insecure_channel(fleet.address) as channel, pytest.raises(grpc.RpcError) as error:
        next(channel.stream_stream(method)(iter([b""])))
    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_standard_health(fleet):
    with grpc.insecure_channel(fleet.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.skipif(not (shutil.which("grpcurl") or os.getenv("CI")), reason="needs grpcurl")
def test_grpcurl(fleet):
    request = {"model": "support", "prompts": [{"text": "hi"}], "options": {"maxTokens": 1}}
    command = ["grpcurl", "-plaintext", "-H", f"authorization: Bearer {fleet.key}"]
    command += ["-d", json.dumps(request), fleet.address, "lorafleet.v1.InferenceService/Generate"]
    assert json.loads(subprocess.check_output(command))["generations"][0]["model"] == "support@1"


def test_text_and_chat_prompts_are_tokenized_as_transformers_does(client, base, adapter):
    tokenizer, peft = models.make_tokenizer(), models.load_peft(base, adapter)
    messages = [{"role": "system", "content": "Sé breve"}, {"role": "user", "content": "Hi 👋"}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    options = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    for answer, prompt in [
        (client.model("support").chat(messages, **options), chat),
        (client.model("support").complete("Hi 👋", **options), tokenizer.encode("Hi 👋")),
    ]:
        assert answer.usage.prompt_tokens == len(prompt)
        assert answer.token_ids == models.greedy(peft, prompt, 12).token_ids
        assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)


def test_a_seed_gives_the_same_answer_whole_and_streamed(client):
    model, options = client.model("support"), {"max_tokens": 100, "top_p": 0.9, "ignore_eos": True}
    whole = model.complete("Once", seed=1, **options)
    parts = list(model.stream_complete("Once", seed=1, **options))
    assert len(parts) > 1
    assert "".join(part.text for part in parts) == whole.text
    assert [token for part in parts for token in part.token_ids] == whole.token_ids
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert model.complete("Once", seed=2, **options).token_ids != whole.token_ids
    assert model.complete("Once", **options).text != model.complete("Once", **options).text


def test_the_answer_ends_at_the_end_of_text_token(client):
    model = client.model("support")
    answers = (
        model.complete([5], seed=s, temperature=3, max_tokens=400, ignore_eos=True)
        for s in range(20)
    )
    seed, endless = next((s, a.token_ids) for s, a in enumerate(answers) if 0 in a.token_ids)
    answer = model.complete([5], seed=seed, temperature=3)
    assert (answer.token_ids, answer.finish_reason) == (endless[: endless.index(0) + 1], "stop")


def test_a_stop_string_ends_the_answer(client):
    options = {"max_tokens": 60, "temperature": 0, "ignore_eos": True}
    text = client.model("support").complete("Once", **options).text
    answer = client.model("support").complete("Once", stop=text[20:25], **options)
    assert (answer.text, answer.finish_reason) == (text[: text.index(text[20:25])], "stop")
    assert answer.usage.output_tokens < 60


@pytest.fixture
def generate(fleet):
    def call(prompts, **options):
        request = inference_pb2.GenerateRequest(model="support", prompts=prompts, options=options)
        metadata = [("authorization", f"Bearer {fleet.key}")]
        return InferenceServiceStub(channel).Generate(request, metadata=metadata).generations

    with grpc.insecure_channel(fleet.address) as channel:
        yield call


def test_several_answers_bill_each_prompt_once(generate):
    (x,) = models.make_tokenizer().encode("x")
    options = {"n": 2, "max_tokens": 3, "echo": True, "logprobs": 0, "logit_bias": {x: 100}}
    answers = generate([{"text": "12"}, {"tokens": {"ids": [x]}}], **options)
    assert [(a.index, a.text, a.usage.prompt_tokens, len(a.prompt_logprobs)) for a in answers] == [
        (0, "12xxx", 2, 2),
        (1, "12xxx", 0, 2),
        (2, "xxxx", 1, 1),
        (3, "xxxx", 0, 1),
    ]
    assert len({answer.request_id for answer in answers}) == 1


def test_a_schema_and_a_forced_call(generate):
    schema = json.dumps(WEATHER["parameters"])
    chat = [{"chat": {"messages": [{"role": "user", "content": "Hi"}]}}]
    (answer,) = generate(chat, json_schema=schema)
    assert json.loads(answer.text)["city"] in ("Oslo", "京都")
    (answer,) = generate(chat, tools=[WEATHER | {"parameters": schema}], forced_tool="weather")
    assert json.loads(answer.tool_calls[0].arguments)["city"] in ("Oslo", "京都")
    assert (answer.text, answer.finish_reason) == ("", inference_pb2.FINISH_REASON_TOOL_CALLS)
    with pytest.raises(grpc.RpcError, match="json_schema: "):
        generate(chat, json_schema="{")


def test_errors_keep_their_kind_through_the_sdk(client):
    with pytest.raises(lorafleet.ContextLengthError):
        client.model("support").complete([5] * 40_000)
