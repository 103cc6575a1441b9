from collections import Counter

import pytest

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.bench.workloads import WORKLOADS, select_workloads

IDS = range(32, 96)


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("distinct", [1] * 32),
        ("identical", [32]),
        ("uniform", [6, 6, 5, 5, 5, 5]),
        ("skewed", [11, 8, 5, 3, 2, 1, 1, 1]),
    ],
)
def test_requests_are_shared_among_adapters_as_in_punica(name, shares):
    counts = Counter(ask.adapter for ask in WORKLOADS[name].asks("0", IDS))
    assert counts == dict(enumerate(shares))
    assert len(shares) == WORKLOADS[name].num_adapters


def test_a_seed_repeats_its_prompts_and_no_other_run_starts_with_one_of_them():
    assert WORKLOADS["skewed"].asks("0", IDS) == WORKLOADS["skewed"].asks("0", IDS)
    asks = [ask for each in WORKLOADS.values() for seed in "01" for ask in each.asks(seed, IDS)]
    assert len({tuple(ask.prompt[:8]) for ask in asks}) == len(asks)


def test_the_sweep_varies_the_adapters_and_never_the_lengths():
    few, many = WORKLOADS["sweep-5"].asks("0", IDS), WORKLOADS["sweep-2000"].asks("1", IDS)
    assert [(len(a.prompt), a.new_tokens) for a in few] == [
        (len(a.prompt), a.new_tokens) for a in many
    ]
    assert {ask.adapter for ask in few} == set(range(5))
    assert len({ask.adapter for ask in many}) > 0.9 * len(many)


def test_workloads_are_chosen_by_name_or_group():
    assert [w.name for w in select_workloads(["skewed", "punica", "base"])] == [
        "skewed",
        "uniform",
        "base",
    ]
    with pytest.raises(InvalidRequestError, match=r"'zipf'. Use yardstick, distinct, "):
        select_workloads(["zipf"])
