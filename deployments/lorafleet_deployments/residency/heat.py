"""What each adapter is worth keeping: how much it is used, times what a reload would take."""

import math

from lorafleet_store.pace import effort

HALF_LIFE = 1000  # requests. Not seconds, so that a quiet night forgets nothing


class Heat:
    """It remembers evicted adapters too, so one that keeps coming back earns its place."""

    def __init__(self) -> None:
        self.kept: frozenset[str] = frozenset()  # an operator wants these warm
        self._worth: dict[str, float] = {}
        self._num_uses = 0

    def touch(self, digest: str, size_bytes: int) -> None:
        self._worth[digest] = self._worth.get(digest, 0) + effort(size_bytes)
        self._num_uses += 1
        if self._num_uses % HALF_LIFE == 0:
            least = effort(0) / 32
            self._worth = {d: worth / 2 for d, worth in self._worth.items() if worth > least}

    def worth(self, digest: str) -> float:
        return self._worth.get(digest, 0)

    def worth_near(self, digest: str) -> float:
        """For memory and disk, where a kept adapter goes last. It has no claim on a slot."""
        return math.inf if digest in self.kept else self._worth.get(digest, 0)
