"""One call's right to go on, which may be withdrawn while the call is under way."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy

from lorafleet.errors import LorafleetError
from lorafleet_deployments.sharing.shares import Share
from lorafleet_store.keys import Grant

CANCEL_AGAIN_S = 1  # redis-py can swallow a cancellation. Any sooner would cut a clean-up short


class Permit:
    def __init__(
        self,
        grant: Grant,
        watching: Callable[["Permit"], AbstractContextManager[None]],
        weight: float,
    ) -> None:
        self.grant = grant
        self.share = Share(grant.tenant, weight)
        self.refusal: LorafleetError | None = None  # once it is withdrawn
        self._watching = watching
        self._is_running = False
        self._is_done = False
        self._interrupt: Callable[[], None] | None = None

    def note_running(self) -> None:
        """From here on the call outlives its key, though not its tenant."""
        self._is_running = True

    def note_done(self) -> None:
        """Its work is done and billed, so nothing is left to stop."""
        self._is_done = True

    def withdraw(self, refusal: LorafleetError, spare_running: bool) -> None:
        if self.refusal or self._is_done or (spare_running and self._is_running):
            return
        self.refusal = copy(refusal)  # many calls get it, and each adds its traceback
        if self._interrupt:
            self._interrupt()

    def check(self) -> None:
        if self.refusal:
            raise self.refusal

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """A withdrawal cancels this block, which then raises the refusal. One block at a time."""
        task = asyncio.current_task()
        assert task
        others, timers = task.cancelling(), list[asyncio.TimerHandle]()

        def interrupt() -> None:
            task.cancel()
            timers.append(task.get_loop().call_later(CANCEL_AGAIN_S, interrupt))

        with self._watching(self):
            self.check()
            self._interrupt = interrupt
            try:
                yield
            except asyncio.CancelledError:
                if timers and task.cancelling() <= others + len(timers):  # nobody else cancelled
                    self.check()
                raise
            finally:
                self._interrupt = None
                for timer in timers:
                    timer.cancel()
                    task.uncancel()
