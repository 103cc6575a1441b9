"""Gives sequences the blocks for their pages and states, and finds their prefixes in the cache.

A page of a sliding window is released once no token can see it. A state cannot be cut back to an
earlier token, so a prefix can be reused only where a snapshot of it was kept. That is at the page
boundary near a prompt's end, where a prompt parted from an earlier one, and at the latest boundary.

A prompt's tail is what follows its last whole page, up to the last token, which is always computed.
The first of a group leaves a copy of that page in the cache, and each of the others copies that.
"""

from array import array
from collections.abc import Callable
from collections.abc import Sequence as Items
from itertools import chain, zip_longest
from typing import NamedTuple

from lorafleet_deployments.engines.builtin.block_pool import BlockPool
from lorafleet_deployments.engines.builtin.cache_layout import CacheSpec
from lorafleet_deployments.engines.builtin.sequence import Sequence, SequenceCache

NO_BLOCK = -1  # in a page table: released, or not needed yet
# A chat's next turn may differ in this many of the prompt's last tokens, such as <think>.
TEMPLATE_TOKENS = 8

States = Items[tuple[int, Items[int]]]  # as `TokenSpan` has them


class PrefixHit(NamedTuple):
    """What the cache has of a sequence, in pages."""

    num_usable: int  # it can go on from there
    num_known: int  # an earlier sequence began alike for so long


class KVCacheManager:
    """In the prefix cache, a block's key is its page's hash, with its table or part of a state."""

    def __init__(
        self, num_blocks: int, spec: CacheSpec, copy_block: Callable[[int, int], None]
    ) -> None:
        self._copy_block = copy_block
        self.pool = BlockPool(num_blocks)
        self.spec = spec
        self.page_size = spec.page_size
        self._windows = {table: each for table, each in enumerate(spec.windows) if each}

    def blocks_for(self, num_tokens: int) -> int:
        """Return the blocks that a sequence of this length needs to be admitted."""
        return self.spec.blocks_for(num_tokens, is_peak=False)

    def find_prefix(self, hashes: list[bytes]) -> PrefixHit:
        known, tables = len(hashes), range(len(self.spec.windows))
        for table in (full_tables := [table for table in tables if table not in self._windows]):
            known = next(
                (n for n in range(known) if (hashes[n], table) not in self.pool.cached), known
            )
        usable = next((n for n in range(known, 0, -1) if self._can_resume(hashes, n)), 0)
        return PrefixHit(usable, known if full_tables else usable)

    def missing_tail(self, sequence: Sequence) -> bytes | None:
        """Return the hash of a sequence's tail, if it could be shared but is not in the cache."""
        tail = self._tail_hash(sequence)
        return tail if tail and not self._has_tail(tail) else None

    def admit(self, sequence: Sequence, hit: PrefixHit) -> int:
        """Give a sequence its prefix and room for its prompt, or return the blocks lacking.

        It gets that room at once, since starting a prompt that cannot finish only wastes work.
        """
        pool, size, cache = self.pool, self.page_size, sequence.cache
        hashes, count = sequence.page_hashes(size), hit.num_usable
        for table in range(len(self.spec.windows)):
            first = self._first_page(table, count * size)
            found = (pool.acquire(pool.cached[each, table]) for each in hashes[first:count])
            cache.pages.append(array("q", [*[NO_BLOCK] * first, *found]))
        if count and self.spec.state_blocks:
            keys = self._state_keys(hashes[count - 1])
            cache.snapshots[count * size] = [pool.acquire(pool.cached[key]) for key in keys]
        cache.num_cached_pages, cache.num_tokens = count, count * size
        sequence.num_computed_tokens = count * size

        needed = sum(map(len, self._missing_pages(sequence))) + self.spec.state_blocks
        if (shortfall := needed - pool.num_available) > 0:
            self.free(sequence)
            return shortfall
        self.extend(sequence)
        cache.state = [pool.take() for _ in range(self.spec.state_blocks)]
        near_end = len(sequence.request.prompt) - 1 - TEMPLATE_TOKENS
        cache.kept_positions = hit.num_known * size, near_end // size * size
        if tail := self._tail_hash(sequence):
            self._find_tail(sequence, tail)
        return 0

    def extend(self, sequence: Sequence, num_drafts: int = 0) -> bool:
        """Make room for a sequence's next chunk, or change nothing and return False."""
        missing, cache = self._missing_pages(sequence, num_drafts), sequence.cache
        if sum(map(len, missing)) > self.pool.num_available:
            return False
        num_pages = self.spec.pages_for(len(sequence.tokens) + num_drafts)
        for pages, indices in zip(cache.pages, missing, strict=True):
            pages.extend([NO_BLOCK] * (num_pages - len(pages)))
            for index in indices:
                pages[index] = self.pool.take()
        cache.num_tokens = min((each.stop for each in missing), default=num_pages) * self.page_size
        return True

    def plan_states(self, sequence: Sequence, count: int) -> States:
        """Return where the next `count` tokens read and write the state, with any snapshots."""
        cache, start, size = sequence.cache, sequence.num_computed_tokens, self.page_size
        states = [(0, cache.snapshots.get(start, cache.state))]
        # A snapshot leaves room for the next chunk, which must not have to wait for it.
        spare = len(cache.pages) * (self.spec.pages_for(self.spec.step_tokens) + 1)
        for position in sorted({*cache.kept_positions, (start + count) // size * size}):
            if (
                start < position <= start + count
                and self.pool.num_available >= len(cache.state) + spare
            ):
                cache.snapshots[position] = [self.pool.take() for _ in cache.state]
                states.append((position - start, cache.snapshots[position]))
        return [*states, (count, cache.state)]

    def commit(self, sequence: Sequence, end: int, is_finite: bool) -> None:
        """Cache what a sequence has computed up to `end`, and release what it no longer needs.

        Nothing is cached unless its logits were finite. A NaN can spread to earlier tokens of its
        chunk, which other sequences would then share.
        """
        cache, size = sequence.cache, self.page_size
        if is_finite and end // size > cache.num_cached_pages:
            hashes = sequence.page_hashes(size)
            for index in range(cache.num_cached_pages, end // size):
                for table, pages in enumerate(cache.pages):
                    if pages[index] != NO_BLOCK:
                        pages[index] = self.pool.cache(pages[index], (hashes[index], table))
            cache.num_cached_pages = end // size
        if (tail := cache.awaited_tail) and end >= len(sequence.request.prompt) - 1:
            cache.awaited_tail = None
            if is_finite:
                self._save_tail(sequence, tail)
        for position in (
            [each for each in cache.snapshots if each <= end] if cache.snapshots else ()
        ):
            self._release_snapshot(sequence, position, is_finite)
        for table in self._windows:
            pages, index = cache.pages[table], self._first_page(table, end) - 1
            while index >= 0 and pages[index] != NO_BLOCK:
                self.pool.release(pages[index], sequence.share.is_background)
                pages[index], index = NO_BLOCK, index - 1

    def free(self, sequence: Sequence) -> None:
        """Release all that a sequence holds."""
        cache, sequence.cache, sequence.num_computed_tokens = sequence.cache, SequenceCache(), 0
        # Last first: a page is found only through those before it, so they must outlast it.
        by_page = reversed(list(zip_longest(*cache.pages, fillvalue=NO_BLOCK)))
        for block in chain(*by_page, cache.state, *cache.snapshots.values()):
            if block != NO_BLOCK:
                self.pool.release(block, sequence.share.is_background)

    def _tail_hash(self, sequence: Sequence) -> bytes | None:
        return None if self.spec.state_blocks else sequence.tail_hash(self.page_size)

    def _has_tail(self, tail: bytes) -> bool:
        return all((tail, table) in self.pool.cached for table in range(len(self.spec.windows)))

    def _find_tail(self, sequence: Sequence, tail: bytes) -> None:
        """Copy a tail from the cache, or else note that the sequence is computing it."""
        end, pool = len(sequence.tokens) - 1, self.pool
        index = end // self.page_size
        if not self._has_tail(tail):
            sequence.cache.awaited_tail = tail
        elif sequence.num_computed_tokens == index * self.page_size < sequence.max_cache_hit_length:
            for table, pages in enumerate(sequence.cache.pages):
                self._copy_block(block := pool.acquire(pool.cached[tail, table]), pages[index])
                pool.release(block, sequence.request.is_background)  # as the most recently used
            sequence.num_computed_tokens = end

    def _save_tail(self, sequence: Sequence, tail: bytes) -> None:
        """Cache a copy of a tail's page, since the sequence goes on writing to its own."""
        index, pool = (len(sequence.request.prompt) - 1) // self.page_size, self.pool
        if pool.num_available >= len(sequence.cache.pages):
            blocks = [pool.take() for _ in sequence.cache.pages]
            for table, (pages, block) in enumerate(zip(sequence.cache.pages, blocks, strict=True)):
                self._copy_block(pages[index], block)
                pool.release(pool.cache(block, (tail, table)), sequence.request.is_background)

    def _release_snapshot(self, sequence: Sequence, position: int, is_finite: bool) -> None:
        cache, page_hash = (
            sequence.cache,
            sequence.page_hashes(self.page_size)[position // self.page_size - 1],
        )
        keys = self._state_keys(page_hash)
        is_new = is_finite and not any(key in self.pool.cached for key in keys)
        for block, key in zip(cache.snapshots.pop(position), keys, strict=True):
            kept = self.pool.cache(block, key) if is_finite else block
            self.pool.release(kept, sequence.share.is_background)
        if is_new and position not in cache.kept_positions:
            # Or an answer's snapshots would soon push all else out of the cache.
            for key in self._state_keys(cache.rolling_hash) if cache.rolling_hash else ():
                self.pool.forget(key)
            cache.rolling_hash = page_hash

    def _can_resume(self, hashes: list[bytes], num_pages: int) -> bool:
        """Whether the cache has the state after so many pages, and what each window sees there."""
        in_windows = (
            (hashes[index], table)
            for table in self._windows
            for index in reversed(
                range(self._first_page(table, num_pages * self.page_size), num_pages)
            )
        )
        keys = chain(self._state_keys(hashes[num_pages - 1]), in_windows)
        return all(key in self.pool.cached for key in keys)

    def _missing_pages(self, sequence: Sequence, num_drafts: int = 0) -> list[range]:
        """Return each table's pages to add: for all tokens, or in a window for the next chunk."""
        cache, pages_for = sequence.cache, self.spec.pages_for
        length = len(sequence.tokens) + num_drafts
        reach = min(length, sequence.num_computed_tokens + self.spec.step_tokens)
        in_window = range(pages_for(cache.num_tokens), pages_for(max(reach, cache.num_tokens)))
        return [
            in_window if table in self._windows else range(len(pages), pages_for(length))
            for table, pages in enumerate(cache.pages)
        ]

    def _first_page(self, table: int, position: int) -> int:
        """Return the first page that the token at a position sees."""
        return max(position + 1 - self._windows.get(table, position + 1), 0) // self.page_size

    def _state_keys(self, page_hash: bytes) -> list[tuple[bytes, int]]:
        return [(page_hash, ~part) for part in range(self.spec.state_blocks)]
