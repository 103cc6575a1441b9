"""Questions to vLLM's KV cache, in its core process. None of them takes or frees a block.

A model's layers may be of several kinds, such as those with a sliding window, and all draw on one
pool. So room is counted in that pool's blocks, and vLLM does the arithmetic.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple


class Need(NamedTuple):
    tokens: int  # to read, before it can make one
    blocks: int  # to take from the free ones for that


class Blocks:
    def __init__(self, manager: Any) -> None:
        """Of vLLM's KVCacheManager."""
        self._manager = manager
        self._no_blocks = manager.empty_kv_cache_blocks
        self._for_any = cache(lambda length: self._to_take("", length, 0, self._no_blocks))
        self.capacity: int = manager.block_pool.get_num_free_blocks()
        # A sequence needs more only at multiples of this many tokens.
        self.stride = math.gcd(*(m.block_size for m in manager.coordinator.single_type_managers))

    def num_free(self) -> int:
        return int(self._manager.block_pool.get_num_free_blocks())

    def for_length(self, length: int) -> int:
        """What a sequence takes if it shares nothing."""
        return self._for_any(math.ceil(length / self.stride) * self.stride)

    def need_to_read(self, request: Any) -> Need:
        found, start = self._no_blocks, request.num_computed_tokens
        if not start:
            found, start, _ = self._manager.get_computed_blocks(request)
        length = request.num_tokens
        return Need(length - start, self._to_take(request.request_id, length, start, found))

    def need_to_decode(self, request: Any) -> Need:
        start = request.num_computed_tokens
        blocks = self._to_take(request.request_id, start + 1, start, self._no_blocks, False)
        return Need(0, blocks)

    def held(self, requests: Iterable[Any]) -> dict[Any, int]:
        """A block that several hold counts for the first."""
        seen: set[int] = set()
        held = {}
        for request in requests:
            before = len(seen)
            for blocks in self._manager.get_blocks(request.request_id).blocks:
                seen.update(map(id, blocks))
            held[request] = len(seen) - before
        return held

    def _to_take(self, name: str, length: int, start: int, found: Any, at_peak: bool = True) -> int:
        """`at_peak` allows for a sliding window's giving blocks back as a prompt is read."""
        length = min(length, self._manager.max_model_len)
        blocks: int = self._manager.coordinator.get_num_blocks_to_allocate(
            request_id=name,
            num_tokens=length,
            new_computed_blocks=found.blocks,
            num_encoder_tokens=0,
            total_computed_tokens=start,
            num_local_computed_tokens=start,
            num_tokens_main_model=length,
            apply_admission_cap=at_peak,
        )
        return blocks
