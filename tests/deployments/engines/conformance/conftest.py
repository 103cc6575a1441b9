"""Each engine that runs on the target, with adapters loaded, and PEFT to judge it."""

import os
from pathlib import Path
from unittest import mock

import pytest
import pytest_asyncio

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin.step_costs import StepCosts
from lorafleet_deployments.engines.registry import ENGINES
from lorafleet_deployments.hardware import HARDWARE
from tests.deployments.engines.harness import (
    TARGET,
    Oracle,
    SharedEngine,
    engine_settings,
    vllm_variables,
)
from tests.models import make_adapter, make_base

# On Gaudi the engine refuses all that these files ask for.
NOT_ON_GAUDI = ["test_logits_processors.py", "test_processed_logprobs.py"]
collect_ignore = NOT_ON_GAUDI if TARGET["device"] == "hpu" else []

ADAPTERS = {
    "rank-1": {"rank": 1},
    "rank-8": {"rank": 8},
    "rank-17": {"rank": 17},
    "rank-64": {"rank": 64},
    "query-value": {"rank": 4, "target_modules": ["q_proj", "v_proj"]},
    "one-layer": {"rank": 8, "layers_to_transform": [1]},
    "mixed-ranks": {"rank": 8, "rank_pattern": {"k_proj": 3, "down_proj": 33}},
}
# Small enough that prompts are split and requests preempted. A token's cache takes 1 KiB.
CRAMPED = {"kv_cache_bytes": 2**20} if TARGET["device"] == "cpu" else {}
# Two of torch's threads stall each other whenever the oracle takes a core.
VLLM = {"threads": 1, "options": {"max_num_batched_tokens": 256}}
# Each engine, and the settings that give it another way to make tokens.
VARIANTS = {
    "builtin": ("builtin", {} if CRAMPED else {"kv_cache_bytes": 2**19}),  # small on a GPU too
    "speculating-builtin": ("builtin", {"speculative_tokens": 5}),
    "vllm": ("vllm", VLLM),
    "speculating-vllm": ("vllm", VLLM | {"speculative_tokens": 3, "max_requests": 64}),
}
# The files that make sure of having drafts.
WITH_DRAFTS = ("test_processed_logprobs.py", "test_repetition.py", "test_resizing.py")


def runs_on_target(variant):
    name, own = VARIANTS[variant]
    try:
        ENGINES[name].check(engine_settings(Path(), **own, **TARGET))
    except ConfigurationError:
        return False
    return name in HARDWARE[TARGET["device"]].engines


VARIANTS_ON_TARGET = list(filter(runs_on_target, VARIANTS))
assert VARIANTS_ON_TARGET, f"No engine runs on {TARGET}."


def pytest_collection_modifyitems(config, items):
    """vLLM speculates on a CPU in Triton's interpreter, where all of the suite takes minutes."""
    if "CONFORMANCE_DEVICE" in os.environ:  # as `make conformance` sets it
        return
    slow = [t for t in items if "[speculating-" in t.name and t.path.name not in WITH_DRAFTS]
    config.hook.pytest_deselected(items=slow)
    items[:] = [test for test in items if test not in slow]


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    heads = max(4, TARGET["tensor_parallel"])
    folder = tmp_path_factory.mktemp("base")
    return make_base(folder, num_attention_heads=heads, hidden_size=32 * heads)


@pytest.fixture(scope="package")
def folders(base, tmp_path_factory):
    return {
        digest: make_adapter(base, tmp_path_factory.mktemp(digest), seed, **options)
        for seed, (digest, options) in enumerate(ADAPTERS.items())
    }


@pytest.fixture(scope="package")
def oracles(base, folders):
    return {digest: Oracle(base, folders.get(digest)) for digest in [None, *folders]}


@pytest.fixture(scope="package", params=VARIANTS_ON_TARGET)
def variant(request):
    return VARIANTS[request.param]


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def shared(variant, base, folders):
    name, own = variant
    settings = engine_settings(base, **own, **CRAMPED, **TARGET)
    shared = SharedEngine(ENGINES[name].start, settings, folders)
    # The built-in engine would otherwise draft by the clock, and so differently in each run.
    are_free = mock.patch.object(StepCosts, "slowdowns", lambda _, rows, most: [1] * (most + 1))
    with vllm_variables(), are_free:
        yield shared
        await shared.close()


@pytest_asyncio.fixture(loop_scope="package")
async def engine(shared):
    return await shared.get()
