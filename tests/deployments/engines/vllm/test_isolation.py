"""Each way in which one tenant could end vLLM or get other weights, while another is served.

The engine has two ranks, since a call that fails can also put them out of step.
"""

import asyncio
import shutil
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import pytest_asyncio

from lorafleet.errors import (
    AdapterRefusedError,
    InvalidRequestError,
    LorafleetError,
    UnavailableError,
)
from lorafleet_deployments.engines.vllm.engine import VllmEngine
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.harness import (
    SharedEngine,
    assert_matches_peft,
    collect,
    engine_settings,
    load,
    make_request,
    read_updates,
    write_canonical,
)
from tests.deployments.engines.vllm.damage import DAMAGE
from tests.deployments.engines.vllm.processes import alive, vllm_processes
from tests.models import CONTEXT_LENGTH, VOCAB_SIZE, load_peft, random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

SLOTS = 3  # the bystander has one
OPTIONS = {"block_size": 32, "max_num_batched_tokens": 1000}
KV_CACHE_BYTES = 2**21  # on each rank; so small that blocks are reused
PROMPT = random_prompt(seed=0, length=56)  # a block and most of another
LONGEST_ANSWER = CONTEXT_LENGTH - len(PROMPT)


@pytest.fixture(scope="module")
def oracles(base, folders):
    return {name: load_peft(base, folders.get(name)) for name in [None, *folders]}


@pytest.fixture
def files(folders, tmp_path):
    return {name: write_canonical(read_updates(f), tmp_path) for name, f in folders.items()}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(base, folders, forked_ranks):
    settings = engine_settings(base, slots=SLOTS, max_rank=12, tensor_parallel=2, options=OPTIONS)
    settings = replace(settings, kv_cache_bytes=KV_CACHE_BYTES)
    shared = SharedEngine(VllmEngine, settings, {"bystander": folders["bystander"]})
    yield shared
    await shared.close()


@pytest_asyncio.fixture(loop_scope="module")
async def engine(shared):
    engine = await shared.get()
    yield engine
    for digest in set(engine._adapters) - {"bystander"}:
        await engine.unload(digest)


@pytest.fixture
def bystanders(engine, oracles):
    """Another tenant streams from an adapter and from the base throughout, and must get PEFT's."""

    @asynccontextmanager
    async def bystanders():
        answers, done = [], asyncio.Event()

        async def keep_asking(digest, started):
            while not done.is_set():
                request = replace(make_request(digest, PROMPT[:5], 16), tenant="bystander")
                tokens = []
                async for output in engine.generate(request):
                    tokens += output.tokens
                    started.set()
                answers.append((tokens, request))

        async with asyncio.TaskGroup() as group:
            for digest in ["bystander", None]:
                group.create_task(keep_asking(digest, started := asyncio.Event()))
                await started.wait()
            yield
            done.set()
        await engine.check_health()
        for tokens, request in answers:
            assert_matches_peft(tokens, oracles[request.digest], request)

    return bystanders


async def assert_answers(engine, digest, oracle):
    request = make_request(digest, PROMPT, 4)
    assert_matches_peft(await collect(engine.generate(request)), oracle, request)


async def held_by_vllm(engine):
    first, second = map(set, await engine._core.collective_rpc("list_loras"))
    assert first == second
    return first


async def num_cached(engine, request):
    before = engine.counters()["cached_prompt_tokens"]
    await collect(engine.generate(request))
    return engine.counters()["cached_prompt_tokens"] - before


async def test_no_id_is_used_twice(engine, bystanders, files, oracles):
    seen = await held_by_vllm(engine)
    async with bystanders():
        for name in ["first", "second", "first"]:
            await load(engine, name, files[name])
            [new_id] = await held_by_vllm(engine) - seen
            seen.add(new_id)
            await assert_answers(engine, name, oracles[name])
            await engine.unload(name)


async def test_new_weights_in_an_old_file_get_no_stale_prefix(engine, bystanders, files, oracles):
    """Even the path is the same, since vLLM 0.26 leaves it out of the cache's key."""
    prepared = await engine.prepare("old", files["first"])
    async with bystanders():
        await engine.load("old", prepared)
        await assert_answers(engine, "old", oracles["first"])
        assert await num_cached(engine, make_request("old", PROMPT, 1)) > 0
        await engine.unload("old")

        files["second"].replace(files["first"])
        await engine.load("new", prepared)
        await assert_answers(engine, "new", oracles["second"])


async def test_tenants_share_no_prefix(engine):
    request = make_request(None, random_prompt(seed=1, length=56), 1)
    cached = [await num_cached(engine, replace(request, tenant=t)) for t in ["a", "a", "b"]]
    assert cached[0] == cached[2] == 0 < cached[1]


async def test_a_relative_path_is_not_taken_for_a_repository(
    engine, bystanders, files, oracles, monkeypatch
):
    monkeypatch.chdir(files["first"].parent)
    prepared = await engine.prepare("first", Path(files["first"].name))
    assert prepared.is_absolute()
    async with bystanders():
        await engine.load("first", prepared)
        await assert_answers(engine, "first", oracles["first"])


async def test_full_slots_evict_nobody(engine, bystanders, files, oracles):
    names = ["first", "second"]
    async with bystanders():
        for name in names:
            await load(engine, name, files[name])
            shutil.rmtree(files[name].parent)  # so vLLM would die if it read them again
        with pytest.raises(LorafleetError, match="Every slot is taken"):
            await load(engine, "extra", files["bystander"])
        with pytest.raises(LorafleetError, match="extra is not loaded"):
            await anext(engine.generate(make_request("extra", PROMPT, 4)))
        await asyncio.gather(*(assert_answers(engine, name, oracles[name]) for name in names))


@pytest.mark.parametrize("when", ["being submitted", "decoding"])
async def test_an_adapter_goes_only_after_its_requests(when, engine, bystanders, files):
    before = await held_by_vllm(engine)
    async with bystanders():
        await load(engine, "first", files["first"])
        shutil.rmtree(files["first"].parent)
        stream = engine.generate(make_request("first", PROMPT, LONGEST_ANSWER))
        if when == "decoding":
            await anext(stream)
        reader = asyncio.create_task(collect(stream))
        for _ in range(2):  # the reader starts, and then the task that submits for it
            await asyncio.sleep(0)
        await engine.unload("first")
        with pytest.raises(LorafleetError, match="was unloaded"):
            await reader
    assert await held_by_vllm(engine) == before


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_load_that_vllm_fails_leaves_nothing(damage, engine, bystanders, files, oracles):
    """The damage comes after the engine's own checks, so that it reaches vLLM."""
    before = await held_by_vllm(engine)
    prepared = await engine.prepare("damaged", files["first"])
    DAMAGE[damage](prepared)
    async with bystanders():
        with pytest.raises(AdapterRefusedError, match="vLLM cannot apply"):
            await engine.load("damaged", prepared)
        assert await held_by_vllm(engine) == before
        with pytest.raises(LorafleetError, match="damaged is not loaded"):
            await anext(engine.generate(make_request("damaged", PROMPT, 4)))
        await load(engine, "second", files["second"])
        await assert_answers(engine, "second", oracles["second"])


async def test_a_cancelled_load_leaves_nothing(engine, bystanders, files, monkeypatch):
    before = await held_by_vllm(engine)
    prepared = await engine.prepare("first", files["first"])
    collective_rpc = engine._core.llm.collective_rpc

    def cancel_on_the_way(method, **arguments):
        if method == "load_checked":
            loading.cancel()
        return collective_rpc(method, **arguments)

    monkeypatch.setattr(engine._core.llm, "collective_rpc", cancel_on_the_way)
    async with bystanders():
        loading = asyncio.create_task(engine.load("first", prepared))
        with pytest.raises(asyncio.CancelledError):
            await loading
        assert await held_by_vllm(engine) == before


@pytest.mark.parametrize(
    "sampling", [SamplingParams(), SamplingParams(1, top_k=5, top_p=0.9)], ids=str
)
async def test_an_adapter_that_overflows_fails_alone(
    sampling, engine, bystanders, folders, tmp_path
):
    updates = read_updates(folders["first"])
    huge = {module: replace(u, a=u.a * 1e30, b=u.b * 1e30) for module, u in updates.items()}
    async with bystanders():
        await load(engine, "huge", write_canonical(huge, tmp_path))
        with pytest.raises(LorafleetError, match="not finite"):
            await collect(engine.generate(make_request("huge", PROMPT, 8, sampling)))


async def test_bad_requests_fail_alone(engine, bystanders):
    mistakes = [
        {"prompt": ()},
        {"prompt": (VOCAB_SIZE,)},
        {"prompt": (-1,)},
        {"generated": (VOCAB_SIZE,)},
        {"max_tokens": 0},
        {"max_tokens": LONGEST_ANSWER + 1},
        {"sampling": SamplingParams(temperature=2.5)},
        {"sampling": SamplingParams(temperature=1, top_p=0)},
        {"sampling": SamplingParams(logprobs=21)},
    ]
    async with bystanders():
        for mistake in mistakes:
            with pytest.raises(InvalidRequestError):
                await anext(engine.generate(replace(make_request(None, PROMPT, 4), **mistake)))


async def test_options_reach_vllm(engine):
    request = make_request(None, random_prompt(seed=2, length=56), 1)
    assert [await num_cached(engine, request) for _ in range(2)] == [0, OPTIONS["block_size"]]
    scheduler = engine._core.llm.vllm_config.scheduler_config
    assert scheduler.max_num_batched_tokens == OPTIONS["max_num_batched_tokens"]
    assert scheduler.max_num_seqs == engine.limits.requests


async def test_kv_tokens_is_what_the_cache_holds(engine):
    token_bytes = 2 * 2 * 32 * 4  # layers x (key, value) x a rank's one KV head x float32
    assert engine.limits.kv_tokens == KV_CACHE_BYTES // token_bytes


async def test_a_dead_rank_fails_everything(engine, shared, files):
    processes = vllm_processes()
    prepared = await engine.prepare("first", files["first"])
    stream = engine.generate(make_request(None, PROMPT, LONGEST_ANSWER))
    async with aclosing(stream):
        await anext(stream)
        processes["Worker_TP1"].kill()
        try:
            for call in [engine.load("first", prepared), collect(stream), engine.check_health()]:
                with pytest.raises(UnavailableError):
                    await call
        finally:
            await shared.close()
    assert alive(processes.values()) == []
