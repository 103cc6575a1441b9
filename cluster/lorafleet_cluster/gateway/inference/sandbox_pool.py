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
class _Worker:
    sandbox: Sandbox
    tenant: str | None = None  # whose tokenizers and templates it has loaded


class SandboxPool:
    """Lends sandboxes: one at a time to each tenant, and tenants take turns by weight."""

    def __init__(
        self, limits: SandboxLimits, size: int = SIZE, max_wait_s: float = MAX_WAIT_S
    ) -> None:
        self._workers = [_Worker(Sandbox(limits)) for _ in range(size)]
        self._idle = list(self._workers)  # the longest idle first
        self._semaphore = FairSemaphore(total=size, per_tenant=1)
        self._max_wait_s = max_wait_s
        self._threads = ThreadPoolExecutor(size, "sandbox")
        self._running: set[asyncio.Task[object]] = set()
        self._is_closed = False

    async def run(self, share: Share, work: Callable[[Sandbox], T]) -> T:
        """Calls `work` on a thread. Once begun, it keeps its turn even if the caller leaves."""
        async with AsyncExitStack() as turn:
            try:
                async with asyncio.timeout(self._max_wait_s):
                    await turn.enter_async_context(self._semaphore.acquire(share))
            except TimeoutError:
                raise UnavailableError(
                    f"The request waited {self._max_wait_s:g} s behind others for its adapter's "
                    "own chat template or tokenizer. Try again, or send the prompt as token ids."
                ) from None
            if self._is_closed:
                raise UnavailableError("The gateway is shutting down. Try again.")
            worker = self._take_worker(share.tenant)
            turn.callback(self._idle.append, worker)
            task = asyncio.create_task(self._finish(turn.pop_all(), worker.sandbox, work))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return await asyncio.shield(task)

    async def close(self) -> None:
        self._is_closed = True
        for worker in self._workers:
            worker.sandbox.kill()
        await asyncio.gather(*self._running, return_exceptions=True)
        for worker in self._workers:
            await asyncio.to_thread(worker.sandbox.close)
        self._threads.shutdown(wait=False)

    def _take_worker(self, tenant: str) -> _Worker:
        """Prefers the tenant's last, which is warm. A runaway then costs others no restart."""
        worker = next((worker for worker in self._idle if worker.tenant == tenant), self._idle[0])
        self._idle.remove(worker)
        worker.tenant = tenant
        return worker

    async def _finish(
        self, turn: AsyncExitStack, sandbox: Sandbox, work: Callable[[Sandbox], T]
    ) -> T:
        def recycled() -> T:
            sandbox.recycle()
            return work(sandbox)

        async with turn:
            return await asyncio.get_running_loop().run_in_executor(self._threads, recycled)
