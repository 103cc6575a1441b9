"""vLLM loads an adapter between two steps, so every running request waits for it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class Pacer:
    """Loads go one at a time. After each, decoding gets as long as the load took from it."""

    def __init__(self, is_decoding: Callable[[], bool]) -> None:
        self._is_decoding = is_decoding
        self._lock = asyncio.Lock()
        self._next_turn = 0.0
        self._num_stalls = 0
        self._stalled_s = 0.0
        self._paused_s = 0.0

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self._lock:
            owed = self._next_turn - asyncio.get_running_loop().time()
            if owed > 0 and self._is_decoding():
                await asyncio.sleep(owed)
                self._paused_s += owed
            yield

    def record_load(self, seconds: float) -> None:
        """Call it within a turn, as the load ends."""
        self._next_turn = asyncio.get_running_loop().time() + seconds
        if self._is_decoding():
            self._num_stalls += 1
            self._stalled_s += seconds

    def counters(self) -> dict[str, int]:
        return {
            "load_stalls": self._num_stalls,
            "load_stall_ms": round(1000 * self._stalled_s),
            "load_pause_ms": round(1000 * self._paused_s),
        }
