"""The paged KV cache: its size, its memory, and which pages are in use."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any

import torch

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin.kernels.interface import PAGE_SIZE
from lorafleet_deployments.engines.builtin.layers import ForwardContext
from lorafleet_deployments.protocol import EngineSettings

# Which pages of the KV cache are held, which are free, and which can be found again.


class KVCacheManager:
    """A page with a key is whole and is never written again, so any number may hold it."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.holders: Counter[int] = Counter()  # of the pages that have any
        self._idle: OrderedDict[int, None] = OrderedDict()  # with a key; least recently used first
        # The rest. A stack, so that freed pages are reused before untouched memory is.
        self._free = list(reversed(range(num_pages)))
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self.holders)

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Hold the pages with these keys, up to the first that is missing."""
        pages = []
        for key in keys:
            if key not in self._page_by_key:
                break
            pages.append(self._hold(self._page_by_key[key]))
        return pages

    def num_lacking(self, pages: list[int], num_tokens: int) -> int:
        """How many more would have to be free for `pages` to hold that many tokens."""
        missing = -(-num_tokens // self.page_size) - len(pages)
        return max(missing - len(self._free) - len(self._idle), 0)

    def grow(self, pages: list[int], num_tokens: int) -> bool:
        """Extend `pages` to hold that many tokens, or change nothing and return False."""
        if self.num_lacking(pages, num_tokens):
            return False
        while len(pages) * self.page_size < num_tokens:
            pages.append(self._hold(self._free.pop() if self._free else self._evict()))
        return True

    def publish(self, page: int, key: bytes) -> int:
        """Let a held page be found. Return the one to hold from now on: its twin, if it has one."""
        if key in self._page_by_key:
            self._drop(page)
            return self._hold(self._page_by_key[key])
        self._page_by_key[key], self._key_by_page[page] = page, key
        return page

    def release(self, pages: list[int]) -> None:
        """Let go of all of `pages`, leaving it empty."""
        # Last first: a page is found only through those before it, so they must outlast it.
        while pages:
            self._drop(pages.pop())

    def _hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self.holders[page] += 1
        return page

    def _drop(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        if page in self._key_by_page:
            self._idle[page] = None
        else:
            self._free.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_by_key[self._key_by_page.pop(page)]
        return page


# Sizes the KV cache, and makes it.


DEFAULT_HOST_BYTES = 2**30


def check_cache_size(config: Any, settings: EngineSettings) -> None:
    """What can be told before the weights load."""
    size, needed = settings.kv_cache_bytes, _context_bytes(config, settings)
    if size is not None and size < needed:
        raise ConfigurationError(
            f"kv_cache is {size:,} bytes, but one context of {settings.context_length} tokens "
            f"takes {needed:,}. Raise it, or lower context_length."
        )


def make_caches(config: Any, settings: EngineSettings, context: ForwardContext) -> int:
    """Returns their number of pages. The weights must be on the device."""
    room = context.kernels.room_for_caches(settings.adapter_bytes)
    size = settings.kv_cache_bytes
    if size is None:
        size = max(_context_bytes(config, settings), DEFAULT_HOST_BYTES if room is None else room)
    if room is not None and size > room:
        raise ConfigurationError(
            f"The KV cache needs {size:,} bytes, and the device has {room:,} beside the weights "
            "and the adapters. Lower context_length, kv_cache or host_cache."
        )
    num_pages = size // _page_bytes(config, settings)
    for _ in range(config.num_hidden_layers):
        context.caches.append(context.kernels.new_cache(num_pages, *_heads(config)))
    return num_pages


def _context_bytes(config: Any, settings: EngineSettings) -> int:
    return -(-settings.context_length // PAGE_SIZE) * _page_bytes(config, settings)


def _page_bytes(config: Any, settings: EngineSettings) -> int:
    num_heads, head_size = _heads(config)
    num_values = 2 * config.num_hidden_layers * PAGE_SIZE * num_heads * head_size
    return int(num_values * getattr(torch, settings.dtype).itemsize)


def _heads(config: Any) -> tuple[int, int]:
    """The number and size of a layer's heads of keys."""
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return getattr(config, "num_key_value_heads", config.num_attention_heads), size
