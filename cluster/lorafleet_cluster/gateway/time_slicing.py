"""Shares the gateway's event loop, and the threads that tokenize, between tenants.

Python's own work stays on the loop, in slices. In a thread it would hold the GIL for longer.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from lorafleet_deployments.fairness.policy import Account, Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore

T = TypeVar("T")

SLICE_S = 0.001
THREADS, THREADS_PER_TENANT = 4, 2
LONG_BODY = 16 << 10  # bytes
STEPS_AT_ONCE = 10_000


@dataclass
class _SlicedWork:
    steps: Iterator[Any]
    results: list[Any] = field(default_factory=list)


class TimeSlicer:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._slices = FairSemaphore(1, 1, clock)
        self._bodies = FairSemaphore(1, 1, clock)
        self._thread_semaphore = FairSemaphore(THREADS, THREADS_PER_TENANT, clock)
        self._threads = ThreadPoolExecutor(THREADS, "tokenizing")
        self._spent_s: dict[Account, float] = {}  # in this round of the loop
        self._queues: dict[Account, deque[tuple[_SlicedWork, asyncio.Future[None]]]] = {}
        self._working: set[asyncio.Task[None]] = set()

    async def in_slices(self, share: Share, steps: Iterable[T]) -> list[T]:
        """Iterates `steps`, giving way to others after each slice, and returns their items.

        A tenant with nothing queued has a slice of each round at once. More waits its turn.
        """
        job, queue = _SlicedWork(iter(steps)), self._queues.get(share.account)
        if queue is None:
            if self._advance(job, share.account):
                return job.results
            queue = self._queues[share.account] = deque()
            self._working.add(task := asyncio.create_task(self._drain_queue(share)))
            task.add_done_callback(self._working.discard)
        queue.append((job, done := asyncio.Future[None]()))
        await done
        return job.results

    async def exhaust(self, share: Share, steps: Iterable[None]) -> None:
        """As `in_slices`, for steps that give nothing and may be too many to list."""
        rest = iter(steps)
        while await self.in_slices(share, islice(rest, STEPS_AT_ONCE)):
            pass

    async def call(self, share: Share, step: Callable[[], T]) -> T:
        """Runs one short step, at once if the tenant has time left in its slice."""
        if share.account in self._queues or not self._has_time(share.account):
            return (await self.in_slices(share, (step() for _ in range(1))))[0]
        began = self._clock()
        try:
            return step()
        finally:
            self._spend(share.account, began)

    async def parse(self, share: Share, size: int, parse: Callable[[], T]) -> T:
        """Parses a body in one go. After a long one, the loop is left to others for as long."""
        if size <= LONG_BODY:
            return await self.call(share, parse)
        async with self._bodies.acquire(share):
            began = self._clock()
            try:
                return parse()
            finally:
                took_s = self._clock() - began
                await asyncio.sleep(took_s if took_s > SLICE_S else 0)

    async def in_a_thread(self, share: Share, work: Callable[[], T]) -> T:
        return await self._thread_semaphore.run(share, work, self._threads)

    async def _drain_queue(self, share: Share) -> None:
        """Runs a tenant's queued work in one task, as a turn for each would cost more than most."""
        queue = self._queues[share.account]
        try:
            while queue:
                async with self._slices.acquire(share):
                    await asyncio.sleep(0)  # everything else goes first
                    self._spent_s.pop(share.account, None)
                    while queue and self._has_time(share.account):
                        self._advance_first(queue, share.account)
        finally:
            del self._queues[share.account]

    def _advance_first(
        self, queue: deque[tuple[_SlicedWork, asyncio.Future[None]]], account: Account
    ) -> None:
        job, done = queue.popleft()
        if done.cancelled():
            return
        try:
            if self._advance(job, account):
                done.set_result(None)
            else:
                queue.append((job, done))
        except Exception as error:
            done.set_exception(error)

    def _advance(self, job: _SlicedWork, account: Account) -> bool:
        """Runs a job for the rest of the tenant's slice, and returns whether it has ended."""
        while self._has_time(account):
            began = self._clock()
            try:
                job.results.append(next(job.steps))
            except StopIteration:
                return True
            finally:
                self._spend(account, began)
        return False

    def _has_time(self, account: Account) -> bool:
        return self._spent_s.get(account, 0) < SLICE_S

    def _spend(self, account: Account, began: float) -> None:
        if not self._spent_s:
            asyncio.get_running_loop().call_soon(self._spent_s.clear)
        self._spent_s[account] = self._spent_s.get(account, 0) + self._clock() - began
