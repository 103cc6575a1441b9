"""How full an engine's batch is, summed over time, in the same way for every engine."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Batches:
    """The rise of `request_ms` over that of `busy_ms` is the mean size. Likewise `adapter_ms`."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._running: Counter[str | None] = Counter()  # by digest. None: the base
        self._seconds = {"busy": 0.0, "request": 0.0, "adapter": 0.0}
        self._clock = clock
        self._since = clock()

    @contextmanager
    def including(self, digest: str | None) -> Iterator[None]:
        self._catch_up()
        self._running[digest] += 1
        try:
            yield
        finally:
            self._catch_up()
            self._running[digest] -= 1
            if not self._running[digest]:
                del self._running[digest]

    def counters(self) -> dict[str, int]:
        self._catch_up()
        return {f"{name}_ms": round(1000 * seconds) for name, seconds in self._seconds.items()}

    def _catch_up(self) -> None:
        since, self._since = self._since, self._clock()
        elapsed, running = self._since - since, self._running
        self._seconds["busy"] += elapsed * bool(running)
        self._seconds["request"] += elapsed * running.total()
        self._seconds["adapter"] += elapsed * (len(running) - (None in running))
