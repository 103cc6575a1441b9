"""Continuous batching: which tokens go into the next forward pass.

`FairBatch` decides whom to admit, prefill and preempt. This module gives it the KV cache.
"""

from collections.abc import Sequence as Items

from lorafleet_deployments.engines.builtin.drafter import Drafter
from lorafleet_deployments.engines.builtin.kv_cache import NO_BLOCK, KVCacheManager, States
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.fairness.batch import FairBatch
from lorafleet_deployments.fairness.policy import Allocation, Share


class ScheduledChunk:
    """The tokens of one sequence that a step computes, and any drafts that it computes after them.

    A draft's keys and values lie past all that the sequence counts as computed. So one that is
    rejected is never cached, and the next chunk overwrites it.
    """

    __slots__ = ("_num_evictions", "drafts", "end", "is_last", "sequence", "start", "states")

    def __init__(
        self, sequence: Sequence, start: int, end: int, states: States = (), drafts: Items[int] = ()
    ) -> None:
        self.sequence = sequence
        self.start = start
        self.end = end
        self.states = states
        self.drafts = drafts
        self.is_last = end == len(sequence.tokens)  # so it gives the logits for the next token
        self._num_evictions = sequence.num_evictions

    @property
    def num_rows(self) -> int:
        return self.end - self.start + len(self.drafts)

    @property
    def is_prefill(self) -> bool:
        return self.start < self.sequence.num_tokens_at_admission

    @property
    def is_stale(self) -> bool:
        """Whether its sequence has since lost the pages that it was computed into."""
        return self._num_evictions != self.sequence.num_evictions


class Scheduler(FairBatch[Sequence]):
    """Schedules decoding and chunked prefill. Its sizes are blocks, times the tokens in a page."""

    def __init__(self, kv_cache: KVCacheManager, drafter: Drafter | None = None) -> None:
        super().__init__(kv_cache.pool.num_blocks * kv_cache.page_size)
        self.kv_cache = kv_cache
        # A state cannot be cut back to before a rejected draft.
        self.drafter = None if kv_cache.spec.state_blocks else drafter
        self.could_draft = False  # in the last step
        # Totals over all requests.
        self.num_cached_tokens = 0  # found in the prefix cache
        self.num_computed_tokens = 0  # with all drafts
        self.num_drafts = 0
        self.num_accepted_drafts = 0
        self._step_tokens = kv_cache.spec.step_tokens

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, if it is still here, and free its pages."""
        super().remove(sequence)
        self.evict(sequence)
        sequence.is_removed = True
        if self.drafter:
            self.drafter.forget(sequence)

    def schedule(self, with_background: bool = True) -> list[ScheduledChunk]:
        """Choose a step's chunks, give them pages, and count their tokens as computed."""
        for sequence in [each for each in self.running if len(each.tokens) > each.cache.num_tokens]:
            while sequence in self.running and not self.kv_cache.extend(sequence):
                self.preempt_most_over_share()
        if self.waiting:
            self.admit(self._step_tokens - len(self.decoding()))
        decoding = self.decoding()
        prompts = self.schedule_prefill(self._step_tokens - len(decoding))
        is_idle = not self.has_interactive
        if with_background and is_idle:
            decoding, prompts = self.schedule_background(self._step_tokens)
        decoding = [sequence for sequence in decoding if sequence.num_uncomputed_tokens]
        # Drafts get only the time and the pages that nobody of their class is waiting for.
        is_awaited = prompts or self._of_class(self.waiting, is_background=is_idle)
        self.could_draft = bool(decoding) and not is_awaited
        drafts = self._draft(decoding) if self.could_draft else {}
        if with_background and not (is_idle or prompts or drafts):
            beside, prompts = self.schedule_background(self._step_tokens)
            decoding += (sequence for sequence in beside if sequence.num_uncomputed_tokens)
            self.could_draft &= not prompts

        chunks = []
        for sequence, count in [(sequence, 1) for sequence in decoding] + prompts:
            start, own = sequence.num_computed_tokens, drafts.get(sequence, ())
            states = self.kv_cache.plan_states(sequence, count) if sequence.cache.state else ()
            chunks.append(ScheduledChunk(sequence, start, start + count, states, own))
            sequence.num_computed_tokens += count
            self.num_computed_tokens += count + len(own)
            self.num_drafts += len(own)
        return chunks

    def finish_chunk(self, chunk: ScheduledChunk, is_finite: bool = True) -> None:
        """Take note that a chunk has been computed, and whether it gave finite logits."""
        if not chunk.is_stale:
            self.kv_cache.commit(chunk.sequence, chunk.end, is_finite)

    def abandon(self, chunk: ScheduledChunk) -> None:
        """Have a chunk computed again, after a step that was left half done."""
        if chunk.is_stale:
            return
        if chunk.states:  # some layers have moved their state on
            self._preempt(chunk.sequence)
            return
        chunk.sequence.num_computed_tokens = chunk.start
        if chunk.sequence.num_uncomputed_tokens > 1:
            self.resume_prefill(chunk.sequence)

    def accept_draft(self, chunk: ScheduledChunk) -> ScheduledChunk | None:
        """If a chunk's first draft is the token drawn after it, return that token's chunk."""
        sequence, end = chunk.sequence, chunk.end
        if not chunk.drafts or chunk.is_stale or sequence.tokens[end:] != [chunk.drafts[0]]:
            return None
        sequence.num_computed_tokens += 1
        self.num_accepted_drafts += 1
        return ScheduledChunk(sequence, end, end + 1, drafts=chunk.drafts[1:])

    def retry_without_drafts(self, chunk: ScheduledChunk) -> None:
        """Have a chunk computed again, and draft no more for its sequence."""
        if not chunk.is_stale:
            del chunk.sequence.tokens[chunk.end :]  # its placeholder
            chunk.sequence.num_computed_tokens, chunk.sequence.may_draft = chunk.start, False

    # What `FairBatch` asks of an engine.

    def share(self, sequence: Sequence) -> Share:
        return sequence.share

    def allocation(self, sequence: Sequence) -> Allocation[Sequence]:
        return self._allocation_of(sequence, self.kv_cache.blocks_for(len(sequence.tokens)))

    def allocations(self) -> list[Allocation[Sequence]]:
        allocations, seen = [], {NO_BLOCK}
        for sequence in self.running:
            num_seen = len(seen)
            seen.update(*sequence.cache.pages, sequence.cache.state)
            allocations.append(self._allocation_of(sequence, len(seen) - num_seen))
        return allocations

    def num_to_prefill(self, sequence: Sequence) -> int:
        return sequence.num_uncomputed_tokens

    def allocate(self, sequence: Sequence) -> int | None:
        size = self.kv_cache.page_size
        hashes = sequence.page_hashes(size)[: sequence.max_cache_hit_length // size]
        hit = self.kv_cache.find_prefix(hashes)
        # Wait for a page that another is computing, so that those that arrive together share too.
        if hit.num_known < len(hashes) and self._is_being_computed(hashes[hit.num_known], sequence):
            return None
        tail = None if sequence.prompt_logprobs else self.kv_cache.missing_tail(sequence)
        if tail and any(each.cache.awaited_tail == tail for each in self._worth_awaiting(sequence)):
            return None
        if shortfall := self.kv_cache.admit(sequence, hit):
            return shortfall * size
        sequence.num_tokens_at_admission = len(sequence.tokens)
        self.num_cached_tokens += sequence.num_computed_tokens
        if not sequence.num_evictions:  # or it has found its own pages
            sequence.num_cached_tokens = hit.num_usable * size  # a tail is its group's own work
        return 0

    def evict(self, sequence: Sequence) -> None:
        self.kv_cache.free(sequence)
        sequence.num_evictions += 1

    def _draft(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        """Return drafts that have pages. They leave every answer its next, so none is preempted."""
        if not self.drafter:
            return {}
        drafts = self.drafter.draft(sequences, self._step_tokens - len(sequences))
        spec, pool = self.kv_cache.spec, self.kv_cache.pool
        for sequence, own in drafts.items():
            if (lacking := len(sequence.tokens) + len(own) - sequence.cache.num_tokens) > 0:
                num_pages = spec.pages_for(lacking) + len(self.running)
                if pool.num_available >= num_pages * len(spec.windows):
                    self.kv_cache.extend(sequence, len(own))
                else:
                    del own[-lacking:]
        return drafts

    def _allocation_of(self, sequence: Sequence, num_blocks: int) -> Allocation[Sequence]:
        num_generated = len(sequence.tokens) - sequence.num_tokens_at_admission
        size = num_blocks * self.kv_cache.page_size
        is_protected = self.is_protected(sequence, num_generated)
        return Allocation(sequence, sequence.share, size, is_protected)

    def _is_being_computed(self, page_hash: bytes, waiter: Sequence) -> bool:
        size = self.kv_cache.page_size
        return any(
            page_hash in each.page_hashes(size)[each.cache.num_cached_pages :]
            for each in self._worth_awaiting(waiter)
        )

    def _worth_awaiting(self, waiter: Sequence) -> list[Sequence]:
        """Return the running sequences, less any that give way to the waiter."""
        if waiter in self.background:
            return list(self.running)
        return self._of_class(self.running, is_background=False)
