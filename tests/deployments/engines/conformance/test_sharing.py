"""One tenant floods the engine, and another is served. Time is counted in the engine's steps."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import pytest

from tests.deployments.engines.conformance.common import PROMPT
from tests.deployments.engines.harness import TARGET, collect, make_request
from tests.models import CONTEXT_LENGTH, random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="package")]

FEW_STEPS = 8


@asynccontextmanager
async def flooded(engine, requests):
    """Gives the tasks that read the flood, once it has made a token."""
    started = asyncio.Event()

    async def read(request):
        tokens = []
        async with aclosing(engine.generate(request)) as outputs:
            async for output in outputs:
                tokens += output.tokens
                started.set()
        return tokens

    async with asyncio.TaskGroup() as group:
        readers = [group.create_task(read(replace(r, tenant="flood"))) for r in requests]
        await started.wait()
        yield readers


async def served(engine, request):
    """Its tokens, and the steps in which it made none."""
    before = engine.counters()["steps"]
    tokens = await collect(engine.generate(replace(request, tenant="quiet")))
    return tokens, engine.counters()["steps"] - before - len(tokens)


async def test_a_short_prompt_does_not_wait_for_another_tenants_long_ones(engine, oracles):
    flood = [make_request("rank-1", random_prompt(n, CONTEXT_LENGTH - 2), 1) for n in range(30)]
    request = make_request("rank-8", PROMPT, 4)
    async with flooded(engine, flood) as readers:
        tokens, num_missed = await served(engine, request)
        assert sum(reader.done() for reader in readers) < len(flood) / 2
    assert num_missed <= FEW_STEPS
    oracles["rank-8"].assert_greedy(tokens, request)


@pytest.mark.skipif(TARGET["device"] != "cpu", reason="The KV cache is too large to fill.")
async def test_the_tenant_that_fills_the_kv_cache_gives_way_and_loses_nothing(engine, oracles):
    length = engine.limits.kv_tokens // 5 - 16
    flood = [make_request("rank-1", random_prompt(100 + n, length), 60) for n in range(7)]
    request = make_request("rank-8", random_prompt(seed=99, length=100), 40)
    before = engine.counters()["preemptions"]
    async with flooded(engine, flood) as readers:
        tokens, num_missed = await served(engine, request)
    assert num_missed <= FEW_STEPS
    assert engine.counters()["preemptions"] > before
    oracles["rank-8"].assert_greedy(tokens, request)
    for each, reader in zip(flood, readers, strict=True):
        assert len(reader.result()) == each.max_tokens
        oracles["rank-1"].assert_logprobs(reader.result(), each)


async def test_background_work_gives_way_to_its_own_tenant_and_loses_nothing(engine, oracles):
    prompts = [random_prompt(200 + n, CONTEXT_LENGTH // 2) for n in range(12)]
    job = [make_request("rank-1", each, 40, is_background=True) for each in prompts]
    request = replace(make_request("rank-8", PROMPT, 8), tenant="flood")
    async with flooded(engine, job) as readers:
        before = engine.counters()["steps"]
        tokens = await collect(engine.generate(request))
        assert engine.counters()["steps"] - before - len(tokens) <= FEW_STEPS
    oracles["rank-8"].assert_greedy(tokens, request)
    for each, reader in zip(job, readers, strict=True):
        assert len(reader.result()) == each.max_tokens
        oracles["rank-1"].assert_logprobs(reader.result(), each)
