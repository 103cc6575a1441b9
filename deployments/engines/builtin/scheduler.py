"""Which tokens go into the next forward pass. First come, first served."""

from collections import deque
from dataclasses import dataclass

from deployments.engines.builtin.pages import PageAllocator
from deployments.engines.builtin.sequence import Sequence


@dataclass(frozen=True)
class Chunk:
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        """Whether it reaches the newest token, and so yields the next."""
        return self.end == len(self.sequence.tokens)


class Scheduler:
    """The cache must be able to hold any one sequence, so that the oldest always advances."""

    def __init__(self, pages: PageAllocator, step_tokens: int) -> None:
        self.pages = pages
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first; only the last can be mid-prompt
        self.num_preemptions = 0
        self._step_tokens = step_tokens

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, if it is still here, and free its pages."""
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.pages.release(sequence.pages)

    def schedule(self) -> list[Chunk]:
        """Choose a step's chunks, give them pages, and count their tokens as cached."""
        self._make_room()
        chunks: list[Chunk] = []
        budget = self._step_tokens
        while budget and (len(chunks) < len(self.running) or self._admit()):
            sequence = self.running[len(chunks)]
            count = min(sequence.num_pending, budget)
            chunks.append(Chunk(sequence, sequence.num_cached, sequence.num_cached + count))
            sequence.num_cached += count
            budget -= count
        return chunks

    def _make_room(self) -> None:
        """Give each running sequence room for its newest token, at the youngest's expense."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self.pages.grow(sequence.pages, len(sequence.tokens)):
                index += 1
            else:
                self._preempt(self.running.pop())

    def _preempt(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        sequence.num_cached = 0
        self.waiting.appendleft(sequence)
        self.num_preemptions += 1

    def _admit(self) -> bool:
        # Pages for the whole prompt at once: starting one that cannot finish only wastes work.
        if self.waiting and self.pages.grow(self.waiting[0].pages, len(self.waiting[0].tokens)):
            self.running.append(self.waiting.popleft())
            return True
        return False
