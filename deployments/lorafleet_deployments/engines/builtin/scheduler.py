"""Which tokens go into the next forward pass. `sharing/batch.py` says whose turn it is."""

from dataclasses import dataclass

from lorafleet_deployments.engines.builtin.kv_cache import KVCacheManager
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.fairness.batch import FairBatch
from lorafleet_deployments.fairness.policy import Allocation, Share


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


class Scheduler(FairBatch[Sequence]):
    def __init__(self, pages: KVCacheManager, step_tokens: int) -> None:
        super().__init__(pages.num_pages * pages.page_size)
        self.pages = pages
        self.num_found_tokens = 0
        self.num_computed_tokens = 0
        self._step_tokens = step_tokens

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, if it is still here, and free its pages."""
        super().remove(sequence)
        self.pages.release(sequence.pages)

    def schedule(self) -> list[Chunk]:
        """Choose a step's chunks, give them pages, and count their tokens as cached."""
        for sequence in self.decoding():
            while sequence in self.running and not self.pages.grow(
                sequence.pages, len(sequence.tokens)
            ):
                self.preempt_most_over_share()
        if self.waiting:
            self.admit(self._step_tokens - len(self.decoding()))
        decoding = self.decoding()
        counts = [(sequence, 1) for sequence in decoding if sequence.num_pending]
        counts += self.schedule_prefill(self._step_tokens - len(decoding))

        chunks = []
        for sequence, count in counts:
            chunks.append(Chunk(sequence, sequence.num_cached, sequence.num_cached + count))
            sequence.num_cached += count
            self.num_computed_tokens += count
        return chunks

    def publish(self, sequence: Sequence) -> None:
        """Let others find a sequence's whole pages, once it has had finite logits from them.

        No sooner, since a NaN can spread to earlier tokens of its chunk, which others may share.
        """
        size, pages = self.pages.page_size, sequence.pages
        for index in range(sequence.num_published, sequence.num_cached // size):
            pages[index] = self.pages.publish(pages[index], sequence.page_keys(size)[index])
            sequence.num_published += 1

    def share(self, sequence: Sequence) -> Share:
        return sequence.share

    def allocation(self, sequence: Sequence) -> Allocation[Sequence]:
        size = self.pages.page_size
        return self._holding(sequence, num_pages=-(-len(sequence.tokens) // size))

    def allocations(self) -> list[Allocation[Sequence]]:
        allocations, seen = [], set[int]()
        for sequence in self.running:
            num_seen = len(seen)
            seen.update(sequence.pages)
            allocations.append(self._holding(sequence, len(seen) - num_seen))
        return allocations

    def num_to_prefill(self, sequence: Sequence) -> int:
        return sequence.num_pending

    def allocate(self, sequence: Sequence) -> int | None:
        size = self.pages.page_size
        keys = sequence.page_keys(size)[: sequence.num_skippable // size]
        pages = self.pages.find(keys)
        num_found = len(pages)
        # Those that arrive together share too: pages that another is computing are worth the wait.
        if num_found < len(keys) and self._is_coming(keys[num_found]):
            self.pages.release(pages)
            return None
        # Pages for the whole prompt at once: starting one that cannot finish only wastes work.
        if not self.pages.grow(pages, len(sequence.tokens)):
            lacking = self.pages.num_lacking(pages, len(sequence.tokens))
            self.pages.release(pages)
            return lacking * size
        sequence.pages, sequence.num_published = pages, num_found
        sequence.num_cached, sequence.admitted_with = num_found * size, len(sequence.tokens)
        self.num_found_tokens += sequence.num_cached
        return 0

    def evict(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        sequence.num_cached = sequence.num_published = 0
        sequence.logits = None

    def _holding(self, sequence: Sequence, num_pages: int) -> Allocation[Sequence]:
        is_new = self.is_protected(sequence, len(sequence.tokens) - sequence.admitted_with)
        return Allocation(sequence, sequence.share, num_pages * self.pages.page_size, is_new)

    def _is_coming(self, key: bytes) -> bool:
        size = self.pages.page_size
        return any(key in each.page_keys(size)[each.num_published :] for each in self.running)
