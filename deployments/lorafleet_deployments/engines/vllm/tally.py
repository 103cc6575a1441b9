"""Counts that vLLM's core keeps and the replica reads, in memory that both have mapped.

vLLM's own statistics cost time at every step, and come only with a step that has output.
"""

import mmap
from pathlib import Path

NAMES = ("steps", "preemptions")


class Tally:
    def __init__(self, file: Path) -> None:
        """The file may be removed once both processes have opened it."""
        with file.open("a+b") as opened:
            opened.truncate(8 * len(NAMES))
            self._counts = memoryview(mmap.mmap(opened.fileno(), 0)).cast("Q")

    def add(self, name: str, count: int) -> None:
        self._counts[NAMES.index(name)] += count

    def counters(self) -> dict[str, int]:
        return dict(zip(NAMES, self._counts, strict=True))
