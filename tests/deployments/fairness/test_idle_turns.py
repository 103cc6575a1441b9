import asyncio
from types import SimpleNamespace

import pytest

from lorafleet_deployments.fairness.idle_turns import HOLD_S, MAX_WAIT_S, IdleTurns

ROUND_S = 0.001


@pytest.fixture
def time():
    return SimpleNamespace(now=0.0, cpu=0.0)


@pytest.fixture
def turns(time):
    return IdleTurns(lambda: time.now, lambda: time.cpu)


async def work(time, num_rounds):
    for _ in range(num_rounds):
        time.now, time.cpu = time.now + ROUND_S, time.cpu + ROUND_S
        await asyncio.sleep(0)


async def test_each_turn_waits_for_the_work_before_it_to_end(time, turns):
    async def row():
        await turns.wait()
        began = time.now
        await work(time, 5)
        return round(began / ROUND_S)

    assert await asyncio.gather(work(time, 8), row(), row(), row()) == [None, 8, 13, 18]


async def test_a_loop_that_is_never_idle_still_gives_turns(time, turns):
    working = asyncio.create_task(work(time, 100))
    await turns.wait()
    assert time.now == pytest.approx(MAX_WAIT_S, abs=2 * ROUND_S)
    await working


async def test_an_arrival_holds_turns_back_for_a_moment(time, turns):
    turns.hold()
    waiting = asyncio.create_task(turns.wait())
    await asyncio.wait([waiting], timeout=3 * HOLD_S)
    assert not waiting.done()
    time.now += HOLD_S
    await waiting
