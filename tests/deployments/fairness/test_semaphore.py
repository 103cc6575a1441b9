import asyncio
import random
import threading
from collections import Counter

import pytest

from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore

A, B = Share("a"), Share("b")


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


async def settled():
    for _ in range(10):
        await asyncio.sleep(0)


async def hold(semaphore, share, until, started):
    async with semaphore.acquire(share):
        started.append(share.tenant)
        await until.wait()


async def work_until(end, semaphore, clock, share, length, had):
    while clock.now < end:
        async with semaphore.acquire(share):
            await asyncio.sleep(0)
            clock.now += length
            had[share.tenant] += length


async def test_a_busy_tenant_leaves_room_for_the_next():
    semaphore, started, done = FairSemaphore(total=3, per_tenant=2), [], asyncio.Event()
    tenants = ["busy"] * 5 + ["next", "last"]
    everyone = asyncio.gather(*(hold(semaphore, Share(each), done, started) for each in tenants))
    await asyncio.sleep(0)
    assert started == ["busy", "busy", "next"]
    done.set()
    await everyone
    assert started[3] == "last"


@pytest.mark.parametrize("num_callers", [1, 20])
@pytest.mark.parametrize("length", [1, 10])
async def test_time_goes_by_weight_whatever_the_callers_and_their_work(num_callers, length):
    clock, had = Clock(), Counter()
    semaphore = FairSemaphore(1, 1, clock)
    light = [work_until(2000, semaphore, clock, A, length, had) for _ in range(num_callers)]
    heavy = asyncio.ensure_future(work_until(2000, semaphore, clock, Share("b", 3), 1, had))
    await asyncio.gather(heavy, *light)
    assert had["b"] == pytest.approx(1500, abs=20)


async def test_turns_at_once_go_by_weight():
    semaphore, started, first, rest = FairSemaphore(4, 4), [], asyncio.Event(), asyncio.Event()
    everyone = asyncio.gather(
        *(hold(semaphore, Share("earlier"), first, []) for _ in range(4)),
        *(hold(semaphore, share, rest, started) for share in [A] * 4 + [Share("b", 3)] * 4),
    )
    await settled()
    first.set()
    await settled()
    assert Counter(started) == {"a": 1, "b": 3}
    rest.set()
    await everyone


async def test_time_away_earns_no_credit():
    clock, had = Clock(), Counter()
    semaphore = FairSemaphore(1, 1, clock)
    early = asyncio.create_task(work_until(200, semaphore, clock, A, 1, had))
    while clock.now < 100:  # noqa: ASYNC110 (the clock has no event)
        await asyncio.sleep(0)
    await asyncio.gather(early, work_until(200, semaphore, clock, B, 1, had))
    assert had["b"] == pytest.approx(50, abs=2)


@pytest.mark.parametrize("num_rounds", range(5))
async def test_a_waiter_that_leaves_at_any_moment_passes_its_turn_on(num_rounds):
    semaphore, started, done = FairSemaphore(1, 1), [], asyncio.Event()
    untils = [done, asyncio.Event(), done]
    tasks = [
        asyncio.create_task(hold(semaphore, Share(tenant), until, started))
        for tenant, until in zip("abc", untils, strict=True)
    ]
    await settled()
    done.set()
    for _ in range(num_rounds):
        await asyncio.sleep(0)
    tasks[1].cancel()
    await settled()
    assert (started[-1], all(task.done() for task in tasks)) == ("c", True)


@pytest.mark.parametrize("num_cancellations", [1, 2])
async def test_a_thread_keeps_its_turn_when_its_caller_leaves(num_cancellations):
    semaphore, may_end = FairSemaphore(1, 1), threading.Event()
    leaving = asyncio.create_task(semaphore.run(A, lambda: may_end.wait(60) / 0))
    following = asyncio.create_task(semaphore.run(B, may_end.is_set))
    for _ in range(num_cancellations):
        await settled()
        leaving.cancel()
    await settled()
    assert (leaving.done(), following.done()) == (num_cancellations == 2, False)
    may_end.set()
    assert await following
    assert leaving.cancelled()


async def test_a_failure_reaches_the_caller_and_frees_the_turn():
    semaphore = FairSemaphore(1, 1)
    with pytest.raises(ZeroDivisionError):
        await semaphore.run(A, lambda: 1 / 0)
    assert await semaphore.run(A, lambda: 1) == 1


@pytest.mark.parametrize("seed", range(20))
async def test_limits_hold_no_turn_is_withheld_and_each_tenant_keeps_its_order(seed):
    chance, clock = random.Random(seed), Clock()
    total, per_tenant = chance.randint(1, 5), chance.randint(1, 3)
    semaphore = FairSemaphore(total, per_tenant, clock)
    shares = [Share(tenant, chance.choice([0.01, 1, 100])) for tenant in "abcd"]
    calls = []  # each has its task, its tenant, what ends it, and whether it has begun
    for _ in range(150):
        for _ in range(chance.randint(1, 3)):
            clock.now += chance.random()
            if not calls or chance.random() < 0.55:
                share, until, started = chance.choice(shares), asyncio.Event(), []
                task = asyncio.create_task(hold(semaphore, share, until, started))
                calls.append((task, share.tenant, until, started))
            else:
                task, _, until, _ = chance.choice(calls)
                chance.choice([task.cancel, until.set])()
        for _ in range(1 + len(calls) // 3):
            await settled()
        assert not any(t.done() and not t.cancelled() and t.exception() for t, *_ in calls)
        calls = [call for call in calls if not call[0].done()]
        running = Counter(tenant for _, tenant, _, started in calls if started)
        wanted = Counter(tenant for _, tenant, _, _ in calls)
        assert max(running.values(), default=0) <= per_tenant
        assert running.total() == min(total, sum(min(n, per_tenant) for n in wanted.values()))
        for tenant in wanted:
            have_begun = [bool(started) for _, each, _, started in calls if each == tenant]
            assert have_begun == sorted(have_begun, reverse=True)
    for _, _, until, _ in calls:
        until.set()
    await asyncio.gather(*(task for task, *_ in calls))


async def test_background_work_goes_last_and_leaves_room_even_for_its_own_tenant():
    semaphore, started, done = FairSemaphore(total=2, per_tenant=1), [], asyncio.Event()
    jobs = [Share(tenant, is_background=True) for tenant in "ax"]
    everyone = asyncio.gather(*(hold(semaphore, each, done, started) for each in [*jobs, A, B]))
    await settled()
    assert started == ["a", "a"]
    done.set()
    await everyone
    assert started[2:] == ["b", "x"]
