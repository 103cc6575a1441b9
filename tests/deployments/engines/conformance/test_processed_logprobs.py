"""Log-probabilities after sampling options, against transformers' own processors over PEFT."""

from dataclasses import replace

import pytest

from tests.deployments.engines.conformance.common import ALL_AT_ONCE, PROMPT, request_with
from tests.deployments.engines.harness import GREEDY, IS_16_BIT, answer_all, collect, ids
from tests.deployments.engines.logits_oracle import (
    END,
    TOOL_CALL,
    TOOL_CALLS,
    assert_processed_logprobs,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.asyncio(loop_scope="package"),
    pytest.mark.skipif(IS_16_BIT, reason="Rounding moves tokens across a cutoff."),
]

PROCESSED = {"logprobs": 8, "logprobs_mode": "processed_logprobs"}
TRUNCATING = {"temperature": 1.4, "top_k": 6, "top_p": 0.9, "min_p": 0.1}


def raw(request):
    return replace(request, sampling=replace(request.sampling, logprobs_mode="raw_logprobs"))


async def test_each_request_in_a_batch_has_its_own_mode(engine, oracles):
    settings = [
        {"temperature": 0.7},
        {"temperature": 1, "top_k": 3},
        {"temperature": 0, "top_k": 3, "top_p": 0.2, "min_tokens": 3, **ALL_AT_ONCE},
        TRUNCATING | {"json_schema": TOOL_CALL},
        TRUNCATING | ALL_AT_ONCE,
    ]
    requests = [
        request_with(digest, 8, stops=[END], **PROCESSED, **each)
        for digest, each in zip(oracles, settings, strict=False)
    ]
    answers = await answer_all(engine, [*requests, *map(raw, requests)])
    for request, tokens, as_raw in zip(requests, answers, answers[len(requests) :], strict=False):
        oracle, texts = oracles[request.digest], request.sampling.json_schema and TOOL_CALLS
        assert ids(tokens) == ids(as_raw)
        assert_processed_logprobs(tokens, oracle.model, request, texts)
        oracle.assert_logprobs(as_raw, request)
        with pytest.raises(AssertionError):
            assert_processed_logprobs(as_raw, oracle.model, request, texts)


async def test_they_hold_through_drafts_and_a_pause(engine, oracles, variant):
    a, b = PROMPT[:2]
    repeating = {"temperature": 0.8, "top_k": 2, "logit_bias": ((a, 30), (b, 30))}
    request = request_with("rank-8", 16, [a, b, b, a] * 3, **PROCESSED, **repeating)
    request = replace(request, sampling=replace(request.sampling, frequency_penalty=0.2))
    before = engine.counters().get("accepted_draft_tokens", 0)
    whole, _ = await answer_all(engine, [request, raw(request)])
    resumed = whole[:10] + await collect(engine.generate(request.after(ids(whole[:10]))))
    assert ids(resumed) == ids(whole)
    if "speculative_tokens" in variant[1]:
        assert engine.counters()["accepted_draft_tokens"] > before
    for tokens in (whole, resumed):
        assert_processed_logprobs(tokens, oracles["rank-8"].model, request)


async def test_a_prompts_stay_raw(engine, oracles):
    request = request_with("rank-8", 1, prompt_logprobs=3, **PROCESSED, **TRUNCATING)
    (output,) = [output async for output in engine.generate(request)]
    sampling = replace(GREEDY, logprobs=3)
    scored = replace(request, prompt=request.prompt[:1], sampling=sampling)
    oracles["rank-8"].assert_logprobs(output.prompt[1:], scored)
