"""Each engine that runs on the target, with adapters loaded, and PEFT to judge it."""

from pathlib import Path

import pytest
import pytest_asyncio

from lorafleet.errors import ConfigurationError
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

# On Gaudi the engine refuses all that this file asks for.
collect_ignore = ["test_logits_processors.py"] if TARGET["device"] == "hpu" else []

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
OWN_SETTINGS = {
    "builtin": {} if CRAMPED else {"kv_cache_bytes": 2**19},  # on a GPU too, in 16 bits
    # Two of torch's threads stall each other whenever the oracle takes a core.
    "vllm": {"threads": 1, "options": {"max_num_batched_tokens": 256}},
}


def runs_on_target(name):
    try:
        ENGINES[name].check(engine_settings(Path(), **TARGET))
    except ConfigurationError:
        return False
    return True


ENGINES_ON_TARGET = list(filter(runs_on_target, HARDWARE[TARGET["device"]].engines))
assert ENGINES_ON_TARGET, f"No engine runs on {TARGET}."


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


@pytest.fixture(scope="package", params=ENGINES_ON_TARGET)
def engine_name(request):
    return request.param


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def shared(engine_name, base, folders):
    settings = engine_settings(base, **OWN_SETTINGS.get(engine_name, {}), **CRAMPED, **TARGET)
    shared = SharedEngine(ENGINES[engine_name].start, settings, folders)
    with vllm_variables():
        yield shared
        await shared.close()


@pytest_asyncio.fixture(loop_scope="package")
async def engine(shared):
    return await shared.get()
