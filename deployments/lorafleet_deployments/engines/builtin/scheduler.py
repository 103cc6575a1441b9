"""Continuous batching: which tokens go into the next forward pass.

`FairBatch` decides whom to admit, prefill and preempt. This module gives it the paged KV cache.
"""

from lorafleet_deployments.engines.builtin.kv_cache import KVCacheManager
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.fairness.batch import FairBatch
from lorafleet_deployments.fairness.policy import Allocation, Share


class ScheduledChunk:
    """The tokens of one sequence that a step computes."""

    __slots__ = ("_num_evictions", "end", "is_last", "sequence", "start")

    def __init__(self, sequence: Sequence, start: int, end: int) -> None:
        self.sequence = sequence
        self.start = start
        self.end = end
        self.is_last = end == len(sequence.tokens)  # so it gives the logits for the next token
        self._num_evictions = sequence.num_evictions

    @property
    def is_stale(self) -> bool:
        """Whether its sequence has since lost the pages that it was computed into."""
        return self._num_evictions != self.sequence.num_evictions


class Scheduler(FairBatch[Sequence]):
    """Schedules decoding and chunked prefill. Its allocations are measured in tokens."""

    def __init__(self, kv_cache: KVCacheManager, step_tokens: int) -> None:
        super().__init__(kv_cache.num_pages * kv_cache.page_size)
        self.kv_cache = kv_cache
        # Totals over all requests.
        self.num_cached_tokens = 0  # found in the prefix cache
        self.num_computed_tokens = 0
        self._step_tokens = step_tokens

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, if it is still here, and free its pages."""
        super().remove(sequence)
        self.evict(sequence)
        sequence.is_removed = True

    def schedule(self) -> list[ScheduledChunk]:
        """Choose a step's chunks, give them pages, and count their tokens as computed."""
        size = self.kv_cache.page_size
        for sequence in [
            each for each in self.running if len(each.tokens) > size * len(each.pages)
        ]:
            while sequence in self.running and not self.kv_cache.allocate(
                sequence.pages, len(sequence.tokens)
            ):
                self.preempt_most_over_share()
        if self.waiting:
            self.admit(self._step_tokens - len(self.decoding()))
        decoding = self.decoding()
        counts = [(sequence, 1) for sequence in decoding if sequence.num_uncomputed_tokens]
        counts += self.schedule_prefill(self._step_tokens - len(decoding))

        chunks = []
        for sequence, count in counts:
            start = sequence.num_computed_tokens
            chunks.append(ScheduledChunk(sequence, start, start + count))
            sequence.num_computed_tokens += count
            self.num_computed_tokens += count
        return chunks

    def cache_full_pages(self, chunk: ScheduledChunk) -> None:
        """Put a sequence's full pages in the prefix cache, up to the end of a chunk.

        Call it only once that has given finite logits. A NaN can spread to earlier tokens of its
        chunk, which other sequences would then share.
        """
        sequence, size = chunk.sequence, self.kv_cache.page_size
        if chunk.end // size <= sequence.num_cached_pages or chunk.is_stale:
            return
        pages = sequence.pages
        for index in range(sequence.num_cached_pages, chunk.end // size):
            pages[index] = self.kv_cache.cache_page(pages[index], sequence.page_hashes(size)[index])
            sequence.num_cached_pages += 1

    # What `FairBatch` asks of an engine.

    def share(self, sequence: Sequence) -> Share:
        return sequence.share

    def allocation(self, sequence: Sequence) -> Allocation[Sequence]:
        size = self.kv_cache.page_size
        return self._allocation_of(sequence, num_pages=-(-len(sequence.tokens) // size))

    def allocations(self) -> list[Allocation[Sequence]]:
        allocations, seen = [], set[int]()
        for sequence in self.running:
            num_seen = len(seen)
            seen.update(sequence.pages)
            allocations.append(self._allocation_of(sequence, len(seen) - num_seen))
        return allocations

    def num_to_prefill(self, sequence: Sequence) -> int:
        return sequence.num_uncomputed_tokens

    def allocate(self, sequence: Sequence) -> int | None:
        size = self.kv_cache.page_size
        hashes = sequence.page_hashes(size)[: sequence.max_cache_hit_length // size]
        pages = self.kv_cache.acquire_cached(hashes)
        num_hits = len(pages)
        # Wait for a page that another is computing, so that those that arrive together share too.
        if num_hits < len(hashes) and self._is_being_computed(hashes[num_hits]):
            self.kv_cache.free(pages)
            return None
        # Allocate for the whole prompt at once: starting one that cannot finish only wastes work.
        if not self.kv_cache.allocate(pages, len(sequence.tokens)):
            shortfall = self.kv_cache.shortfall(pages, len(sequence.tokens))
            self.kv_cache.free(pages)
            return shortfall * size
        sequence.pages, sequence.num_cached_pages = pages, num_hits
        sequence.num_computed_tokens = num_hits * size
        sequence.num_tokens_at_admission = len(sequence.tokens)
        self.num_cached_tokens += sequence.num_computed_tokens
        return 0

    def evict(self, sequence: Sequence) -> None:
        self.kv_cache.free(sequence.pages)
        sequence.num_computed_tokens = sequence.num_cached_pages = 0
        sequence.num_evictions += 1

    def _allocation_of(self, sequence: Sequence, num_pages: int) -> Allocation[Sequence]:
        num_generated = len(sequence.tokens) - sequence.num_tokens_at_admission
        size = num_pages * self.kv_cache.page_size
        is_protected = self.is_protected(sequence, num_generated)
        return Allocation(sequence, sequence.share, size, is_protected)

    def _is_being_computed(self, page_hash: bytes) -> bool:
        size = self.kv_cache.page_size
        return any(
            page_hash in each.page_hashes(size)[each.num_cached_pages :] for each in self.running
        )
