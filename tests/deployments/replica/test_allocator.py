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


def arrive(allocator, digest, size=1, share=FLOOD):
    allocator.request(digest, size, share)
    return allocator.admit()


def finish(allocator, digest):
    allocator.release(digest)
    return allocator.admit()


def use(allocator, scores, digests, size=1, share=FLOOD):
    for digest in digests:
        scores.touch(digest, size)
        arrive(allocator, digest, size, share)
        finish(allocator, digest)


def test_one_scan_of_cold_adapters_does_not_flush_the_hot_set():
    scores, hot = EvictionScores(), [f"hot{n}" for n in range(7)]
    weighed, by_recency = Allocator(8, scores.score), Allocator(8, indifferent)
    traffic = hot * 5 + [f"cold{n}" for n in range(500)]
    use(weighed, scores, traffic)
    use(by_recency, EvictionScores(), traffic)
    assert set(hot) < set(weighed.held)
    assert not set(hot) & set(by_recency.held)


def test_a_new_hot_set_displaces_the_old():
    scores = EvictionScores()
    allocator = Allocator(3, scores.score)
    use(allocator, scores, "abc" * HALF_LIFE)
    use(allocator, scores, "xyz" * HALF_LIFE)
    assert set(allocator.held) == set("xyz")


def test_of_two_used_alike_the_one_that_frees_more_for_its_reload_goes():
    scores, megabyte = EvictionScores(), 1 << 20
    allocator = Allocator(101 * megabyte, scores.score)
    use(allocator, scores, ["small"], megabyte)
    use(allocator, scores, ["large"], 100 * megabyte)
    assert arrive(allocator, "new", megabyte) == [Admit("new", evicted=("large",))]


def test_a_kept_adapter_outlasts_hotter_ones():
    scores = EvictionScores()
    scores.kept = frozenset({"kept"})
    allocator = Allocator(2, scores.score_or_kept)
    use(allocator, scores, ["kept", *"aaabbb"])
    assert set(allocator.held) == {"kept", "b"}


def test_among_equals_the_least_recently_used_idle_adapter_is_evicted():
    allocator = Allocator(3, indifferent)
    for digest in "abc":
        arrive(allocator, digest)
    finish(allocator, "c")
    finish(allocator, "b")
    assert arrive(allocator, "d") == [Admit("d", evicted=("c",))]


def test_a_waiter_is_overtaken_only_so_often():
    allocator = Allocator(1, indifferent)
    arrive(allocator, "hot")
    arrive(allocator, "cold")
    assert sum(len(arrive(allocator, "hot")) for _ in range(3 * PATIENCE)) == PATIENCE
    admissions = [finish(allocator, "hot") for _ in range(1 + PATIENCE)]
    assert admissions == [[]] * PATIENCE + [[Admit("cold", evicted=("hot",))]]


def test_an_aged_waiter_drains_one_adapter_and_the_others_flow_on():
    allocator = Allocator(2, indifferent, patience=0)
    for digest in "abb":
        arrive(allocator, digest)
    assert arrive(allocator, "cold") == []
    assert arrive(allocator, "a") == []
    assert arrive(allocator, "b") == [Admit("b")]
    assert finish(allocator, "a") == [Admit("cold", evicted=("a",))]


def test_a_waiter_does_not_sit_out_one_endless_request():
    allocator = Allocator(2, indifferent)
    for digest in ("endless", "hot", "hot", "cold"):
        arrive(allocator, digest)
    for _ in range(PATIENCE + WIDEN_EVERY):
        assert arrive(allocator, "hot") == [Admit("hot")]
        finish(allocator, "hot")
    assert arrive(allocator, "hot") == finish(allocator, "hot") == []
    assert finish(allocator, "hot")[0] == Admit("cold", evicted=("hot",))


def test_a_waiter_that_gives_up_reopens_what_it_drained():
    allocator = Allocator(1, indifferent, patience=0)
    for digest in "aba":
        arrive(allocator, digest)
    allocator.withdraw("b")
    assert allocator.admit() == [Admit("a")]


def test_small_adapters_do_not_take_the_room_that_a_large_one_waits_for():
    allocator = Allocator(10, indifferent, patience=0)
    arrive(allocator, "running", 5)
    assert arrive(allocator, "large", 10) == []
    assert arrive(allocator, "small", 1) == []
    assert finish(allocator, "running") == [Admit("large", evicted=("running",))]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("largest", [1, 3])
def test_nobody_starves_under_endless_hot_traffic(seed, largest):
    """Left alone, the hot adapters would never be idle: each gets a request at every tick."""
    rng, allocator, longest = random.Random(seed), Allocator(4, indifferent), 10
    sizes = dict.fromkeys("abcd", 1) | {f"cold{n}": rng.randint(1, largest) for n in range(50)}
    waiting, running = {}, []
    for now in range(1000):
        cold = [rng.choice(list(sizes))] if rng.random() < 0.05 else []
        for digest in [*"abcd", *cold]:
            allocator.request(digest, sizes[digest])
            waiting.setdefault(digest, []).append((now, len(waiting)))
        for end, digest in running:
            if end == now:
                allocator.release(digest)
        running = [(end, digest) for end, digest in running if end > now]
        for admission in allocator.admit():
            assert not {digest for _, digest in running} & set(admission.evicted)
            requests = waiting.pop(admission.key)
            running += [(now + rng.randint(2, longest), admission.key) for _ in requests]
        assert sum(sizes[digest] for digest in allocator.held) == allocator.used <= 4
        for (since, num_ahead), *_ in waiting.values():
            assert now - since <= PATIENCE / 4 + longest * (num_ahead + 1)


def test_a_quiet_tenant_gets_the_room_of_the_floods_least_used_adapter():
    allocator = Allocator(3, indifferent)
    for digest in "aabccd":
        arrive(allocator, digest)
    assert arrive(allocator, "quiet", share=QUIET) == [Preempt("b")]
    assert arrive(allocator, "b") == []
    assert arrive(allocator, "a") == [Admit("a")]
    assert finish(allocator, "b") == [Admit("quiet", evicted=("b",))]


def test_what_was_preempted_goes_before_its_tenants_other_waiters():
    allocator = Allocator.for_batch(2)
    for key in "abc":
        arrive(allocator, key)
    assert arrive(allocator, "quiet", share=QUIET) == [Preempt("b")]
    finish(allocator, "b")
    allocator.request("b", 1, FLOOD, NO_BACKOFF.after_preemption(16))
    assert [each.key for each in finish(allocator, "quiet")] == ["b"]


def test_the_room_that_was_made_for_a_tenant_is_not_taken_back():
    """Once it has given way, the flood uses less than the other, and so would go first."""
    allocator = Allocator(32, indifferent)
    arrive(allocator, "first", 12, QUIET)
    for digest in "abc":
        arrive(allocator, digest, 10)
    assert arrive(allocator, "second", 5, QUIET) == [Preempt("b")]
    assert finish(allocator, "b") == [Admit("second", evicted=("b",))]


def between_two_quiet_requests():
    allocator = Allocator(2, indifferent)
    for digest in "aab":
        arrive(allocator, digest)
    assert arrive(allocator, "quiet", share=QUIET) == [Preempt("b")]
    finish(allocator, "b")
    assert arrive(allocator, "b") == []
    assert allocator.release("quiet")
    return allocator


def test_an_adapter_that_others_were_preempted_for_stays_for_a_grace_after_each_request():
    allocator = between_two_quiet_requests()
    assert allocator.admit() == []
    assert arrive(allocator, "quiet", share=QUIET) == [Admit("quiet")]
    assert allocator.release("quiet")
    allocator.end_grace("quiet")
    assert allocator.admit() == []
    allocator.end_grace("quiet")
    assert allocator.admit() == [Admit("b", evicted=("quiet",))]


@pytest.mark.parametrize("share", [QUIET, Share("newcomer")])
def test_a_grace_holds_up_only_other_tenants_that_are_running(share):
    allocator = between_two_quiet_requests()
    assert arrive(allocator, "next", share=share) == [Admit("next", evicted=("quiet",))]


def test_the_room_that_was_made_for_a_waiter_is_not_kept_for_an_older_one():
    allocator, heavy = Allocator(10, indifferent, patience=0), Share("heavy", 4)
    arrive(allocator, "own", 4, heavy)
    for digest in "ab":
        arrive(allocator, digest, 2)
    assert arrive(allocator, "huge", 9, heavy) == []
    assert arrive(allocator, "small", 2, heavy) == [Preempt("b")]
    assert finish(allocator, "b") == [Admit("small")]


@pytest.mark.parametrize("backoff", [NO_BACKOFF.after_preemption(15), NEVER_PREEMPTS])
def test_nobody_is_preempted_for_a_prefetch_or_for_a_request_that_is_backing_off(backoff):
    allocator = Allocator.for_batch(2)
    for key in "ab":
        arrive(allocator, key)
    allocator.request("quiet", 1, QUIET, backoff)
    assert allocator.admit() == []


def test_an_adapter_that_is_being_moved_is_preempted_last():
    allocator = Allocator(2, indifferent, moving={"b"})
    for digest in "aab":
        arrive(allocator, digest)
    assert arrive(allocator, "quiet", share=QUIET) == [Preempt("a")]


def test_one_huge_adapter_gives_way_once_it_has_had_its_run():
    allocator = Allocator(10, indifferent)
    arrive(allocator, "huge", 10)
    assert arrive(allocator, "small", 1, QUIET) == []
    allocator.end_protection("huge")
    assert allocator.admit() == [Preempt("huge")]


def test_a_floods_aged_waiter_drains_none_of_a_quiet_tenants_adapters():
    allocator = Allocator(2, indifferent, patience=0)
    arrive(allocator, "quiet", share=QUIET)
    for digest in ("hot", "hot", "cold", "colder"):
        arrive(allocator, digest)
    assert arrive(allocator, "quiet", share=QUIET) == [Admit("quiet")]


def test_a_flood_of_hotter_adapters_does_not_evict_a_quiet_tenants():
    scores = EvictionScores()
    allocator = Allocator(4, scores.score)
    use(allocator, scores, ["quiet"], share=QUIET)
    use(allocator, scores, "aabbccddeeffgg" * 10)
    assert "quiet" in allocator.held


def test_a_tenant_that_has_long_gone_keeps_no_room():
    scores = EvictionScores()
    allocator = Allocator(4, scores.score)
    use(allocator, scores, ["gone"], share=QUIET)
    use(allocator, scores, "abcd" * 2 * HALF_LIFE)
    assert set(allocator.held) == set("abcd")


async def test_one_that_has_backed_off_may_preempt_others_again():
    allocator, preempted = Allocator.for_batch(2), asyncio.Event()
    room = AsyncAllocator(allocator, on_idle=allocator.remove)
    flood = Requester(Share("flood"), preempted.set)

    async def come_back():
        async with room.hold("quiet", 1, Requester(Share("quiet"), backoff=Backoff(True, 0.01))):
            return list(allocator.held)

    async with room.hold("old", 1, flood):
        async with room.hold("young", 1, flood):
            quiet = asyncio.create_task(come_back())
            await asyncio.sleep(0)
            assert not preempted.is_set()
            await preempted.wait()
        assert await quiet == ["old", "quiet"]


async def test_a_grace_ends_by_itself(monkeypatch):
    monkeypatch.setattr("lorafleet_deployments.replica.allocator.GRACE_S", 0.01)
    allocator, preempted = Allocator(2, score=lambda key: 0), asyncio.Event()
    room = AsyncAllocator(allocator, on_idle=lambda key: None)
    flood = Requester(Share("flood"), preempted.set)

    async def use(key, requester):
        async with room.hold(key, 1, requester):
            return list(allocator.held)

    async with room.hold("old", 1, flood):
        async with room.hold("young", 1, flood):
            quiet = asyncio.create_task(use("quiet", Requester(Share("quiet"))))
            await preempted.wait()
        assert await quiet == ["old", "quiet"]
        assert await use("young", flood) == ["old", "young"]


JOB = Share("flood", is_background=True)


def test_a_job_gives_way_to_each_of_its_own_tenants_requests_at_once():
    allocator = Allocator(3, indifferent)
    for digest in "aabc":
        arrive(allocator, digest, share=JOB)
    assert arrive(allocator, "x") == [Preempt("c")]
    allocator.request("y", 1, FLOOD, Backoff(is_resumed=True, delay_s=60))
    assert allocator.admit() == [Preempt("b")]
    for paused, taker in ["cy", "bx"]:
        allocator.release(paused, is_background=True)
        assert arrive(allocator, paused, share=JOB) == [Admit(taker, (paused,))]
    assert finish(allocator, "x") == [Admit("c", ("x",))]


def test_a_job_preempts_nobody_and_drains_nothing_however_long_it_waits():
    allocator = Allocator(2, indifferent)
    for digest in "ab":
        arrive(allocator, digest, share=QUIET)
    assert arrive(allocator, "job", share=JOB) == []
    for _ in range(2 * WIDEN_EVERY):
        assert arrive(allocator, "a", share=QUIET) == [Admit("a")]


def test_an_adapter_that_a_job_shares_is_preempted_once_only_the_job_uses_it():
    allocator = Allocator(1, indifferent)
    arrive(allocator, "shared", share=JOB)
    assert arrive(allocator, "shared") == [Admit("shared")]
    assert arrive(allocator, "other") == []
    assert finish(allocator, "shared") == [Preempt("shared")]


def test_a_job_that_scans_cold_adapters_as_fast_as_it_may_leaves_the_hot_ones():
    scores, hot = EvictionScores(), [f"hot{n}" for n in range(6)]
    allocator, running = Allocator(8, scores.score, is_hot=scores.is_hot), []
    use(allocator, scores, ["rare", "rarer", *hot, *hot])
    for number in range(500):
        running += arrive(allocator, f"cold{number}", share=JOB)
    for admitted in running:  # which grows
        allocator.release(admitted.key, is_background=True)
        running += allocator.admit()
    assert [each.key for each in running] == [f"cold{number}" for number in range(500)]
    assert set(hot) < set(allocator.held)
