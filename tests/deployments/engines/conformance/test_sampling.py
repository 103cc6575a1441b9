"""Random answers, which a seed must fix wherever they are resumed."""

import asyncio
from dataclasses import replace

import pytest

from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.conformance.common import PROMPT
from tests.deployments.engines.harness import (
    GREEDY,
    IS_16_BIT,
    collect,
    ids,
    make_request,
    teacher_forced,
)

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="package")]

RANDOM = SamplingParams(temperature=1.5, top_k=100, top_p=0.95, seed=7)
SHARE_REPEATED = 0.75 if IS_16_BIT else 1  # rounding decides a near tie


async def test_log_probabilities_are_the_models_own(engine, oracles):
    request = make_request("rank-8", PROMPT, 12, replace(RANDOM, logprobs=5))
    tokens = await collect(engine.generate(request))

    oracles["rank-8"].assert_logprobs(tokens, request)
    expected = teacher_forced(oracles["rank-8"].model, tokens, request).topk(5).indices.tolist()
    for token, likeliest in zip(tokens, expected, strict=True):
        top_ids, top_logprobs = map(list, zip(*token.top, strict=True))
        assert len(set(top_ids)) == 5
        assert top_logprobs == sorted(top_logprobs, reverse=True)
        assert likeliest[0] in top_ids if IS_16_BIT else top_ids == likeliest


async def share_repeated(engine, answer, sampling):
    """Asks for each token again, given those before it, so one that differs changes no other."""
    requests = [
        make_request("rank-8", PROMPT, n + 1, sampling, generated=tuple(answer[:n]))
        for n in range(len(answer))
    ]
    again = await asyncio.gather(*(collect(engine.generate(r)) for r in requests))
    return sum(t.id == i for [t], i in zip(again, answer, strict=True)) / len(answer)


async def assert_same_answer(engine, answer, expected, sampling):
    if IS_16_BIT:  # rounding varies with the batch, and one changed token changes the rest
        assert len(answer) == len(expected)
        assert await share_repeated(engine, answer, sampling) >= SHARE_REPEATED
    else:
        assert answer == expected


async def test_the_seed_alone_decides_a_random_answer(engine):
    async def answer(seed):
        request = make_request("rank-8", PROMPT, 16, replace(RANDOM, seed=seed))
        return ids(await collect(engine.generate(request)))

    alone = await answer(7)
    other, negative, in_company = await asyncio.gather(answer(8), answer(-7), answer(7))
    await assert_same_answer(engine, in_company, alone, RANDOM)
    assert len({tuple(tokens) for tokens in (alone, other, negative)}) == 3


@pytest.mark.parametrize("sampling", [SamplingParams(), RANDOM], ids=["greedy", "random"])
async def test_a_resumed_request_gives_the_rest_of_the_same_answer(engine, sampling):
    whole = ids(await collect(engine.generate(make_request("rank-8", PROMPT, 24, sampling))))
    resumed = make_request("rank-8", PROMPT, 24, sampling, generated=tuple(whole[:9]))
    rest = ids(await collect(engine.generate(resumed)))
    await assert_same_answer(engine, whole[:9] + rest, whole, sampling)


async def test_noise_depends_on_the_seed_and_the_position(engine):
    whole = ids(await collect(engine.generate(make_request("rank-8", PROMPT, 32, RANDOM))))
    assert await share_repeated(engine, whole, RANDOM) >= SHARE_REPEATED
    assert await share_repeated(engine, whole, replace(RANDOM, seed=8)) < 0.5


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParams(temperature=1e-30, top_k=10**9, seed=-(2**63)),
        SamplingParams(temperature=2, top_k=1, seed=2**63 - 1),
        SamplingParams(temperature=2, top_p=1e-9),
    ],
)
async def test_sampling_that_leaves_one_choice_is_greedy(engine, oracles, sampling):
    request = make_request(None, PROMPT, 8, replace(sampling, logprobs=GREEDY.logprobs))
    oracles[None].assert_greedy(await collect(engine.generate(request)), request)
