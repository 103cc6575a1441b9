"""What a starting replica reports."""

import asyncio
import itertools
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import redis

from lorafleet_deployments.replica import startup
from lorafleet_deployments.replica.startup import PROGRESS_BYTES, ByteMeter, StartReporter
from lorafleet_store.fleet import starts as starts_module
from lorafleet_store.fleet.starts import NUM_ENDED_KEPT, Start, Starts

pytestmark = pytest.mark.slow

WORKER = f"""
import sys
input()
with open("/dev/zero", "r+b", buffering=0) as file:
    for _ in range(16):
        getattr(file, sys.argv[1])(bytearray({PROGRESS_BYTES}))
print(flush=True)
input()
"""


@pytest.fixture
def starts(store, monkeypatch):
    monkeypatch.setattr(startup, "REPORT_PERIOD_S", 0.01)
    return Starts(store, "c")


async def until_reported(starts, condition):
    async with asyncio.timeout(60):
        while not any(map(condition, await starts.current("p"))):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("work", ["readinto", "write"])
def test_the_work_of_a_child_process_counts(work):
    measure, pipes = ByteMeter(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WORKER, work], bufsize=0, **pipes) as child:
        before = measure()
        child.stdin.write(b"\n")
        child.stdout.readline()
        assert measure() - before > 12 * PROGRESS_BYTES
        child.stdin.write(b"\n")


def test_what_measuring_reads_does_not(monkeypatch):
    def read_about_many_processes(root, recursive):
        with Path("/dev/zero").open("rb") as file:
            for _ in range(64):
                file.read(PROGRESS_BYTES // 16)
        return []

    monkeypatch.setattr(psutil.Process, "children", read_about_many_processes)
    measure = ByteMeter()
    assert abs(measure() - measure()) < PROGRESS_BYTES


@pytest.mark.parametrize("change", [PROGRESS_BYTES * 2, -PROGRESS_BYTES * 2])
async def test_a_trickle_is_no_progress_and_a_large_change_is(starts, change):
    trickle, moved = itertools.count(), [10 * PROGRESS_BYTES]
    reporter = StartReporter(starts, "p", "r", lambda: sum(moved) + next(trickle))
    async with reporter.reporting():
        await until_reported(starts, lambda start: start.idle_s > 0.3)
        moved.append(change)
        await until_reported(starts, lambda start: start.age_s - start.idle_s > 0.3)


async def test_a_failure_is_shown_until_a_start_succeeds(starts):
    async def fail():
        async with (reporter := StartReporter(starts, "p", "first", int)).reporting():
            reporter.begin("loading")
            raise MemoryError("No room for \udc80.")

    with pytest.raises(MemoryError):
        await fail()
    async with StartReporter(starts, "p", "second", int).reporting():
        await until_reported(starts, lambda start: start.replica == "second")
        _, failed = await starts.current("p")
        assert (failed.stage, failed.error) == ("loading", "MemoryError: No room for ?.")
    assert await starts.current("p") == []


async def test_a_replica_that_is_killed_has_failed(starts, monkeypatch):
    await starts.report("p", Start("r", "loading"))
    monkeypatch.setattr(starts_module, "SILENCE_S", 0)
    await until_reported(starts, lambda start: "lack of memory" in start.error)


async def test_only_the_latest_starts_are_kept(starts):
    for number in range(3 * NUM_ENDED_KEPT):
        async with StartReporter(starts, "p", f"r{number}", int).reporting():
            pass
    assert len(await starts.read("p")) == NUM_ENDED_KEPT + 1


async def test_a_replica_starts_though_redis_takes_no_report(starts, store):
    await store.config_set("min-replicas-to-write", 1)
    try:
        with pytest.raises(redis.RedisError):
            await starts.report("p", Start("r", "loading"))
        async with StartReporter(starts, "p", "r", int).reporting():
            pass
    finally:
        await store.config_set("min-replicas-to-write", 0)
