"""Tells gateways how a replica's start is going: its stage, its progress, and why it failed."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import ray
import redis

from lorafleet_deployments.runtime.logs import describe_error
from lorafleet_store.fleet.starts import Start, Starts

logger = logging.getLogger(__name__)

REPORT_PERIOD_S = 1.0
PROGRESS_BYTES = 16 << 20  # far more than a stuck replica's logs and heartbeats come to
MAX_ERROR_LENGTH = 4000
STDERR_BYTES = 16_000


class ByteMeter:
    """Measures what this process and its descendants have read, written and now hold in memory.

    Downloading, hashing, loading and compiling all change it. CPU time would not do as a sign of
    progress, since ranks that are deadlocked spin.
    """

    def __init__(self) -> None:
        self._root = psutil.Process()
        self._overhead = 0  # measuring reads a file of every process on the node

    def __call__(self) -> int:
        before = _bytes_through(self._root)
        total = 0
        for process in [self._root, *self._root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_info().rss + _bytes_through(process)
        self._overhead += _bytes_through(self._root) - before
        return total - self._overhead


def _bytes_through(process: psutil.Process) -> int:
    try:
        counters = process.io_counters()
        # The first counts a mapped file's pages too, but not every network file system's.
        return counters.read_bytes + counters.read_chars + counters.write_chars
    except (psutil.Error, AttributeError):  # only Linux has these counters
        return 0


def recent_stderr() -> str:
    """Return the end of what this replica's processes have printed, which Ray keeps in a file.

    Drivers and compiled libraries give their reasons nowhere else.
    """
    if not ray.is_initialized():
        return ""
    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name(), "logs")
    for file in folder.glob(f"worker-{context.get_worker_id()}-*.err"):
        return file.read_bytes()[-STDERR_BYTES:].decode(errors="replace")
    return ""


class StartReporter:
    """Reports one replica's start. It goes on even if Redis takes no reports."""

    def __init__(self, starts: Starts, pool: str, replica: str, measure: Callable[[], int]) -> None:
        """A large change in `measure`, a number of bytes, is progress."""
        self._starts = starts
        self._pool = pool
        self._measure = measure
        self._start = Start(replica, "connecting")
        self._began_at = self._progress_at = time.monotonic()

    def begin(self, stage: str) -> None:
        """Move on to a stage, which is named to follow "while"."""
        logger.info("Pool %s: %s", self._pool, stage)
        self._start, self._progress_at = replace(self._start, stage=stage), time.monotonic()

    @asynccontextmanager
    async def reporting(self) -> AsyncIterator[None]:
        """Report during the block, and then how it ended."""
        has_ended = asyncio.Event()
        reports = asyncio.create_task(self._report_until(has_ended))
        try:
            yield
            self.begin("ready")
            self._start = replace(self._start, state="ready")
        except BaseException as error:
            cause = describe_error(error)[:MAX_ERROR_LENGTH].encode(errors="replace").decode()
            self._start = replace(self._start, state="failed", error=cause)
            raise
        finally:
            has_ended.set()
            await reports

    async def _report_until(self, has_ended: asyncio.Event) -> None:
        with suppress(redis.RedisError):
            await self._starts.forget_old(self._pool)
        mark = 0
        while not has_ended.is_set():
            moved = await asyncio.to_thread(self._measure)
            if abs(moved - mark) >= PROGRESS_BYTES:  # it falls when memory is freed
                mark, self._progress_at = moved, time.monotonic()
            await self._report()
            with suppress(TimeoutError):
                await asyncio.wait_for(has_ended.wait(), REPORT_PERIOD_S)
        self._progress_at = time.monotonic()
        await self._report()

    async def _report(self) -> None:
        now = time.monotonic()
        start = replace(self._start, age_s=now - self._began_at, idle_s=now - self._progress_at)
        with suppress(redis.RedisError):
            await self._starts.report(self._pool, start)
