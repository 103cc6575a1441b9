"""Time is a clock that only the work moves."""

import asyncio
import threading
from collections import Counter

import pytest

from lorafleet_cluster.gateway import time_slicing
from lorafleet_cluster.gateway.time_slicing import LONG_BODY, SLICE_S, TimeSlicer
from lorafleet_deployments.fairness.policy import Share
from tests.deployments.fairness.test_semaphore import Clock

A, B = Share("a"), Share("b")
STEPS_IN_A_SLICE = 4


class Work:
    def __init__(self):
        self.clock, self.done = Clock(), []
        self.processors = TimeSlicer(self.clock)

    def step(self, share):
        self.clock.now += 1.01 * SLICE_S / STEPS_IN_A_SLICE
        self.done.append(share.tenant)
        return len(self.done)

    def start(self, share, num_steps):
        steps = (self.step(share) for _ in range(num_steps))
        return asyncio.ensure_future(self.processors.in_slices(share, steps))


@pytest.fixture
def work():
    return Work()


@pytest.mark.parametrize(("num_jobs", "num_steps"), [(1, 400), (400, 1), (20, 20)])
async def test_the_loop_goes_round_between_slices(work, num_jobs, num_steps):
    jobs, seen = asyncio.gather(*(work.start(A, num_steps) for _ in range(num_jobs))), 0
    while not jobs.done():
        await asyncio.sleep(0)
        assert len(work.done) - seen <= 2 * STEPS_IN_A_SLICE
        seen = len(work.done)
    assert sorted(step for job in jobs.result() for step in job) == list(range(1, 401))


async def test_a_tenant_with_little_work_waits_for_nobody(work):
    flood = [work.start(A, 100) for _ in range(10)]
    for _ in range(20):
        await asyncio.sleep(0)
        before = len(work.done)
        assert await work.processors.call(B, lambda: work.step(B)) == before + 1
    await asyncio.gather(*flood)


async def test_slices_go_by_weight(work):
    await asyncio.gather(work.start(Share("b", 3), 1000), *(work.start(A, 50) for _ in range(20)))
    assert Counter(work.done[:800])["b"] == pytest.approx(600, abs=10)


async def test_a_job_that_fails_or_is_left_holds_up_no_other(work):
    left, kept = work.start(A, 10**9), work.start(A, 50)
    with pytest.raises(ZeroDivisionError):
        await work.processors.in_slices(A, (work.step(A) / n for n in range(20, -1, -1)))
    left.cancel()
    assert len(await kept) == 50


async def test_the_loop_is_left_to_others_after_each_long_body(work, monkeypatch):
    async def rest(seconds):
        work.done.append(seconds)

    def parse():
        work.clock.now += 5
        work.done.append("parsed")

    monkeypatch.setattr(time_slicing.asyncio, "sleep", rest)
    await asyncio.gather(*(work.processors.parse(A, LONG_BODY + 1, parse) for _ in range(2)))
    assert work.done == ["parsed", 5] * 2


async def test_a_tenant_leaves_threads_for_others(work):
    may_end = threading.Event()
    flood = asyncio.gather(*(work.processors.in_a_thread(A, may_end.wait) for _ in range(50)))
    await asyncio.sleep(0)
    try:
        assert not await asyncio.wait_for(work.processors.in_a_thread(B, may_end.is_set), 60)
    finally:
        may_end.set()
        await flood
