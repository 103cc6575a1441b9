"""How drafts share steps and the KV cache. The conformance suite checks the answers."""

import pytest

from lorafleet_deployments.engines.vllm.scheduler import SchedulerStats
from lorafleet_deployments.engines.vllm.speculation import speculative_config
from tests.deployments.engines.harness import engine_settings, vllm_variables
from tests.deployments.engines.vllm.stepping import (
    BLOCK,
    BUDGET,
    PLACES,
    Stepper,
    make_cache,
    make_config,
)

pytestmark = pytest.mark.slow

DRAFTS = 7
LARGEST_BATCH = BUDGET // 2 // (1 + DRAFTS)


@pytest.fixture
def start(base, tmp_path):
    """The stepper rejects every draft."""
    options = {"max_num_batched_tokens": BUDGET}
    settings = engine_settings(base, speculative_tokens=DRAFTS, options=options)
    with vllm_variables():
        config = make_config(base, is_async=True, speculative_config=speculative_config(settings))
    stats = SchedulerStats(tmp_path / "stats")
    return lambda tokens: Stepper(config, make_cache(1 + tokens // BLOCK, False), stats)


@pytest.mark.parametrize(
    ("count", "each"), [(1, 1 + DRAFTS), (LARGEST_BATCH - 1, 1 + DRAFTS), (PLACES - 1, 1)]
)
def test_drafts_stop_in_a_large_batch_and_a_prompt_gets_the_rest(start, count, each):
    engine = start(100_000)
    long = engine.add("long", 16_000, 1)
    answers = [engine.add("answers", 2, 100) for _ in range(count)]
    engine.step(6)
    assert engine.steps[-1] == dict.fromkeys(answers, each) | {long: BUDGET - count * each}


def test_drafts_in_a_full_cache_never_preempt_a_quiet_tenant(start):
    engine = start(1024)
    flood = [engine.add("flood", 50, 150) for _ in range(12)]
    engine.step(20)
    assert engine.missed(engine.add("quiet", 100, 200)) == 0
    engine.finish(*flood)
    assert any(request.num_preemptions for request in flood)
