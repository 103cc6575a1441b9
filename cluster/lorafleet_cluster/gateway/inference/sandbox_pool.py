"""The gateway's few sandboxes, shared so that no tenant can keep another waiting for long."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TypeVar

from lorafleet.errors import UnavailableError
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.text.sandbox import Sandbox, SandboxLimits

SIZE = 4
MAX_WAIT_S = 30

T = TypeVar("T")


@dataclass(eq=False)
class _Seat:
    sandbox: Sandbox
    tenant: str | None = None  # whose tokenizers and templates it has loaded


class SandboxPool:
    """A tenant has one at a time, and tenants take turns by weight."""

    def __init__(
        self, limits: SandboxLimits, size: int = SIZE, max_wait_s: float = MAX_WAIT_S
    ) -> None:
        self._seats = [_Seat(Sandbox(limits)) for _ in range(size)]
        self._idle = list(self._seats)  # the longest idle first
        self._turns = FairSemaphore(total=size, per_tenant=1)
        self._max_wait_s = max_wait_s
        self._threads = ThreadPoolExecutor(size, "sandbox")
        self._running: set[asyncio.Task[object]] = set()
        self._is_closed = False

    async def run(self, share: Share, work: Callable[[Sandbox], T]) -> T:
        """Calls `work` on a thread. Once begun, it keeps its turn even if the caller leaves."""
        async with AsyncExitStack() as turn:
            try:
                async with asyncio.timeout(self._max_wait_s):
                    await turn.enter_async_context(self._turns.acquire(share))
            except TimeoutError:
                raise UnavailableError(
                    f"The request waited {self._max_wait_s:g} s behind others for its adapter's "
                    "own chat template or tokenizer. Try again, or send the prompt as token ids."
                ) from None
            if self._is_closed:
                raise UnavailableError("The gateway is shutting down. Try again.")
            seat = self._take_seat(share.tenant)
            turn.callback(self._idle.append, seat)
            task = asyncio.create_task(self._finish(turn.pop_all(), seat.sandbox, work))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return await asyncio.shield(task)

    async def close(self) -> None:
        self._is_closed = True
        for seat in self._seats:
            seat.sandbox.kill()
        await asyncio.gather(*self._running, return_exceptions=True)
        for seat in self._seats:
            await asyncio.to_thread(seat.sandbox.close)
        self._threads.shutdown(wait=False)

    def _take_seat(self, tenant: str) -> _Seat:
        """Its last one if it can: that is warm, and a runaway then costs others no restart."""
        seat = next((seat for seat in self._idle if seat.tenant == tenant), self._idle[0])
        self._idle.remove(seat)
        seat.tenant = tenant
        return seat

    async def _finish(
        self, turn: AsyncExitStack, sandbox: Sandbox, work: Callable[[Sandbox], T]
    ) -> T:
        def with_room() -> T:
            sandbox.recycle()
            return work(sandbox)

        async with turn:
            return await asyncio.get_running_loop().run_in_executor(self._threads, with_room)
