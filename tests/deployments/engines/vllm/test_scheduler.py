import random
from concurrent.futures import Future

import pytest

from lorafleet_deployments.engines.vllm.scheduler import SchedulerStats
from tests.deployments.engines.vllm.stepping import (
    BLOCK,
    BUDGET,
    PLACES,
    Stepper,
    make_cache,
    make_config,
    new_prompt,
)

pytestmark = pytest.mark.slow

ROOMY = 100_000  # tokens


@pytest.fixture(scope="module", params=["sync", "async"])
def config(request, base, vllm_environment):
    return make_config(base, is_async=request.param == "async")


@pytest.fixture(params=["full", "hybrid"])
def has_window(request):
    return request.param == "hybrid"


@pytest.fixture
def stats(tmp_path):
    return SchedulerStats(tmp_path / "stats")


@pytest.fixture
def start(config, has_window, stats):
    def start(tokens=ROOMY, is_fair=True):
        cache = make_cache(1 + tokens // BLOCK, has_window)
        return Stepper(config, cache, stats if is_fair else None)

    return start


@pytest.mark.parametrize("lengths", [[2000] * 30, [16_000]], ids=["many", "one"])
def test_a_short_prompt_is_read_in_the_next_step(start, lengths):
    def missed(engine):
        for length in lengths:
            engine.add("flood", length, 4)
        engine.step(2)
        return engine.missed(engine.add("quiet", 20, 20))

    assert missed(start()) == 0
    assert missed(start(is_fair=False)) >= sum(lengths) // BUDGET - 2


def test_long_prompts_share_full_steps_by_weight(start):
    engine = start()
    light, heavy = engine.add("light", 16_000, 1), engine.add("heavy", 16_000, 1, weight=3)
    engine.step(20)
    assert all(sum(step.values()) == BUDGET for step in engine.steps)
    assert heavy.num_computed_tokens == 3 * light.num_computed_tokens


def test_a_stream_of_short_prompts_does_not_starve_a_long_one(start):
    engine = start()
    long = engine.add("long", 5 * BUDGET, 1)
    for _ in range(11):
        for _ in range(5):
            engine.add("short", BUDGET // 4, 1)
        engine.step()
    assert engine.made_in[long]


def test_a_quiet_tenant_gets_in_at_a_full_cache_and_is_never_the_one_preempted(start, stats):
    engine = start(2048)
    flood = [engine.add("flood", 100, 400) for _ in range(30)]
    engine.step(40)
    assert engine.missed(engine.add("quiet", 200, 300)) == 0

    engine.finish(*flood)
    assert [request.num_output_tokens for request in flood] == [400] * 30
    assert stats.counters()["preemptions"] == sum(request.num_preemptions for request in flood) > 0


def test_a_shared_prefix_counts_once(start):
    engine, prompt = start(4096), new_prompt(800)
    sharers = [engine.add("sharer", prompt, 40) for _ in range(8)]
    others = [engine.add("other", 100, 400) for _ in range(30)]
    engine.finish(*sharers, within=60)
    assert not any(request.num_preemptions for request in sharers)
    assert any(request.num_preemptions for request in others)


def test_one_tenant_alone_gets_vllms_own_steps(start):
    def steps(engine):
        sizes = random.Random(0)
        requests = [
            engine.add("only", sizes.randint(2, 900), sizes.randint(1, 99)) for _ in range(80)
        ]
        engine.finish(*requests)
        return [[step.get(request) for request in requests] for step in engine.steps]

    assert steps(start()) == steps(start(is_fair=False))


def test_one_tenant_alone_takes_no_longer_in_a_small_cache(start):
    def num_steps(engine):
        engine.finish(*[engine.add("only", 100 + 10 * n, 150) for n in range(30)])
        return len(engine.steps)

    assert num_steps(start(2048)) <= 1.05 * num_steps(start(2048, is_fair=False))


def test_a_grammar_holds_up_only_its_own_request(start):
    engine, slow, failing = start(), Future(), Future()
    waiter, failure = (engine.add("a", 20, 4, grammar=future) for future in (slow, failing))
    assert engine.missed(engine.add("a", 20, 4)) == 0

    engine.add("flood", 16_000, 1)
    slow.set_result(object())
    failing.set_exception(ValueError())
    assert engine.missed(waiter) == 0
    assert failure.get_finished_reason().name == "ERROR"


@pytest.mark.parametrize("tokens", [ROOMY, 2048])
def test_background_work_is_left_out_of_a_prompts_step_and_adds_little_to_others(start, tokens):
    engine = start(tokens)
    job = [engine.add("acme", 100, 60, is_background=True) for _ in range(40)]
    engine.step(12)
    chat, first = engine.add("acme", 300, 30), len(engine.steps)
    assert engine.missed(chat) == 0
    assert engine.steps[first] == {chat: 300}
    beside = [sum(step.values()) - 1 for step in engine.steps[first + 1 : first + 30]]
    assert 0 < max(beside) < BUDGET // 32
    engine.finish(*job)
    assert [request.num_output_tokens for request in job] == [60] * 40
    assert chat.num_preemptions == 0


@pytest.mark.parametrize(("seed", "background_rate"), [(0, 0), (1, 0), (2, 0.6)])
def test_arrivals_and_aborts_leave_nothing_behind(start, seed, background_rate):
    engine, dice, requests = start(4096), random.Random(seed), []
    prefix = new_prompt(200)
    for _ in range(300):
        if dice.random() < 0.4:
            prompt = dice.choice([[], prefix]) + new_prompt(dice.choice([2, 30, 200, 1200]))
            tenant = dice.randrange(5)
            length, is_background = dice.randint(1, 80), dice.random() < background_rate
            requests.append(
                engine.add(str(tenant), prompt, length, 1 + tenant, is_background=is_background)
            )
        if requests and dice.random() < 0.2:
            engine.abort(dice.choice(requests[-20:]))
        engine.step()
    engine.finish(*requests)
    engine.step(2)

    assert max(map(len, engine.steps)) <= PLACES
    assert any(request.num_preemptions for request in requests)
    assert engine.scheduler.kv_cache_manager.usage == 0
    assert not engine.scheduler.has_requests()
    assert not any(kept for kept in vars(engine.scheduler._batch).values() if type(kept) is dict)
