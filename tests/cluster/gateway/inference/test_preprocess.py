from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.access.resolver import ResolvedModel
from lorafleet_cluster.gateway.inference.preprocess import (
    NO_DEFAULTS,
    Preprocessor,
    sampling_defaults,
)
from lorafleet_cluster.gateway.request import Chat, InferenceRequest
from lorafleet_deployments.config import BaseSource, Pool
from lorafleet_deployments.protocol import EngineOutput, Token
from lorafleet_store.records import Base, Content, SamplingDefaults
from tests.cluster.gateway.inference.test_postprocess import codec_of, ids, sentencepiece
from tests.cluster.gateway.scripted import CODEC

BASE = Base.model_construct(id="b", context_length=100, vocab_size=256, text=CODEC.text)


async def prepare(request, model, tokenizer=CODEC, defaults=NO_DEFAULTS):
    tokenizers = SimpleNamespace(get=AsyncMock(return_value=tokenizer))
    preprocessor = Preprocessor(tokenizers, {"b": BaseSource(model="b", sampling=defaults)})
    return await preprocessor.prepare(request, model, tokenizer.share, "r")


async def prepared_for(hardware=("cpu",), defaults=NO_DEFAULTS, prompts=([1, 2],), **options):
    pools = tuple(Pool(name=each, hardware=each) for each in hardware)
    request = InferenceRequest(model="b", prompts=prompts, **options)
    return await prepare(request, ResolvedModel("b", BASE, None, pools), defaults=defaults)


async def pools_for(hardware, **options):
    return [pool.name for pool in (await prepared_for(hardware, **options)).runs[0].model.pools]


@pytest.mark.parametrize(
    ("options", "pools"),
    [
        ({}, ["hpu", "cuda", "cpu"]),
        ({"presence_penalty": 1}, ["cuda", "cpu"]),
        ({"temperature": 3}, ["cpu"]),
    ],
)
async def test_a_request_goes_only_to_pools_that_honour_its_options(options, pools):
    assert await pools_for(["hpu", "cuda", "cpu"], **options) == pools


@pytest.mark.parametrize(
    ("param", "options"),
    [
        ("prompt", {"prompts": [[1, 256]]}),
        ("logit_bias", {"logit_bias": {256: -100}}),
        ("stop_token_ids", {"stop_token_ids": [256]}),
    ],
)
async def test_an_unused_added_token_needs_a_pool_that_has_its_rows(param, options):
    async def pools_among(hardware, **options):
        request = InferenceRequest(model="a", **{"prompts": [[1, 255]]} | options)
        pools = tuple(Pool(name=each, hardware=each) for each in hardware)
        model = ResolvedModel(
            "a@1", BASE, Content.model_construct(digest="", vocab_size=257), pools
        )
        return [pool.name for pool in (await prepare(request, model)).runs[0].model.pools]

    assert await pools_among(["cuda", "cpu"]) == ["cuda", "cpu"]
    assert await pools_among(["cuda", "cpu"], **options) == ["cpu"]
    with pytest.raises(InvalidRequestError, match=f"The {param} has the token 256, which a@1"):
        await pools_among(["cuda"], **options)


async def test_options_that_no_pool_honours_are_refused_before_they_queue():
    with pytest.raises(InvalidRequestError, match="Gaudi, which does not support logit_bias"):
        await pools_for(["hpu"], logit_bias={3: 1})


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 98), ({"logprobs": 0}, 98), ({"logprobs": 4}, 40), ({"logprobs": 4, "n": 4}, 10)],
)
async def test_answers_end_at_the_limit_on_their_logprobs(monkeypatch, options, most):
    monkeypatch.setattr("lorafleet_cluster.gateway.inference.preprocess.MAX_ANSWER_LOGPROBS", 200)
    for max_tokens in (None, most):
        prepared = await prepared_for(max_tokens=max_tokens, **options)
        assert {run.request.max_tokens for run in prepared.runs} == {most}
    with pytest.raises(InvalidRequestError, match=f"max_tokens to {most} or less"):
        await prepared_for(max_tokens=most + 1, **options)


@pytest.mark.parametrize(
    ("limit", "options"), [("MAX_REPLY_TOKENS", {}), ("MAX_BARE_LOGPROBS", {"logprobs": 0})]
)
async def test_many_answers_share_a_limit_on_their_tokens(monkeypatch, limit, options):
    monkeypatch.setattr(f"lorafleet_cluster.gateway.inference.preprocess.{limit}", 200)
    prepared = await prepared_for(n=10, **options)
    assert {run.request.max_tokens for run in prepared.runs} == {20}
    with pytest.raises(InvalidRequestError, match=r"over 200 .* max_tokens to 20 or less"):
        await prepared_for(n=10, max_tokens=21, **options)


@pytest.mark.parametrize("option", ["echo", "return_prompt_token_ids"])
async def test_answers_repeat_only_so_much_of_their_prompt(monkeypatch, option):
    monkeypatch.setattr("lorafleet_cluster.gateway.inference.preprocess.MAX_REPLY_TOKENS", 200)
    await prepared_for(n=100, **{option: True})
    with pytest.raises(InvalidRequestError, match="would repeat 202 tokens"):
        await prepared_for(n=101, **{option: True})


@pytest.mark.parametrize(("n", "sizes"), [(1, [2, None, 2]), (2, [4, 4, 2, 2, 4, 4])])
async def test_answers_to_the_same_prompt_are_a_group(n, sizes):
    prepared = await prepared_for(prompts=[[1, 2], [1, 3], [1, 2]], n=n)
    groups = [run.request.group for run in prepared.runs]
    assert [group and group.size for group in groups] == sizes
    assert groups[0] == groups[-1] != groups[n]


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({}, (0.6, 20, 0.05, 7)),
        ({"temperature": 1, "top_k": 0, "min_p": 0, "max_tokens": 9}, (1, None, 0, 9)),
    ],
)
async def test_a_models_defaults_are_for_what_a_request_leaves_unset(options, chosen):
    defaults = SamplingDefaults(temperature=0.6, top_k=20, min_p=0.05, max_tokens=7)
    request = (await prepared_for(defaults=defaults, **options)).runs[0].request
    sampling = request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.min_p, request.max_tokens) == chosen


async def test_a_default_length_is_cut_to_the_context():
    prepared = await prepared_for(defaults=SamplingDefaults(max_tokens=99))
    assert prepared.runs[0].request.max_tokens == 98


def test_a_versions_defaults_go_before_the_operators_and_those_before_the_bases():
    def text(**settings):
        return CODEC.text.model_copy(update={"sampling": SamplingDefaults(**settings)})

    base = BASE.model_copy(update={"text": text(temperature=1, top_k=1, top_p=1)})
    source = BaseSource(model="b", sampling={"temperature": 2, "top_k": 2})
    found = sampling_defaults(ResolvedModel("a", base, None, (), text(temperature=3)), source)
    assert found.given() == {"temperature": 3, "top_k": 2, "top_p": 1}


async def test_a_default_that_no_pool_honours_is_named():
    with pytest.raises(InvalidRequestError, match="defaults set repetition_penalty, so send 1"):
        await prepared_for(["hpu"], SamplingDefaults(repetition_penalty=1.05))


@pytest.mark.parametrize(("ignore_eos", "stops"), [(False, {0, 5}), (True, {5})])
async def test_a_request_adds_stop_tokens_of_its_own(monkeypatch, ignore_eos, stops):
    monkeypatch.setattr(
        ResolvedModel, "text", CODEC.text.model_copy(update={"stop_token_ids": (0,)})
    )
    prepared = await prepared_for(stop_token_ids=[5], ignore_eos=ignore_eos)
    assert prepared.runs[0].request.stop_token_ids == stops
    with pytest.raises(InvalidRequestError, match="stop_token_ids has a token id outside"):
        await prepared_for(stop_token_ids=[256])


@pytest.mark.parametrize(("is_continued", "text"), [(True, " b"), (False, "b")])
async def test_a_continued_message_keeps_the_space_before_its_next_word(is_continued, text):
    codec = codec_of(sentencepiece().tokenizer, "{{ messages[-1].content }}")
    chat = Chat([{"role": "assistant", "content": "a"}])
    request = InferenceRequest(model="b", prompts=[chat], continue_final_message=is_continued)
    prepared = await prepare(request, ResolvedModel("b", BASE, None, (Pool(name="p"),)), codec)
    output = EngineOutput(tuple(map(Token, ids(codec, " b"))), "length")
    assert (await prepared.runs[0].answers[0].add(output)).text == text
