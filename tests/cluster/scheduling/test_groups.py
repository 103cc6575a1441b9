"""Where a prompt's many answers go, and how they are counted."""

import random
from collections import Counter

import pytest

from lorafleet_store.fleet.load import Group, ReplicaLimits, ReplicaLoad
from tests.cluster.scheduling.gateway import Gateway, job, report

LIMITS = ReplicaLimits(slots=8, requests=256, kv_tokens=20_000)


def group_of(size, prompt_tokens, name="group"):
    group = Group(name, size, prompt_tokens)
    return [job("a", prompt_tokens, group=group) for _ in range(size)]


def placed(groups, num_replicas=2, limits=LIMITS):
    """Returns how many of each group every replica gets, when all arrive at once."""
    gateway = Gateway({f"r{n}": report({"a": "slot"}, limits) for n in range(num_replicas)})
    for each in (each for group in groups for each in group):
        gateway.submit(each)
    return [Counter(gateway.sent.get(each) for each in group) for group in groups]


@pytest.mark.parametrize("prompt_tokens", [3, 100, 500])
def test_small_groups_stay_whole_and_are_spread_over_the_replicas(prompt_tokens):
    groups = placed([group_of(8, prompt_tokens, str(number)) for number in range(32)])
    assert {len(group) for group in groups} == {1}
    assert sum(groups, Counter()) == {"r0": 128, "r1": 128}


def test_a_large_group_uses_more_replicas_only_while_its_prompt_is_worth_it():
    assert placed([group_of(256, 50)]) == [{"r0": 128, "r1": 128}]
    assert set(placed([group_of(256, 50)], num_replicas=20)[0].values()) <= {32, 64}
    assert placed([group_of(40, 4000)]) == [{"r0": 40}]


def test_a_whole_group_runs_at_once_on_a_replica_that_holds_its_prompt_once():
    assert placed([group_of(256, 10_000)], num_replicas=1) == [{"r0": 256}]


def test_a_group_leaves_a_full_replica():
    assert placed([group_of(8, 5000)], limits=ReplicaLimits(8, 4, 10**6)) == [{"r0": 4, "r1": 4}]


def test_a_load_counts_each_groups_prompt_once_in_any_order():
    rng, load, present, started = random.Random(0), ReplicaLoad(), [], set()
    for _ in range(2000):
        action = rng.random()
        if action < 0.3 or not present:
            size = rng.choice([10, 20])
            group = rng.choice([None, Group(str(size), 9, size)])
            present.append(job("a", size + rng.choice([0, 3]), group=group))  # 3 more if resumed
            load.add(present[-1])
        elif action < 0.6:
            load.advance(request := rng.choice(present), 2)
            started.add(request.group)
        else:
            load.remove(present.pop(rng.randrange(len(present))))
        groups = {each.group for each in present if each.group}
        started &= groups
        fresh = sum(each.unshared_tokens for each in present if not each.output_tokens)
        own = sum(each.unshared_tokens + each.output_tokens for each in present)
        assert load.kv_tokens == own + sum(each.prompt_tokens for each in groups)
        assert load.prefill_tokens == fresh + sum(e.prompt_tokens for e in groups - started)
