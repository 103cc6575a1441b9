"""A semaphore that tenants share by weight, for work that cannot be preempted."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from lorafleet_deployments.fairness.policy import ServiceCounter, Share

T = TypeVar("T")


class _Lane:
    """The holders and waiters of one class of work, by tenant."""

    def __init__(self) -> None:
        self.holders: Counter[str] = Counter()
        self.waiting: dict[str, deque[tuple[Share, int, asyncio.Event]]] = {}  # oldest first
        self.service = ServiceCounter()

    def let_one_in(self, most: int, per_tenant: int) -> int:
        """Wake the next waiter, and return how many holders it counts as. 0: none may go."""
        eligible = [each for each in self.waiting if self.holders[each] < per_tenant]
        if not eligible or self.holders.total() >= most:
            return 0
        tenant = min(eligible, key=self._rank)
        queue = self.waiting.pop(tenant)
        _, amount, granted = queue.popleft()
        granted.set()
        if queue:
            self.waiting[tenant] = queue
        self.holders[tenant] += amount
        return amount

    def _rank(self, tenant: str) -> tuple[float, float]:
        share, *_ = self.waiting[tenant][0]
        return self.holders[tenant] / share.weight, self.service.level(tenant)


class FairSemaphore:
    """Lets in `total` holders at once, and at most `per_tenant` of any one tenant.

    Next is the tenant with the fewest holders for its weight, and among equals the one that has
    held it for the least time. Holders are never preempted, so keep `per_tenant` below `total` to
    leave room for other tenants.

    Background work goes after all other waiters, and has at most half of the places, or one.
    """

    def __init__(
        self, total: int, per_tenant: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._total = self._num_free = total
        self._per_tenant = per_tenant
        self._clock = clock
        self._interactive, self._background = _Lane(), _Lane()

    def resize(self, total: int, per_tenant: int) -> None:
        """Change how many holders it lets in. Those that are in stay."""
        self._num_free += total - self._total
        self._total, self._per_tenant = total, per_tenant
        self._wake_waiters()

    @asynccontextmanager
    async def acquire(self, share: Share, amount: int = 1) -> AsyncIterator[None]:
        """Hold the semaphore for the length of the block.

        The caller counts as `amount` holders, and is let in once there is room for one.
        """
        release = await self._begin(share, amount)
        try:
            yield
        finally:
            release()

    async def run(self, share: Share, work: Callable[[], T], threads: Executor | None = None) -> T:
        """Run blocking work in a thread. Cancellation behaves as in `run_to_completion`."""
        loop = asyncio.get_running_loop()
        return await self.run_to_completion(share, lambda: loop.run_in_executor(threads, work))

    async def run_to_completion(self, share: Share, start: Callable[[], Awaitable[T]]) -> T:
        """Hold the semaphore until the work ends, even if the caller is cancelled.

        A cancelled caller waits for the work. If it is cancelled again it returns at once, and the
        work goes on holding the semaphore.
        """

        async def work() -> T:
            return await start()

        release = await self._begin(share)
        running = asyncio.create_task(work())
        running.add_done_callback(_retrieve_exception)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.wait([running])
            raise
        finally:
            if running.done():
                release()
            else:
                running.add_done_callback(lambda _: release())

    async def _begin(self, share: Share, amount: int = 1) -> Callable[[], None]:
        """Wait to be let in, and return the function that releases the semaphore."""
        tenant, granted, loop = share.tenant, asyncio.Event(), asyncio.get_running_loop()
        lane = self._background if share.is_background else self._interactive

        def release(held_s: float) -> None:
            lane.service.charge(share, held_s)
            self._num_free += amount
            lane.holders[tenant] -= amount
            if not lane.holders[tenant]:
                del lane.holders[tenant]
            # Deferred, so that a tenant that acquires in a loop is waiting again by then. Otherwise
            # it would lose every second round, whatever its weight.
            loop.call_soon(self._wake_waiters)

        lane.waiting.setdefault(tenant, deque()).append((share, amount, granted))
        self._wake_waiters()
        try:
            await granted.wait()
        except BaseException:
            if granted.is_set():
                release(0)
            else:
                lane.waiting[tenant].remove((share, amount, granted))
                if not lane.waiting[tenant]:
                    del lane.waiting[tenant]
            raise
        began = self._clock()
        return lambda: release(self._clock() - began)

    def _wake_waiters(self) -> None:
        half = max(self._total // 2, 1)
        for lane, most in (self._interactive, self._total), (self._background, half):
            lane.service.set_active([*lane.waiting, *lane.holders])
            while self._num_free > 0 and (amount := lane.let_one_in(most, self._per_tenant)):
                self._num_free -= amount


def _retrieve_exception(task: asyncio.Task[Any]) -> None:
    """Keep asyncio from logging the failure of work whose caller has left."""
    if not task.cancelled():
        task.exception()
