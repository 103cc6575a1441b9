import random

import pytest

from deployments.residency.ledger import Admission, Ledger


def arrive(ledger, digest, size=1):
    ledger.request(digest, size)
    return ledger.admit()


def finish(ledger, digest):
    ledger.release(digest)
    return ledger.admit()


def test_the_least_recently_used_idle_adapter_is_evicted():
    ledger = Ledger(3)
    for digest in "abc":
        arrive(ledger, digest)
    finish(ledger, "c")
    finish(ledger, "b")
    assert arrive(ledger, "d") == [Admission("d", evicted=("c",))]


def test_a_waiter_closes_one_adapter_and_the_others_flow_on():
    ledger = Ledger(2)
    for digest in "abb":
        arrive(ledger, digest)
    assert arrive(ledger, "cold") == []
    assert arrive(ledger, "a") == []
    assert arrive(ledger, "b") == [Admission("b")]
    assert finish(ledger, "a") == [Admission("cold", evicted=("a",))]


def test_a_waiter_that_gives_up_reopens_what_it_closed():
    ledger = Ledger(1)
    for digest in "aba":
        arrive(ledger, digest)
    ledger.withdraw("b")
    assert ledger.admit() == [Admission("a")]


def test_small_adapters_do_not_take_the_room_that_a_large_one_waits_for():
    ledger = Ledger(10)
    arrive(ledger, "running", 5)
    assert arrive(ledger, "large", 10) == []
    assert arrive(ledger, "small", 1) == []
    assert finish(ledger, "running") == [Admission("large", evicted=("running",))]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("largest", [1, 3])
def test_nobody_starves_under_endless_hot_traffic(seed, largest):
    """Left alone, the hot adapters would never be idle: each gets a request at every tick."""
    rng, ledger, longest = random.Random(seed), Ledger(4), 10
    sizes = dict.fromkeys("abcd", 1) | {f"cold{n}": rng.randint(1, largest) for n in range(50)}
    waiting, running = {}, []
    for now in range(2000):
        cold = [rng.choice(list(sizes))] if rng.random() < 0.05 else []
        for digest in [*"abcd", *cold]:
            ledger.request(digest, sizes[digest])
            waiting.setdefault(digest, []).append((now, len(waiting)))
        for end, digest in running:
            if end == now:
                ledger.release(digest)
        running = [(end, digest) for end, digest in running if end > now]
        for admission in ledger.admit():
            assert not {digest for _, digest in running} & set(admission.evicted)
            requests = waiting.pop(admission.digest)
            running += [(now + rng.randint(2, longest), admission.digest) for _ in requests]
        assert sum(sizes[digest] for digest in ledger.held) == ledger.used <= 4
        for (since, num_ahead), *_ in waiting.values():
            assert now - since <= longest * (num_ahead + 1)
