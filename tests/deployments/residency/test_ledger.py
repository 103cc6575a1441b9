import random

import pytest

from lorafleet_deployments.residency.heat import HALF_LIFE, Heat
from lorafleet_deployments.residency.ledger import (
    ARRIVING,
    PATIENCE,
    WARMING,
    WIDEN_EVERY,
    Admission,
    Ledger,
    Pause,
)
from lorafleet_deployments.sharing.shares import Share

FLOOD, QUIET = Share("flood"), Share("quiet")


def indifferent(digest):
    return 0


def arrive(ledger, digest, size=1, share=FLOOD):
    ledger.request(digest, size, share)
    return ledger.admit()


def finish(ledger, digest):
    ledger.release(digest)
    return ledger.admit()


def use(ledger, heat, digests, size=1, share=FLOOD):
    for digest in digests:
        heat.touch(digest, size)
        arrive(ledger, digest, size, share)
        finish(ledger, digest)


def test_one_scan_of_cold_adapters_does_not_flush_the_hot_set():
    heat, hot = Heat(), [f"hot{n}" for n in range(7)]
    weighed, by_recency = Ledger(8, heat.worth), Ledger(8, indifferent)
    traffic = hot * 5 + [f"cold{n}" for n in range(500)]
    use(weighed, heat, traffic)
    use(by_recency, Heat(), traffic)
    assert set(hot) < set(weighed.held)
    assert not set(hot) & set(by_recency.held)


def test_a_new_hot_set_displaces_the_old():
    heat = Heat()
    ledger = Ledger(3, heat.worth)
    use(ledger, heat, "abc" * HALF_LIFE)
    use(ledger, heat, "xyz" * HALF_LIFE)
    assert set(ledger.held) == set("xyz")


def test_of_two_used_alike_the_one_that_frees_more_for_its_reload_goes():
    heat, megabyte = Heat(), 1 << 20
    ledger = Ledger(101 * megabyte, heat.worth)
    use(ledger, heat, ["small"], megabyte)
    use(ledger, heat, ["large"], 100 * megabyte)
    assert arrive(ledger, "new", megabyte) == [Admission("new", evicted=("large",))]


def test_a_kept_adapter_outlasts_hotter_ones():
    heat = Heat()
    heat.kept = frozenset({"kept"})
    ledger = Ledger(2, heat.worth_near)
    use(ledger, heat, ["kept", *"aaabbb"])
    assert set(ledger.held) == {"kept", "b"}


def test_among_equals_the_least_recently_used_idle_adapter_is_evicted():
    ledger = Ledger(3, indifferent)
    for digest in "abc":
        arrive(ledger, digest)
    finish(ledger, "c")
    finish(ledger, "b")
    assert arrive(ledger, "d") == [Admission("d", evicted=("c",))]


def test_a_waiter_is_overtaken_only_so_often():
    ledger = Ledger(1, indifferent)
    arrive(ledger, "hot")
    arrive(ledger, "cold")
    assert sum(len(arrive(ledger, "hot")) for _ in range(3 * PATIENCE)) == PATIENCE
    admissions = [finish(ledger, "hot") for _ in range(1 + PATIENCE)]
    assert admissions == [[]] * PATIENCE + [[Admission("cold", evicted=("hot",))]]


def test_an_aged_waiter_closes_one_adapter_and_the_others_flow_on():
    ledger = Ledger(2, indifferent, patience=0)
    for digest in "abb":
        arrive(ledger, digest)
    assert arrive(ledger, "cold") == []
    assert arrive(ledger, "a") == []
    assert arrive(ledger, "b") == [Admission("b")]
    assert finish(ledger, "a") == [Admission("cold", evicted=("a",))]


def test_a_waiter_does_not_sit_out_one_endless_request():
    ledger = Ledger(2, indifferent)
    for digest in ("endless", "hot", "hot", "cold"):
        arrive(ledger, digest)
    for _ in range(PATIENCE + WIDEN_EVERY):
        assert arrive(ledger, "hot") == [Admission("hot")]
        finish(ledger, "hot")
    assert arrive(ledger, "hot") == finish(ledger, "hot") == []
    assert finish(ledger, "hot")[0] == Admission("cold", evicted=("hot",))


def test_a_waiter_that_gives_up_reopens_what_it_closed():
    ledger = Ledger(1, indifferent, patience=0)
    for digest in "aba":
        arrive(ledger, digest)
    ledger.withdraw("b")
    assert ledger.admit() == [Admission("a")]


def test_small_adapters_do_not_take_the_room_that_a_large_one_waits_for():
    ledger = Ledger(10, indifferent, patience=0)
    arrive(ledger, "running", 5)
    assert arrive(ledger, "large", 10) == []
    assert arrive(ledger, "small", 1) == []
    assert finish(ledger, "running") == [Admission("large", evicted=("running",))]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("largest", [1, 3])
def test_nobody_starves_under_endless_hot_traffic(seed, largest):
    """Left alone, the hot adapters would never be idle: each gets a request at every tick."""
    rng, ledger, longest = random.Random(seed), Ledger(4, indifferent), 10
    sizes = dict.fromkeys("abcd", 1) | {f"cold{n}": rng.randint(1, largest) for n in range(50)}
    waiting, running = {}, []
    for now in range(1000):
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
            requests = waiting.pop(admission.key)
            running += [(now + rng.randint(2, longest), admission.key) for _ in requests]
        assert sum(sizes[digest] for digest in ledger.held) == ledger.used <= 4
        for (since, num_ahead), *_ in waiting.values():
            assert now - since <= PATIENCE / 4 + longest * (num_ahead + 1)


def test_a_quiet_tenant_gets_the_room_of_the_floods_least_used_adapter():
    ledger = Ledger(3, indifferent)
    for digest in "aabccd":
        arrive(ledger, digest)
    assert arrive(ledger, "quiet", share=QUIET) == [Pause("b")]
    assert arrive(ledger, "b") == []
    assert arrive(ledger, "a") == [Admission("a")]
    assert finish(ledger, "b") == [Admission("quiet", evicted=("b",))]


def test_what_was_paused_goes_before_its_tenants_other_waiters():
    ledger = Ledger.of_places(2)
    for key in "abc":
        arrive(ledger, key)
    assert arrive(ledger, "quiet", share=QUIET) == [Pause("b")]
    finish(ledger, "b")
    ledger.request("b", 1, FLOOD, ARRIVING.after_pause(16))
    assert [each.key for each in finish(ledger, "quiet")] == ["b"]


def test_the_room_that_was_made_for_a_tenant_is_not_taken_back():
    """Once it has given way, the flood uses less than the other, and so would go first."""
    ledger = Ledger(32, indifferent)
    arrive(ledger, "first", 12, QUIET)
    for digest in "abc":
        arrive(ledger, digest, 10)
    assert arrive(ledger, "second", 5, QUIET) == [Pause("b")]
    assert finish(ledger, "b") == [Admission("second", evicted=("b",))]


def between_two_quiet_requests():
    ledger = Ledger(2, indifferent)
    for digest in "aab":
        arrive(ledger, digest)
    assert arrive(ledger, "quiet", share=QUIET) == [Pause("b")]
    finish(ledger, "b")
    assert arrive(ledger, "b") == []
    assert ledger.release("quiet")
    return ledger


def test_an_adapter_that_others_were_paused_for_stays_for_a_grace_after_each_request():
    ledger = between_two_quiet_requests()
    assert ledger.admit() == []
    assert arrive(ledger, "quiet", share=QUIET) == [Admission("quiet")]
    assert ledger.release("quiet")
    ledger.end_grace("quiet")
    assert ledger.admit() == []
    ledger.end_grace("quiet")
    assert ledger.admit() == [Admission("b", evicted=("quiet",))]


@pytest.mark.parametrize("share", [QUIET, Share("newcomer")])
def test_a_grace_holds_up_only_other_tenants_that_are_running(share):
    ledger = between_two_quiet_requests()
    assert arrive(ledger, "next", share=share) == [Admission("next", evicted=("quiet",))]


def test_the_room_that_was_made_for_a_waiter_is_not_kept_for_an_older_one():
    ledger, heavy = Ledger(10, indifferent, patience=0), Share("heavy", 4)
    arrive(ledger, "own", 4, heavy)
    for digest in "ab":
        arrive(ledger, digest, 2)
    assert arrive(ledger, "huge", 9, heavy) == []
    assert arrive(ledger, "small", 2, heavy) == [Pause("b")]
    assert finish(ledger, "b") == [Admission("small")]


@pytest.mark.parametrize("standing", [ARRIVING.after_pause(15), WARMING])
def test_nobody_is_paused_for_a_warming_or_for_one_that_was_paused_before_its_run(standing):
    ledger = Ledger.of_places(2)
    for key in "ab":
        arrive(ledger, key)
    ledger.request("quiet", 1, QUIET, standing)
    assert ledger.admit() == []


def test_an_adapter_that_is_being_moved_is_paused_last():
    ledger = Ledger(2, indifferent, moving={"b"})
    for digest in "aab":
        arrive(ledger, digest)
    assert arrive(ledger, "quiet", share=QUIET) == [Pause("a")]


def test_one_huge_adapter_gives_way_once_it_has_had_its_run():
    ledger = Ledger(10, indifferent)
    arrive(ledger, "huge", 10)
    assert arrive(ledger, "small", 1, QUIET) == []
    ledger.settle("huge")
    assert ledger.admit() == [Pause("huge")]


def test_a_floods_aged_waiter_closes_none_of_a_quiet_tenants_adapters():
    ledger = Ledger(2, indifferent, patience=0)
    arrive(ledger, "quiet", share=QUIET)
    for digest in ("hot", "hot", "cold", "colder"):
        arrive(ledger, digest)
    assert arrive(ledger, "quiet", share=QUIET) == [Admission("quiet")]


def test_a_flood_of_hotter_adapters_does_not_evict_a_quiet_tenants():
    heat = Heat()
    ledger = Ledger(4, heat.worth)
    use(ledger, heat, ["quiet"], share=QUIET)
    use(ledger, heat, "aabbccddeeffgg" * 10)
    assert "quiet" in ledger.held


def test_a_tenant_that_has_long_gone_keeps_no_room():
    heat = Heat()
    ledger = Ledger(4, heat.worth)
    use(ledger, heat, ["gone"], share=QUIET)
    use(ledger, heat, "abcd" * 2 * HALF_LIFE)
    assert set(ledger.held) == set("abcd")
