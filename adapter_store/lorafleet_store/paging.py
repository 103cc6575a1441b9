"""Lists, a page at a time. A token is a position, so changes between pages repeat nothing."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from lorafleet.errors import InvalidRequestError
from lorafleet_store.database import Database

DEFAULT_SIZE, MAX_SIZE = 100, 1000

T = TypeVar("T")


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    next_token: str  # empty on the last page


@dataclass(frozen=True)
class PageRequest:
    size: int = DEFAULT_SIZE
    token: str = ""

    @classmethod
    def checked(cls, size: int, token: str) -> "PageRequest":
        if size < 0:
            raise InvalidRequestError("Give a page_size of 0 or more.", param="page_size")
        return cls(min(size or DEFAULT_SIZE, MAX_SIZE), token)

    def next_token(self, positions: Sequence[str]) -> str:
        """`positions` has one more than a page, if there is more."""
        return positions[self.size - 1] if len(positions) > self.size else ""


def bad_token() -> InvalidRequestError:
    return InvalidRequestError("Give no page_token but one from this call.", param="page_token")


async def page_of_names(database: Database, names: str, wanted: PageRequest) -> Page[str]:
    """`names` is the key of a sorted set whose scores are all 0."""
    found = await database.zrangebylex(names, f"({wanted.token}", "+", 0, wanted.size + 1)
    return Page(found[: wanted.size], wanted.next_token(found))


async def every(read: Callable[[PageRequest], Awaitable[Page[T]]]) -> AsyncIterator[T]:
    token = ""
    while True:
        page = await read(PageRequest(MAX_SIZE, token))
        for item in page.items:
            yield item
        if not (token := page.next_token):
            return
