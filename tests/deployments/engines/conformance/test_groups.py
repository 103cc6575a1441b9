"""Answers to one prompt that arrive together. The engine counts the tokens that it computes."""

from dataclasses import replace

import pytest

from lorafleet_store.fleet.load import Group
from tests.deployments.engines.conformance.common import request_with
from tests.deployments.engines.harness import IS_16_BIT, answer_all, collect, ids
from tests.models import random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="package")]

VLLM_BLOCK = 16  # tokens. It shares only whole blocks


def group_of(size, length, max_tokens):
    prompt, group = random_prompt(1000 + length, length), Group(f"group-{length}", size, length)
    return [
        replace(request_with("rank-8", max_tokens, prompt, temperature=1, seed=seed), group=group)
        for seed in range(size)
    ]


@pytest.mark.parametrize("shapes", [[(256, 289)], [(8, 20), (8, 64), (8, 65), (8, 150)]], ids=len)
async def test_a_groups_prompt_is_computed_once(engine, variant, shapes):
    before = engine.counters()["computed_tokens"]
    await answer_all(engine, [each for shape in shapes for each in group_of(*shape, 1)])

    def for_a_later_answer(length):  # the prompt's last token gives its logits
        return 1 if variant[0] == "builtin" else 1 + (length - 1) % VLLM_BLOCK

    expected = sum(length + (size - 1) * for_a_later_answer(length) for size, length in shapes)
    assert engine.counters()["computed_tokens"] - before == expected


async def test_each_answer_is_what_it_would_be_alone(engine, oracles):
    requests = [*group_of(3, 45, 24), *group_of(3, 9, 24)]
    answers = await answer_all(engine, requests)
    assert len({tuple(ids(tokens)) for tokens in answers}) == len(requests)
    for number, (request, tokens) in enumerate(zip(requests, answers, strict=True)):
        oracles["rank-8"].assert_logprobs(tokens, request)
        alone = replace(request, group=None, cache_salt=str(number))
        assert IS_16_BIT or ids(await collect(engine.generate(alone))) == ids(tokens)
