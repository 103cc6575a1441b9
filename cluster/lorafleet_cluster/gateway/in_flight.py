"""The calls that one of a gateway's servers is handling, so that it can wait for them to end."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lorafleet.errors import LorafleetError, UnavailableError

POLL_S = 0.05
LINGER_S = 0.5  # for connections to close in good order, which an idle client may never answer
CLEAN_UP_S = 5  # for calls that were cut to settle their quotas and their bills


class InFlight:
    def __init__(self, is_sending: Callable[[], bool] = lambda: False) -> None:
        """`is_sending` says whether a reply that has been handled is still on its way."""
        self.is_refusing = False
        self.abort_work: Callable[[LorafleetError], None] = lambda error: None
        self._is_sending = is_sending
        self._tasks: set[asyncio.Task[Any]] = set()

    def admit(self) -> bool:
        """Counts the current task as a call until it ends, unless new calls are refused."""
        if not self.is_refusing and (task := asyncio.current_task()):
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return not self.is_refusing

    async def fail(self) -> None:
        """Ends the calls with an error, or they would be billed as if their callers had left."""
        if self._tasks:
            self.abort_work(refusal())
            await self.wait(LINGER_S)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def wait(self, timeout_s: float | None = None) -> None:
        """Returns once every call has ended, or when the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._tasks or self._is_sending():  # noqa: ASYNC110 (sockets have no event)
                    await asyncio.sleep(POLL_S)


def refusal() -> UnavailableError:
    return UnavailableError("The fleet is stopping. Try again once it has been started.")
