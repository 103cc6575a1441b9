"""Turns at work that cannot be paused, such as a thread's or a process's."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from lorafleet_deployments.fairness.policy import ServiceCounter, Share

T = TypeVar("T")


class FairSemaphore:
    """The next goes to the tenant with the fewest for its weight, and then the least time had.

    A turn cannot be taken back, so with `per_tenant` below `total` one tenant leaves some free.
    """

    def __init__(
        self, total: int, per_tenant: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._num_free = total
        self._for_each = per_tenant
        self._clock = clock
        self._taken: Counter[str] = Counter()
        self._waiting: dict[str, deque[tuple[Share, asyncio.Event]]] = {}  # longest wait first
        self._service = ServiceCounter()

    @asynccontextmanager
    async def acquire(self, share: Share) -> AsyncIterator[None]:
        end = await self._begin(share)
        try:
            yield
        finally:
            end()

    async def run(self, share: Share, work: Callable[[], T], threads: Executor | None = None) -> T:
        """In a thread. A caller that leaves keeps its turn until the work has ended."""
        loop = asyncio.get_running_loop()
        return await self.run_to_completion(share, lambda: loop.run_in_executor(threads, work))

    async def run_to_completion(self, share: Share, start: Callable[[], Awaitable[T]]) -> T:
        """A caller that is cancelled waits for the work. Cancelled again, it leaves it the turn."""

        async def work() -> T:
            return await start()

        end = await self._begin(share)
        running = asyncio.create_task(work())
        running.add_done_callback(_heed)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.wait([running])
            raise
        finally:
            if running.done():
                end()
            else:
                running.add_done_callback(lambda _: end())

    async def _begin(self, share: Share) -> Callable[[], None]:
        """Waits for a turn, and returns what ends it."""
        tenant, turn, loop = share.tenant, asyncio.Event(), asyncio.get_running_loop()

        def end(seconds: float) -> None:
            self._service.charge(share, seconds)
            self._num_free += 1
            self._taken[tenant] -= 1
            if not self._taken[tenant]:
                del self._taken[tenant]
            # Not at once, or a tenant that asks for one turn after another would lose every second
            # one, whatever its weight.
            loop.call_soon(self._give_out)

        self._waiting.setdefault(tenant, deque()).append((share, turn))
        self._give_out()
        try:
            await turn.wait()
        except BaseException:
            if turn.is_set():
                end(0)
            else:
                self._waiting[tenant].remove((share, turn))
                if not self._waiting[tenant]:
                    del self._waiting[tenant]
            raise
        began = self._clock()
        return lambda: end(self._clock() - began)

    def _give_out(self) -> None:
        self._service.set_active([*self._waiting, *self._taken])
        while self._num_free and (
            able := [tenant for tenant in self._waiting if self._taken[tenant] < self._for_each]
        ):
            tenant = min(able, key=self._rank)
            queue = self._waiting.pop(tenant)
            queue.popleft()[1].set()
            if queue:
                self._waiting[tenant] = queue
            self._num_free -= 1
            self._taken[tenant] += 1

    def _rank(self, tenant: str) -> tuple[float, float]:
        share, _ = self._waiting[tenant][0]
        return self._taken[tenant] / share.weight, self._service.level(tenant)


def _heed(task: asyncio.Task[Any]) -> None:
    """Or asyncio would log the failure of work whose caller has left."""
    if not task.cancelled():
        task.exception()
