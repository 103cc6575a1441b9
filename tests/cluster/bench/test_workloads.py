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
    counts = Counter(request.adapter for request in WORKLOADS[name].requests("0", IDS))
    assert counts == dict(enumerate(shares))
    assert len(shares) == WORKLOADS[name].num_adapters


def test_a_seed_repeats_its_prompts_and_no_other_run_starts_with_one_of_them():
    assert WORKLOADS["skewed"].requests("0", IDS) == WORKLOADS["skewed"].requests("0", IDS)
    requests = [
        request
        for each in WORKLOADS.values()
        for seed in "01"
        for request in each.requests(seed, IDS)
    ]
    assert len({tuple(request.prompt[:8]) for request in requests}) == len(requests)


def test_the_sweep_varies_the_adapters_and_never_the_lengths():
    few, many = WORKLOADS["sweep-5"].requests("0", IDS), WORKLOADS["sweep-2000"].requests("1", IDS)
    assert [(len(a.prompt), a.new_tokens) for a in few] == [
        (len(a.prompt), a.new_tokens) for a in many
    ]
    assert {request.adapter for request in few} == set(range(5))
    assert len({request.adapter for request in many}) > 0.9 * len(many)


def test_workloads_are_chosen_by_name_or_group():
    assert [w.name for w in select_workloads(["skewed", "punica", "base"])] == [
        "skewed",
        "uniform",
        "base",
    ]
    with pytest.raises(InvalidRequestError, match=r"'zipf'. Use yardstick, distinct, "):
        select_workloads(["zipf"])
