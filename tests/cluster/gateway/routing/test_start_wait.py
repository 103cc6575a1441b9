"""Requests for a pool that has no replica."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import pytest

from lorafleet.errors import UnavailableError
from lorafleet_cluster.gateway.routing.start_wait import MAX_STARTS
from lorafleet_store.fleet.starts import Start, Starts
from tests.cluster.gateway.scripted import running_gateway

pytestmark = pytest.mark.slow

STARTUP_S = 0.05


@pytest.fixture
async def gateway(store, tmp_path):
    async with running_gateway(store, tmp_path, {"startup_s": STARTUP_S}) as gateway:
        gateway.replicas.names = []
        async with gateway.client() as gateway.operator, asyncio.timeout(60):
            while (await gateway.operator.status()).pools[0].replicas:
                pass
            yield gateway


def ask(gateway):
    return asyncio.ensure_future(gateway.operator.model("b").complete("Hi", max_tokens=3))


@pytest.fixture
def reading(monkeypatch):
    """Has `script` give the starts to report just before each read, so that no test is timed."""

    @asynccontextmanager
    async def reading(script):
        read = Starts.read

        async def report_and_read(starts, pool):
            for start in script():
                await starts.report(pool, start)
            return await read(starts, pool)

        with monkeypatch.context() as patch:
            patch.setattr(Starts, "read", report_and_read)
            yield

    return reading


@pytest.mark.parametrize("num_failed", [0, 2 * MAX_STARTS])
async def test_a_request_outwaits_a_start_that_makes_progress(gateway, reading, num_failed):
    looks = itertools.count(1)
    others = [Start(f"lost-{n}", "loading", "failed", age_s=10) for n in range(num_failed)]

    def script():
        if next(looks) == 4:  # it has waited four times its limit
            gateway.replicas.names = ["r1"]
        return [Start("r1", "compiling", age_s=100), *others]

    async with reading(script):
        assert (await ask(gateway)).text == "abc"


def none():
    return []


def stuck():
    return [Start("r", "compiling", idle_s=1000)]


def failing_for_ever(numbers=itertools.count()):  # noqa: B008
    number = next(numbers)
    failed = Start(f"r{number}", "loading", "failed", "/secret", age_s=500)
    return [failed, Start(f"r{number + 1}", "loading")]


@pytest.mark.parametrize("script", [none, stuck, failing_for_ever])
async def test_but_no_other(gateway, reading, script):
    async with reading(script):
        with pytest.raises(UnavailableError, match="none is making progress") as refusal:
            await ask(gateway)
    assert "/secret" not in str(refusal.value)


async def test_failures_from_before_the_wait_do_not_count(gateway, reading, store):
    for number in range(5):
        failed = Start(f"old-{number}", "loading", "failed", age_s=2000, idle_s=1000)
        await Starts(store, "c").report("p", failed)
    await test_a_request_outwaits_a_start_that_makes_progress(gateway, reading, 0)


async def test_status_has_the_starts(gateway, store):
    await Starts(store, "c").report("p", Start("old", "loading", "failed", "No room."))
    await Starts(store, "c").report("p", Start("new", "compiling", age_s=100))
    await Starts(store, "another cluster").report("p", Start("other", "compiling"))
    new, old = (await gateway.operator.status()).pools[0].starts
    assert (new.replica, new.stage, new.error, old.error) == ("new", "compiling", "", "No room.")
    assert new.age_seconds >= 100
