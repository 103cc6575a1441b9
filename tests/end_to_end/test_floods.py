"""One tenant floods a fleet, and a quiet one is still served within a few steps of the engine.

Settings are the defaults, but for the threads, the built-in engine's host cache and vLLM's KV
cache. `tests/startup/metronome.py` paces and counts the steps.
"""

import asyncio
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise

import pytest

import lorafleet
from benchmarks.floods.kinds import FLOODS, KV_ANSWERS, MAX_BATCH_SIZE, FloodScenario
from benchmarks.floods.traffic import CallProgress, TenantClient, sending, wait_for_condition
from benchmarks.speed import ours
from benchmarks.speed.assets import BASE_ID, Assets
from lorafleet_deployments.engines.builtin.kernels.interface import PAGE_SIZE
from tests import models
from tests.fleet import Fleet, wait_until
from tests.startup import metronome

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

STEP_S = 0.1  # at least. The gateway's round trip takes under 0.01
MOST_STEPS = 8  # to the first token, counting the step that is under way, and between tokens
LEAST_TOKENS_A_STEP = 0.8
NUM_PROBES, PROBE_TOKENS = 3, 12
PATIENCE_S = 180

KV_TOKENS = 16_384
# 64 KiB of keys and values for each token, so that KV_TOKENS fill the default cache. With a short
# window a step reads few of them, though they all keep their pages.
WIDE = {"hidden_size": 32, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 32}
WIDE |= {"sliding_window": 8}
# Making the default 2 GiB of mixes would take a minute. This holds 15 of LARGE_RANK.
HOST_BYTES, LARGE_RANK = 2**27, 64
BUILT_IN = {"host_cache": HOST_BYTES}
# The plugin copies all the keys and values that a step reads, which for a full default cache would
# take seconds. So vLLM has the usual tiny model, at 1 KiB a token, and a cache to match.
VLLM = {"engine": "vllm", "kv_cache": 1024 * KV_TOKENS}


@dataclass
class Stage:
    fleet: Fleet
    scene: FloodScenario
    loud: TenantClient
    quiet: TenantClient

    def counters(self):
        (replica,) = self.fleet.replicas()
        return replica.counters


@contextmanager
def staged(folder, family, shape, pool, adapters_of):
    """`adapters_of` gives the loud tenant's and the quiet one's, from the scene."""
    base = models.make_family_base(folder / "model", family, max_position_embeddings=4096, **shape)
    scene = FloodScenario(
        Assets(str(base), folder / "assets"), KV_TOKENS, LARGE_RANK, folder, HOST_BYTES
    )
    env = metronome.environment(folder / "steps", STEP_S) | {"LORAFLEET_VLLM_CPU": "1"}
    count = metronome.step_counter(folder / "steps")
    pool = pool | {"env": env, "cpus": 1}  # on a busy machine, threads mostly wait for each other
    pool["speculative_tokens"] = 0  # a step is a token, so that steps measure an answer's pace
    config = {"bases": [{"model": str(base), "id": BASE_ID, "pools": [pool]}]}
    with Fleet(folder / "fleet", config).started() as fleet:
        louds, quiets = adapters_of(scene)  # while it starts
        fleet.wait_until_ready()
        ours.register(louds, fleet.data_dir, fleet.redis_url)
        loud = TenantClient(f"{fleet.url}/v1", fleet.key, fleet.address, clock=lambda: count[0])
        yield Stage(fleet, scene, loud, replace(loud, key=new_tenant(fleet, "quiet", quiets)))


def new_tenant(fleet, name, adapters):
    with fleet.client() as operator:
        operator.tenant(name).create()
        key = operator.tenant(name).create_key().secret
    with fleet.client(api_key=key) as client:
        for adapter in adapters:
            client.model(adapter.name).push(adapter)
    return key


async def ask(tenant, request):
    """Gives up after many steps, rather than wait for a flood that has no end."""
    call = CallProgress(request, tenant.clock())
    asking = asyncio.create_task(tenant.call(call))

    def is_overdue():
        last = call.arrivals[-1][0] if call.arrivals else call.sent_at
        return tenant.clock() - last > 5 * MOST_STEPS

    try:
        await wait_for_condition(lambda: asking.done() or is_overdue(), PATIENCE_S)
        assert asking.done(), f"Token {call.num_tokens + 1} had not come by step {tenant.clock()}."
        return asking.result()
    finally:
        asking.cancel()


def quiet_request(stage, flood):
    if flood.name == "kv-pressure":  # a shorter prompt might fit in what the flood's leave
        return stage.scene.request(KV_TOKENS // KV_ANSWERS, PROBE_TOKENS, stage.scene.usual[1])
    return flood.quiet_request(stage.scene, PROBE_TOKENS)


async def check_that_the_quiet_tenant_is_served(stage, flood):
    def is_full():
        assert traffic.failures == ordinary.failures == []
        return flood.is_full(scene, traffic)

    def has_seen_enough():
        """A flood whose calls end must go round once, as its cost may come at any point."""
        num_ended = sum(call.has_ended and call.arrivals[-1][0] > start for call in traffic.calls)
        return len(probes) >= NUM_PROBES and (num_ended >= 2 or not flood.num_ordinary)

    scene, probes = stage.scene, []
    stage.fleet.wait_until_idle()
    await stage.quiet.call(CallProgress(quiet_request(stage, flood), 0))  # warms its adapter
    # Steps pass only while the engine has work, and without them no wait would be counted.
    ticking = [iter([scene.request(4, 4000)])] if flood.num_ordinary else []
    async with sending(stage.loud, flood.callers(scene), ticking) as (traffic, ordinary):
        assert await wait_for_condition(is_full, PATIENCE_S), stage.counters()
        start = stage.loud.clock()
        while not has_seen_enough():
            assert len(probes) < 100, "The flood has stalled."
            assert await wait_for_condition(is_full, PATIENCE_S), stage.counters()
            probes.append(await ask(stage.quiet, quiet_request(stage, flood)))
        assert traffic.failures == ordinary.failures == []
        assert any(when > start for call in traffic.calls for when, _ in call.arrivals)

    first_tokens = [probe.first_token for probe in probes]
    gaps = [(b - a, n) for probe in probes for (a, _), (b, n) in pairwise(probe.arrivals)]
    steps, tokens = zip(*gaps, strict=True)
    print(f"First tokens took {first_tokens} steps, and {sum(tokens)} more took {sum(steps)}.")
    assert [probe.num_tokens for probe in probes] == [PROBE_TOKENS] * len(probes)
    assert 1 <= min(first_tokens) <= max(first_tokens) <= MOST_STEPS
    assert max(steps) <= MOST_STEPS
    assert sum(tokens) >= LEAST_TOKENS_A_STEP * sum(steps)


class TestBuiltIn:
    @pytest.fixture(scope="class")
    @classmethod
    def stage(cls, tmp_path_factory):
        def adapters_of(scene):
            return [scene.usual[0], scene.large[0], *scene.many], [scene.usual[1], scene.large[1]]

        with staged(
            tmp_path_factory.mktemp("floods"), "mistral", WIDE, BUILT_IN, adapters_of
        ) as stage:
            assert PAGE_SIZE * stage.counters()["kv_pages"] == KV_TOKENS
            assert (
                stage.fleet.replicas()[0].slots == MAX_BATCH_SIZE > stage.scene.mixes_that_fit + 4
            )
            yield stage

    @pytest.mark.parametrize("name", FLOODS)
    async def test_a_flood_holds_up_no_other_tenant(self, stage, name):
        await check_that_the_quiet_tenant_is_served(stage, FLOODS[name])

    @pytest.mark.parametrize("temperature", [0, 1])
    async def test_paused_answers_are_the_same_and_billed_once(self, stage, temperature):
        fleet, adapter, name = stage.fleet, stage.scene.usual[0], f"paused-{temperature}"
        key, length = new_tenant(fleet, name, [adapter]), 24
        prompts = [models.random_prompt(seed, 20) for seed in range(MAX_BATCH_SIZE)]
        options = {"max_tokens": length, "temperature": temperature, "ignore_eos": True}

        async def answers(client, begun):
            async def answer(seed):
                tokens, model = [], client.model(adapter.name)
                async for part in model.stream_complete(prompts[seed], seed=seed, **options):
                    tokens += part.token_ids
                    begun.add(seed)
                return tokens

            return await asyncio.gather(*map(answer, range(MAX_BATCH_SIZE)))

        def pauses():
            fleet.wait_until_idle()
            return stage.counters()["pauses"]

        before = pauses()
        async with fleet.client(lorafleet.AsyncClient, api_key=key) as client:
            expected = await answers(client, set())
            assert pauses() == before
            answering = asyncio.create_task(answers(client, begun := set()))
            assert await wait_for_condition(lambda: len(begun) == MAX_BATCH_SIZE, PATIENCE_S)
            await ask(stage.quiet, stage.scene.request(4, 4, stage.scene.usual[1], n=16))
            assert await answering == expected
        assert pauses() > before
        assert {len(tokens) for tokens in expected} == {length}

        def billed():
            with fleet.client() as operator:
                rows = [
                    (r.requests, r.prompt_tokens, r.output_tokens) for r in operator.usage(name)
                ]
            return [sum(column) for column in zip(*rows, (0, 0, 0), strict=True)]

        wait_until(lambda: billed()[0] >= 2 * MAX_BATCH_SIZE)
        assert billed() == [
            2 * MAX_BATCH_SIZE,
            2 * MAX_BATCH_SIZE * 20,
            2 * MAX_BATCH_SIZE * length,
        ]


class TestVllm:
    @pytest.fixture(scope="class")
    @classmethod
    def stage(cls, tmp_path_factory):
        def adapters_of(scene):
            return scene.usual[:1], scene.usual[1:]

        with staged(tmp_path_factory.mktemp("floods"), "llama", {}, VLLM, adapters_of) as stage:
            yield stage

    @pytest.mark.parametrize("name", list(FLOODS)[:4])
    async def test_a_flood_holds_up_no_other_tenant(self, stage, name):
        await check_that_the_quiet_tenant_is_served(stage, FLOODS[name])
