import asyncio
from types import SimpleNamespace

import pytest

from lorafleet_deployments.fairness import idle_turns
from lorafleet_deployments.fairness.idle_turns import HOLD_S, MAX_WAIT_S, IdleTurns


@pytest.fixture
def time(monkeypatch):
    """Clocks that move only by sleep and by work. Others use the share `busy` of a sleep."""
    time = SimpleNamespace(now=0.0, cpu=0.0, busy=0)

    async def sleep(seconds):
        await asyncio.sleep(0)
        time.now, time.cpu = time.now + seconds, time.cpu + time.busy * seconds

    monkeypatch.setattr(idle_turns, "asyncio", SimpleNamespace(sleep=sleep, Lock=asyncio.Lock))
    return time


@pytest.fixture
def turns(time):
    return IdleTurns(lambda: time.now, lambda: time.cpu)


async def test_the_loop_rests_after_each_turn_for_as_long_as_it_worked(time, turns):
    async def row(work_s):
        await turns.wait()
        began = time.now
        time.now, time.cpu = time.now + work_s, time.cpu + work_s
        return began

    starts = await asyncio.gather(row(0.005), row(0.002), row(0.003))
    assert starts == pytest.approx([0, 0.010, 0.014], abs=0.0011)


async def test_a_loop_that_is_never_idle_still_gives_turns(time, turns):
    await turns.wait()
    time.now, time.cpu, time.busy = 0.001, 0.001, 1
    await turns.wait()
    assert time.now == pytest.approx(0.001 + MAX_WAIT_S, abs=0.0011)


async def test_an_arrival_holds_turns_back_for_a_moment(time, turns):
    turns.hold()
    await turns.wait()
    assert time.now == pytest.approx(HOLD_S)
