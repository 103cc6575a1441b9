"""What is found in the prefix cache, and that the answers are still PEFT's."""

from dataclasses import replace

import numpy as np
import pytest

from lorafleet.errors import LorafleetError
from lorafleet_deployments.protocol import SamplingParams
from lorafleet_store.tensors.module_update import ModuleUpdate
from tests.deployments.engines.builtin.tuning import assert_exact, tune
from tests.deployments.engines.harness import (
    answer_all,
    collect,
    ids,
    load,
    make_request,
    write_canonical,
)
from tests.models import VOCAB_SIZE, load_peft, random_prompt

pytestmark = pytest.mark.slow

EVERY_TOKEN = SamplingParams(logprobs=VOCAB_SIZE)
PROMPT = random_prompt(seed=0, length=100)
INVOCATION = [7, 8, 9]


@pytest.fixture
def engine(start, base):
    return start(base, threads=1)


async def num_cache_hits(engine, request, model):
    """Having checked the answer against that model's."""
    before = engine.counters()["cached_prompt_tokens"]
    assert_exact(await collect(engine.generate(request)), model, request)
    return engine.counters()["cached_prompt_tokens"] - before


async def test_a_second_turn_skips_the_first_and_its_answer(engine, base, tmp_path):
    tuned = tune(base)
    await tuned.load(engine, "a", tmp_path)
    answer = ids(await collect(engine.generate(make_request("a", PROMPT, 40))))
    assert engine.counters()["computed_tokens"] == 139

    second = make_request("a", [*PROMPT, *answer, *random_prompt(1, 10)], 5, EVERY_TOKEN)
    assert await num_cache_hits(engine, second, tuned.model) == 128
    counters = engine.counters()
    assert counters["computed_tokens"] == 139 + (150 - 128) + 4
    assert (counters["kv_pages_used"], counters["kv_pages_idle"]) == (0, 4)


@pytest.mark.parametrize(("length", "expected"), [(32, 0), (33, 32), (96, 64)])
async def test_a_repeated_prompts_last_token_is_computed(engine, base, length, expected):
    request, model = make_request(None, PROMPT[:length], 3, EVERY_TOKEN), load_peft(base)
    assert [await num_cache_hits(engine, request, model) for _ in range(2)] == [0, expected]


async def test_a_hit_changes_no_bit_of_the_answer(engine, base, tmp_path):
    await tune(base).load(engine, "a", tmp_path)
    request = make_request("a", random_prompt(1, 321), 5, EVERY_TOKEN)
    assert await collect(engine.generate(request)) == await collect(engine.generate(request))
    assert engine.counters()["cached_prompt_tokens"] == 320


async def test_tenants_and_adapters_share_nothing(engine, base, tmp_path):
    models = {None: load_peft(base)}
    for seed, digest in enumerate("ab"):
        tuned = tune(base, seed)
        await tuned.load(engine, digest, tmp_path)
        models[digest] = tuned.model
    for expected in (0, 96):
        for tenant in ("one", "two"):
            for digest, model in models.items():
                request = replace(make_request(digest, PROMPT, 2, EVERY_TOKEN), tenant=tenant)
                assert await num_cache_hits(engine, request, model) == expected


async def test_eight_answers_compute_their_prompt_once(engine, base):
    prompt, model = random_prompt(1, 330), load_peft(base)  # more than one step's worth
    samplings = [replace(EVERY_TOKEN, temperature=1, seed=seed) for seed in range(8)]
    requests = [make_request(None, prompt, 30, sampling) for sampling in samplings]
    answers = await answer_all(engine, requests)

    assert engine.counters()["cached_prompt_tokens"] == 7 * 320
    assert len({tuple(ids(tokens)) for tokens in answers}) == 8
    for request, tokens in zip(requests, answers, strict=True):
        assert_exact(tokens, model, request)


async def test_a_resumed_request_finds_its_answer_so_far_and_ends_as_it_would_have(engine):
    request = make_request(None, PROMPT, 50, SamplingParams(temperature=1, seed=3))
    whole = ids(await collect(engine.generate(request)))
    rest = ids(await collect(engine.generate(replace(request, generated=tuple(whole[:35])))))
    assert (rest, engine.counters()["cached_prompt_tokens"]) == (whole[35:], 128)


async def test_a_prompt_with_logprobs_is_computed_whole_and_then_found_by_others(engine, base):
    model = load_peft(base)
    scored = make_request(None, PROMPT, 1, SamplingParams(prompt_logprobs=VOCAB_SIZE))
    for _ in range(2):
        [output] = [output async for output in engine.generate(scored)]
        assert_exact(output.prompt[1:], model, make_request(None, PROMPT[:1], len(PROMPT) - 1))
    assert engine.counters()["cached_prompt_tokens"] == 0
    assert await num_cache_hits(engine, make_request(None, PROMPT, 2, EVERY_TOKEN), model) == 96


async def test_a_later_activation_finds_only_what_came_before_the_earlier(engine, base, tmp_path):
    tuned = tune(base, alora_invocation_tokens=INVOCATION, task_type="CAUSAL_LM")
    await tuned.load(engine, "a", tmp_path)
    first = [*PROMPT[:40], *INVOCATION, *PROMPT[40:]]
    for prompt, expected in [(first, 0), ([*first, 5], 96), ([*first, *INVOCATION], 32)]:
        request = make_request("a", prompt, 3, EVERY_TOKEN)
        assert await num_cache_hits(engine, request, tuned.model) == expected


async def test_a_request_that_meets_nan_leaves_nothing_to_be_found(engine, base, tmp_path):
    bad_token = next(token for token in range(VOCAB_SIZE) if token not in PROMPT)
    rows = ModuleUpdate(row_ids=np.array([bad_token]), rows=np.full((1, 128), np.nan, np.float32))
    await load(engine, "a", write_canonical({"model.embed_tokens": rows}, tmp_path))
    with pytest.raises(LorafleetError, match="not finite"):
        await collect(engine.generate(make_request("a", [*PROMPT[:64], bad_token], 2)))

    request = make_request("a", PROMPT, 1, EVERY_TOKEN)
    assert await num_cache_hits(engine, request, load_peft(base)) == 0
