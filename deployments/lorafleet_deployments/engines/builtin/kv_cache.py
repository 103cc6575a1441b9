"""The paged KV cache: its size, its memory, and the block manager with its prefix cache.

A page is what vLLM calls a block: the keys and values of `PAGE_SIZE` tokens, in every layer.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, MutableSequence
from typing import Any

import torch

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin.forward_context import ForwardContext
from lorafleet_deployments.engines.builtin.kernels.interface import PAGE_SIZE
from lorafleet_deployments.engines.builtin.support import DeviceMemory, divide_device_memory
from lorafleet_deployments.protocol import EngineSettings

DEFAULT_HOST_BYTES = 2**30


class KVCacheManager:
    """Hands out pages by number, counts references to them, and keeps the prefix cache.

    A page with a hash is full and is never written again, so any number of sequences may share it.
    When none does, it is idle: it stays in the prefix cache until its room is needed.
    """

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.ref_counts: Counter[int] = Counter()  # of the pages in use only
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        # A stack, so that freed pages are reused before untouched memory is.
        self._free = list(reversed(range(num_pages)))
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self.ref_counts)

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    def acquire_cached(self, hashes: Iterable[bytes]) -> "array[int]":
        """Take a reference to the cached pages with these hashes, up to the first miss."""
        pages = array("q")
        for page_hash in hashes:
            if page_hash not in self._page_by_hash:
                break
            pages.append(self._acquire(self._page_by_hash[page_hash]))
        return pages

    def shortfall(self, pages: MutableSequence[int], num_tokens: int) -> int:
        """Return how many more pages would have to be free for `allocate` to succeed."""
        missing = -(-num_tokens // self.page_size) - len(pages)
        return max(missing - len(self._free) - len(self._idle), 0)

    def allocate(self, pages: MutableSequence[int], num_tokens: int) -> bool:
        """Extend `pages` to hold that many tokens, or change nothing and return False."""
        if self.shortfall(pages, num_tokens):
            return False
        while len(pages) * self.page_size < num_tokens:
            pages.append(self._acquire(self._free.pop() if self._free else self._evict()))
        return True

    def cache_page(self, page: int, page_hash: bytes) -> int:
        """Put a full page in the prefix cache, and return the page to use from now on.

        If the cache already has a page with that hash, the caller's reference moves to that one.
        """
        if page_hash in self._page_by_hash:
            self._release(page)
            return self._acquire(self._page_by_hash[page_hash])
        self._page_by_hash[page_hash], self._hash_by_page[page] = page, page_hash
        return page

    def free(self, pages: MutableSequence[int]) -> None:
        """Release all of `pages`, leaving the list empty."""
        # Last first: a page is found only through those before it, so they must outlast it.
        while pages:
            self._release(pages.pop())

    def _acquire(self, page: int) -> int:
        self._idle.pop(page, None)
        self.ref_counts[page] += 1
        return page

    def _release(self, page: int) -> None:
        self.ref_counts[page] -= 1
        if self.ref_counts[page]:
            return
        del self.ref_counts[page]
        if page in self._hash_by_page:
            self._idle[page] = None
        else:
            self._free.append(page)

    def _evict(self) -> int:
        """Drop the least recently used idle page from the prefix cache, and return it."""
        page, _ = self._idle.popitem(last=False)
        del self._page_by_hash[self._hash_by_page.pop(page)]
        return page


def check_kv_cache_size(config: Any, settings: EngineSettings) -> None:
    """Reject a cache that is too small for one context. This needs no weights, so it goes first."""
    size, needed = settings.kv_cache_bytes, _context_bytes(config, settings)
    if size is not None and size < needed:
        raise ConfigurationError(
            f"kv_cache is {size:,} bytes, but one context of {settings.context_length} tokens "
            f"takes {needed:,}. Raise it, or lower context_length."
        )


def divide_memory(config: Any, settings: EngineSettings, context: ForwardContext) -> DeviceMemory:
    """Size the KV cache and the loaded adapters. The weights must already be on the device."""
    context_bytes = _context_bytes(config, settings)
    if memory := context.kernels.memory():
        return divide_device_memory(settings, *memory, context_bytes)
    size = settings.kv_cache_bytes or max(context_bytes, DEFAULT_HOST_BYTES)
    return DeviceMemory(settings.adapter_bytes, size)


def allocate_kv_cache(
    config: Any, settings: EngineSettings, context: ForwardContext, size: int
) -> int:
    """Give `context` a cache for each layer, of `size` bytes in all. Return the number of pages."""
    num_pages = size // _page_bytes(config, settings)
    for _ in range(config.num_hidden_layers):
        context.kv_caches.append(context.kernels.new_kv_cache(num_pages, *_kv_heads(config)))
    return num_pages


def _context_bytes(config: Any, settings: EngineSettings) -> int:
    return -(-settings.context_length // PAGE_SIZE) * _page_bytes(config, settings)


def _page_bytes(config: Any, settings: EngineSettings) -> int:
    num_heads, head_size = _kv_heads(config)
    num_values = 2 * config.num_hidden_layers * PAGE_SIZE * num_heads * head_size
    return int(num_values * getattr(torch, settings.dtype).itemsize)


def _kv_heads(config: Any) -> tuple[int, int]:
    """Return the number and size of a layer's key-value heads."""
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return getattr(config, "num_key_value_heads", config.num_attention_heads), size
