"""Which pages of the KV cache are free."""


class PageAllocator:
    def __init__(self, num_pages: int, page_size: int) -> None:
        self._num_pages = num_pages
        self._page_size = page_size
        # A stack, so that freed pages are reused before untouched memory is.
        self._free = list(reversed(range(num_pages)))

    @property
    def num_used(self) -> int:
        return self._num_pages - len(self._free)

    def grow(self, pages: list[int], num_tokens: int) -> bool:
        """Extend `pages` to hold that many tokens, or change nothing and return False."""
        missing = -(-num_tokens // self._page_size) - len(pages)
        if missing > len(self._free):
            return False
        pages.extend(self._free.pop() for _ in range(missing))
        return True

    def release(self, pages: list[int]) -> None:
        """Take all of `pages` back, leaving it empty."""
        self._free.extend(reversed(pages))
        pages.clear()
