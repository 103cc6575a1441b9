"""Which pages of the KV cache are held, which are free, and which can be found again."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class PageAllocator:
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
