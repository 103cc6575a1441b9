import asyncio
import random

import pytest

from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.replica.allocator import (
    HALF_LIFE,
    NEVER_PREEMPTS,
    NO_BACKOFF,
    PATIENCE,
    WIDEN_EVERY,
    Admit,
    Allocator,
    AsyncAllocator,
    Backoff,
    EvictionScores,
    Preempt,
    Requester,
)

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
    heat, hot = EvictionScores(), [f"hot{n}" for n in range(7)]
    weighed, by_recency = Allocator(8, heat.score), Allocator(8, indifferent)
    traffic = hot * 5 + [f"cold{n}" for n in range(500)]
    use(weighed, heat, traffic)
    use(by_recency, EvictionScores(), traffic)
    assert set(hot) < set(weighed.held)
    assert not set(hot) & set(by_recency.held)


def test_a_new_hot_set_displaces_the_old():
    heat = EvictionScores()
    ledger = Allocator(3, heat.score)
    use(ledger, heat, "abc" * HALF_LIFE)
    use(ledger, heat, "xyz" * HALF_LIFE)
    assert set(ledger.held) == set("xyz")


def test_of_two_used_alike_the_one_that_frees_more_for_its_reload_goes():
    heat, megabyte = EvictionScores(), 1 << 20
    ledger = Allocator(101 * megabyte, heat.score)
    use(ledger, heat, ["small"], megabyte)
    use(ledger, heat, ["large"], 100 * megabyte)
    assert arrive(ledger, "new", megabyte) == [Admit("new", evicted=("large",))]


def test_a_kept_adapter_outlasts_hotter_ones():
    heat = EvictionScores()
    heat.kept = frozenset({"kept"})
    ledger = Allocator(2, heat.score_or_kept)
    use(ledger, heat, ["kept", *"aaabbb"])
    assert set(ledger.held) == {"kept", "b"}


def test_among_equals_the_least_recently_used_idle_adapter_is_evicted():
    ledger = Allocator(3, indifferent)
    for digest in "abc":
        arrive(ledger, digest)
    finish(ledger, "c")
    finish(ledger, "b")
    assert arrive(ledger, "d") == [Admit("d", evicted=("c",))]


def test_a_waiter_is_overtaken_only_so_often():
    ledger = Allocator(1, indifferent)
    arrive(ledger, "hot")
    arrive(ledger, "cold")
    assert sum(len(arrive(ledger, "hot")) for _ in range(3 * PATIENCE)) == PATIENCE
    admissions = [finish(ledger, "hot") for _ in range(1 + PATIENCE)]
    assert admissions == [[]] * PATIENCE + [[Admit("cold", evicted=("hot",))]]


def test_an_aged_waiter_closes_one_adapter_and_the_others_flow_on():
    ledger = Allocator(2, indifferent, patience=0)
    for digest in "abb":
        arrive(ledger, digest)
    assert arrive(ledger, "cold") == []
    assert arrive(ledger, "a") == []
    assert arrive(ledger, "b") == [Admit("b")]
    assert finish(ledger, "a") == [Admit("cold", evicted=("a",))]


def test_a_waiter_does_not_sit_out_one_endless_request():
    ledger = Allocator(2, indifferent)
    for digest in ("endless", "hot", "hot", "cold"):
        arrive(ledger, digest)
    for _ in range(PATIENCE + WIDEN_EVERY):
        assert arrive(ledger, "hot") == [Admit("hot")]
        finish(ledger, "hot")
    assert arrive(ledger, "hot") == finish(ledger, "hot") == []
    assert finish(ledger, "hot")[0] == Admit("cold", evicted=("hot",))


def test_a_waiter_that_gives_up_reopens_what_it_closed():
    ledger = Allocator(1, indifferent, patience=0)
    for digest in "aba":
        arrive(ledger, digest)
    ledger.withdraw("b")
    assert ledger.admit() == [Admit("a")]


def test_small_adapters_do_not_take_the_room_that_a_large_one_waits_for():
    ledger = Allocator(10, indifferent, patience=0)
    arrive(ledger, "running", 5)
    assert arrive(ledger, "large", 10) == []
    assert arrive(ledger, "small", 1) == []
    assert finish(ledger, "running") == [Admit("large", evicted=("running",))]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("largest", [1, 3])
def test_nobody_starves_under_endless_hot_traffic(seed, largest):
    """Left alone, the hot adapters would never be idle: each gets a request at every tick."""
    rng, ledger, longest = random.Random(seed), Allocator(4, indifferent), 10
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
    ledger = Allocator(3, indifferent)
    for digest in "aabccd":
        arrive(ledger, digest)
    assert arrive(ledger, "quiet", share=QUIET) == [Preempt("b")]
    assert arrive(ledger, "b") == []
    assert arrive(ledger, "a") == [Admit("a")]
    assert finish(ledger, "b") == [Admit("quiet", evicted=("b",))]


def test_what_was_paused_goes_before_its_tenants_other_waiters():
    ledger = Allocator.for_batch(2)
    for key in "abc":
        arrive(ledger, key)
    assert arrive(ledger, "quiet", share=QUIET) == [Preempt("b")]
    finish(ledger, "b")
    ledger.request("b", 1, FLOOD, NO_BACKOFF.after_preemption(16))
    assert [each.key for each in finish(ledger, "quiet")] == ["b"]


def test_the_room_that_was_made_for_a_tenant_is_not_taken_back():
    """Once it has given way, the flood uses less than the other, and so would go first."""
    ledger = Allocator(32, indifferent)
    arrive(ledger, "first", 12, QUIET)
    for digest in "abc":
        arrive(ledger, digest, 10)
    assert arrive(ledger, "second", 5, QUIET) == [Preempt("b")]
    assert finish(ledger, "b") == [Admit("second", evicted=("b",))]


def between_two_quiet_requests():
    ledger = Allocator(2, indifferent)
    for digest in "aab":
        arrive(ledger, digest)
    assert arrive(ledger, "quiet", share=QUIET) == [Preempt("b")]
    finish(ledger, "b")
    assert arrive(ledger, "b") == []
    assert ledger.release("quiet")
    return ledger


def test_an_adapter_that_others_were_paused_for_stays_for_a_grace_after_each_request():
    ledger = between_two_quiet_requests()
    assert ledger.admit() == []
    assert arrive(ledger, "quiet", share=QUIET) == [Admit("quiet")]
    assert ledger.release("quiet")
    ledger.end_grace("quiet")
    assert ledger.admit() == []
    ledger.end_grace("quiet")
    assert ledger.admit() == [Admit("b", evicted=("quiet",))]


@pytest.mark.parametrize("share", [QUIET, Share("newcomer")])
def test_a_grace_holds_up_only_other_tenants_that_are_running(share):
    ledger = between_two_quiet_requests()
    assert arrive(ledger, "next", share=share) == [Admit("next", evicted=("quiet",))]


def test_the_room_that_was_made_for_a_waiter_is_not_kept_for_an_older_one():
    ledger, heavy = Allocator(10, indifferent, patience=0), Share("heavy", 4)
    arrive(ledger, "own", 4, heavy)
    for digest in "ab":
        arrive(ledger, digest, 2)
    assert arrive(ledger, "huge", 9, heavy) == []
    assert arrive(ledger, "small", 2, heavy) == [Preempt("b")]
    assert finish(ledger, "b") == [Admit("small")]


@pytest.mark.parametrize("backoff", [NO_BACKOFF.after_preemption(15), NEVER_PREEMPTS])
def test_nobody_is_paused_for_a_warming_or_for_one_that_was_paused_before_its_run(backoff):
    ledger = Allocator.for_batch(2)
    for key in "ab":
        arrive(ledger, key)
    ledger.request("quiet", 1, QUIET, backoff)
    assert ledger.admit() == []


def test_an_adapter_that_is_being_moved_is_paused_last():
    ledger = Allocator(2, indifferent, moving={"b"})
    for digest in "aab":
        arrive(ledger, digest)
    assert arrive(ledger, "quiet", share=QUIET) == [Preempt("a")]


def test_one_huge_adapter_gives_way_once_it_has_had_its_run():
    ledger = Allocator(10, indifferent)
    arrive(ledger, "huge", 10)
    assert arrive(ledger, "small", 1, QUIET) == []
    ledger.end_protection("huge")
    assert ledger.admit() == [Preempt("huge")]


def test_a_floods_aged_waiter_closes_none_of_a_quiet_tenants_adapters():
    ledger = Allocator(2, indifferent, patience=0)
    arrive(ledger, "quiet", share=QUIET)
    for digest in ("hot", "hot", "cold", "colder"):
        arrive(ledger, digest)
    assert arrive(ledger, "quiet", share=QUIET) == [Admit("quiet")]


def test_a_flood_of_hotter_adapters_does_not_evict_a_quiet_tenants():
    heat = EvictionScores()
    ledger = Allocator(4, heat.score)
    use(ledger, heat, ["quiet"], share=QUIET)
    use(ledger, heat, "aabbccddeeffgg" * 10)
    assert "quiet" in ledger.held


def test_a_tenant_that_has_long_gone_keeps_no_room():
    heat = EvictionScores()
    ledger = Allocator(4, heat.score)
    use(ledger, heat, ["gone"], share=QUIET)
    use(ledger, heat, "abcd" * 2 * HALF_LIFE)
    assert set(ledger.held) == set("abcd")


async def test_one_that_has_backed_off_may_pause_others_again():
    ledger, paused = Allocator.for_batch(2), asyncio.Event()
    holds, flood = (
        AsyncAllocator(ledger, on_idle=ledger.remove),
        Requester(Share("flood"), paused.set),
    )

    async def come_back():
        async with holds.hold("quiet", 1, Requester(Share("quiet"), backoff=Backoff(True, 0.01))):
            return list(ledger.held)

    async with holds.hold("old", 1, flood):
        async with holds.hold("young", 1, flood):
            quiet = asyncio.create_task(come_back())
            await asyncio.sleep(0)
            assert not paused.is_set()
            await paused.wait()
        assert await quiet == ["old", "quiet"]


async def test_a_grace_ends_by_itself(monkeypatch):
    monkeypatch.setattr("lorafleet_deployments.replica.allocator.GRACE_S", 0.01)
    ledger, paused = Allocator(2, score=lambda key: 0), asyncio.Event()
    holds, flood = (
        AsyncAllocator(ledger, on_idle=lambda key: None),
        Requester(Share("flood"), paused.set),
    )

    async def use(key, holder):
        async with holds.hold(key, 1, holder):
            return list(ledger.held)

    async with holds.hold("old", 1, flood):
        async with holds.hold("young", 1, flood):
            quiet = asyncio.create_task(use("quiet", Requester(Share("quiet"))))
            await paused.wait()
        assert await quiet == ["old", "quiet"]
        assert await use("young", flood) == ["old", "young"]
