import random
from collections import Counter

import pytest

from adapter_store.placement import Tier
from cluster.scheduling.routing import Candidate, choose


def fleet(*replicas):
    return [Candidate(f"r{n}", load, Tier(tier)) for n, (load, tier) in enumerate(replicas)]


@pytest.mark.parametrize(
    ("replicas", "expected"),
    [
        pytest.param([(0, "store"), (3, "slot")], "r1", id="a holder beats an idle replica"),
        pytest.param([(0, "disk"), (0, "host"), (0, "store")], "r1", id="the nearest tier"),
        pytest.param([(2, "slot"), (1, "slot")], "r1", id="the less loaded holder"),
        pytest.param([(20, "slot"), (0, "store")], "r1", id="a busy holder spills"),
        pytest.param([(40, "slot"), (0, "store"), (5, "disk")], "r2", id="to the next tier"),
        pytest.param([(22, "slot"), (20, "store")], "r0", id="not when all are as busy"),
        pytest.param([(500, "store")], "r0", id="the only replica is never too busy"),
    ],
)
def test_choice(replicas, expected):
    assert choose("digest", fleet(*replicas)).replica == expected


@pytest.mark.parametrize(("load", "expected"), [(3, "small"), (20, "large")])
def test_the_smallest_rank_class_is_preferred_until_it_is_busy(load, expected):
    candidates = [Candidate("large", 0, Tier.SLOT, 64), Candidate("small", load, Tier.STORE, 8)]
    assert choose("digest", candidates).replica == expected


def test_the_base_model_goes_to_the_least_loaded():
    assert choose(None, fleet((2, "store"), (1, "store"), (3, "store"))).replica == "r1"


def test_gateways_agree_on_cold_adapters_homes_and_spread_them():
    rng, homes = random.Random(0), Counter()
    for digest in map(str, range(400)):
        views = [fleet(*((rng.randint(0, 1), "store") for _ in range(4))) for _ in range(2)]
        (home,) = {choose(digest, rng.sample(view, 4)).replica for view in views}
        homes[home] += 1
    assert min(homes[f"r{n}"] for n in range(4)) > 70


def test_one_hot_adapter_keeps_the_load_bounded():
    loads = Counter()
    for _ in range(400):
        replicas = [(loads[f"r{n}"], "slot" if loads[f"r{n}"] else "store") for n in range(8)]
        loads[choose("hot", fleet(*replicas)).replica] += 1
    assert max(loads.values()) <= 1.25 * 400 / 8 + 3
