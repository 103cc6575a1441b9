"""Greedy answers, and their log-probabilities."""

import asyncio
from dataclasses import replace

import pytest

from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.conformance.common import PROMPT
from tests.deployments.engines.harness import (
    IS_16_BIT,
    collect,
    ids,
    load,
    make_request,
    read_updates,
    write_canonical,
)
from tests.models import CONTEXT_LENGTH, VOCAB_SIZE, random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="package")]

SHORT_PROMPT = PROMPT[:8]  # too short for a prefix cache, so a repeat is rounded alike
WRONG_SCALE = 1.1 if IS_16_BIT else 1.01  # 16 bits round a weight by nearly 1% themselves


async def test_a_mixed_batch_gives_pefts_answers(engine, oracles):
    requests = [
        make_request(digest, random_prompt(seed, length=1 + 9 * seed), 10 + seed)
        for seed, digest in enumerate([*oracles, *oracles])
    ]
    answers = await asyncio.gather(*(collect(engine.generate(r)) for r in requests))
    for request, tokens in zip(requests, answers, strict=True):
        oracles[request.digest].assert_greedy(tokens, request)


@pytest.mark.parametrize("mistake", ["base model", "wrong scale", "dropped module"])
async def test_the_comparison_catches(mistake, engine, folders, oracles, tmp_path):
    updates = read_updates(folders["rank-8"])
    if mistake == "wrong scale":
        updates = {module: replace(u, b=u.b * WRONG_SCALE) for module, u in updates.items()}
    elif mistake == "dropped module":
        del updates["model.layers.1.self_attn.k_proj"]
    await load(engine, mistake, write_canonical(updates, tmp_path))
    request = make_request(None if mistake == "base model" else mistake, PROMPT, 8)
    tokens = await collect(engine.generate(request))
    await engine.unload(mistake)

    with pytest.raises(AssertionError):
        oracles["rank-8"].assert_greedy(tokens, request)


async def test_log_probabilities_are_left_out_unless_asked_for(engine):
    [token] = await collect(engine.generate(make_request(None, PROMPT, 1, SamplingParams())))
    assert (token.logprob, token.top) == (None, ())


async def test_an_answer_can_fill_the_context(engine, oracles):
    request = make_request("rank-17", random_prompt(seed=1, length=CONTEXT_LENGTH - 4), 4)
    outputs = [output async for output in engine.generate(request)]

    assert all(output.tokens for output in outputs)
    assert [o.finish_reason for o in outputs] == [None] * (len(outputs) - 1) + ["length"]
    oracles["rank-17"].assert_greedy([t for o in outputs for t in o.tokens], request)


async def test_a_stop_token_is_emitted_and_ends_the_answer(engine):
    whole = ids(await collect(engine.generate(make_request("rank-8", SHORT_PROMPT, 12))))
    stops = frozenset({whole[5], VOCAB_SIZE})  # a model's configuration may name one that it lacks
    request = make_request("rank-8", SHORT_PROMPT, 12, stop_token_ids=stops)
    outputs = [output async for output in engine.generate(request)]

    assert [t.id for o in outputs for t in o.tokens] == whole[: whole.index(whole[5]) + 1]
    assert outputs[-1].finish_reason == "stop"
