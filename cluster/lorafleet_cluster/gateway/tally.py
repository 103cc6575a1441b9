"""Counts what each tenant has open."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Tally:
    def __init__(self) -> None:
        self._open: Counter[str] = Counter()

    @contextmanager
    def one_more(self, tenant: str) -> Iterator[int]:
        """Gives how many the tenant has, with this one."""
        self._open[tenant] += 1
        try:
            yield self._open[tenant]
        finally:
            self._open[tenant] -= 1
            if not self._open[tenant]:
                del self._open[tenant]
