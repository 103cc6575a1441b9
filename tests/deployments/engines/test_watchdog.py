import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from lorafleet.errors import UnavailableError
from lorafleet_deployments.engines.base import WatchdogEngine


class Puppet:
    """An engine that says it is well, and makes a token when told to."""

    limits, check_health = None, AsyncMock()

    def __init__(self):
        self.steps, self.tokens = 0, asyncio.Queue()

    async def load(self, *_):
        await asyncio.Future()

    async def generate(self, _):
        while True:
            yield await self.tokens.get()

    def counters(self):
        return {"steps": self.steps}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("lorafleet_deployments.engines.base.time", clock)
    return clock


async def started(work):
    task = asyncio.ensure_future(work)
    await asyncio.sleep(0)
    return task


async def test_tokens_steps_and_rest_are_all_healthy(clock):
    watched = WatchdogEngine(puppet := Puppet(), stall_s=10)
    clock.now += 100
    stream = watched.generate(None)
    for has_token in (True, True, False, False, True):
        if has_token:
            puppet.tokens.put_nowait("token")
            await anext(stream)
        else:
            puppet.steps += 1
            await watched.check_health()
        clock.now += 9
        await watched.check_health()
    await stream.aclose()
    clock.now += 100
    await watched.check_health()


@pytest.mark.parametrize("work", [lambda e: anext(e.generate(None)), lambda e: e.load("d", None)])
async def test_an_engine_that_has_stalled_stays_unwell(clock, work):
    watched = WatchdogEngine(Puppet(), stall_s=10)
    waiting = await started(work(watched))
    clock.now += 11
    for _ in range(2):
        with pytest.raises(UnavailableError, match="no progress for 10 s"):
            await watched.check_health()
        waiting.cancel()
        await asyncio.wait([waiting])
