"""Waits for a ledger's room, and pauses whoever the ledger says must give way."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from lorafleet_deployments.residency.ledger import ARRIVING, GRACE_S, Ledger, Pause, Standing
from lorafleet_deployments.sharing.shares import Share


@dataclass(frozen=True, eq=False)
class Holder:
    share: Share
    pause: Callable[[], None] = lambda: None  # asks it to let go, and to ask again
    standing: Standing = ARRIVING


@asynccontextmanager
async def pausable(share: Share, standing: Standing) -> AsyncIterator[Holder]:
    """Pausing the holder cancels this block, which then ends with no error."""

    def pause() -> None:
        if not scope.expired():
            scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            yield Holder(share, pause, standing)
    except TimeoutError:
        if not scope.expired():
            raise


class Holds:
    def __init__(
        self,
        ledger: Ledger,
        on_idle: Callable[[str], None],
        evict: Callable[[str], None] = lambda key: None,
    ) -> None:
        self._ledger = ledger
        self._on_idle = on_idle
        self._evict = evict
        self._turns: dict[str, asyncio.Event] = {}
        self._holders: dict[str, list[tuple[Holder, asyncio.Event]]] = {}  # admitted or waiting

    @asynccontextmanager
    async def hold(self, key: str, size: int, holder: Holder) -> AsyncIterator[None]:
        self._ledger.request(key, size, holder.share, holder.standing)
        turn = self._turns.setdefault(key, asyncio.Event())
        self._holders.setdefault(key, []).append((holder, turn))
        try:
            self.admit()
            if not turn.is_set():
                await self._wait(key, turn, holder.standing.delay_s)
            yield
        finally:
            self._leave(key, holder, turn)

    def settle(self, key: str) -> None:
        self._ledger.settle(key)
        self.admit()

    def admit(self) -> None:
        """Call it after any change to the ledger."""
        for decision in self._ledger.admit():
            if isinstance(decision, Pause):
                for holder, turn in self._holders[decision.key]:
                    if turn.is_set():
                        holder.pause()
            else:
                for key in decision.evicted:
                    self._evict(key)
                self._turns.pop(decision.key).set()

    async def _wait(self, key: str, turn: asyncio.Event, delay_s: float) -> None:
        if 0 < delay_s < math.inf:
            with suppress(TimeoutError):
                async with asyncio.timeout(delay_s):
                    await turn.wait()
            if not turn.is_set():
                self._ledger.end_delay(key)
                self.admit()
        await turn.wait()

    def _end_grace(self, key: str) -> None:
        self._ledger.end_grace(key)
        self.admit()

    def _leave(self, key: str, holder: Holder, turn: asyncio.Event) -> None:
        self._holders[key].remove((holder, turn))
        if not self._holders[key]:
            del self._holders[key]
        if turn.is_set():
            if self._ledger.release(key):
                asyncio.get_running_loop().call_later(GRACE_S, self._end_grace, key)
            if not self._ledger.held[key].users:
                self._on_idle(key)
        else:
            self._ledger.withdraw(key)
            if key not in self._ledger.waiting:
                del self._turns[key]
        self.admit()
