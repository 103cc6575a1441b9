"""Rate limits adapter loads on vLLM, so that running requests decode between them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class LoadThrottle:
    """Lets loads go one at a time, and after each gives decoding as long as the load took.

    vLLM loads an adapter between two steps, so every running request waits for it.
    """

    def __init__(self, is_decoding: Callable[[], bool]) -> None:
        self._is_decoding = is_decoding
        self._lock = asyncio.Lock()
        self._next_load_at = 0.0
        self._num_stalls = 0
        self._stalled_s = 0.0
        self._paused_s = 0.0

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[None]:
        """Wait until a load may start, and keep others out until it ends."""
        async with self._lock:
            delay_s = self._next_load_at - asyncio.get_running_loop().time()
            if delay_s > 0 and self._is_decoding():
                await asyncio.sleep(delay_s)
                self._paused_s += delay_s
            yield

    def record_load(self, seconds: float) -> None:
        """Record how long a load took. Call it inside `acquire`, as the load ends."""
        self._next_load_at = asyncio.get_running_loop().time() + seconds
        if self._is_decoding():
            self._num_stalls += 1
            self._stalled_s += seconds

    def counters(self) -> dict[str, int]:
        return {
            "load_stalls": self._num_stalls,
            "load_stall_ms": round(1000 * self._stalled_s),
            "load_pause_ms": round(1000 * self._paused_s),
        }
