"""Descriptions of calls, which either transport can carry out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


@dataclass(frozen=True)
class Call(Generic[Result]):
    """One request and one reply."""

    rpc: str
    request: Any
    parse: Callable[[Any], Result]
    may_retry: bool = field(kw_only=True)  # it does no harm if it arrives twice
    timeout: float | None = None  # default: the client's


@dataclass(frozen=True)
class Pages(Generic[Result]):
    """A listing. Each page is a call of its own, made when the one before has been read."""

    rpc: str
    request: Any
    parse: Callable[[Any], list[Result]]

    def page(self, token: str) -> Call[tuple[list[Result], str]]:
        """A page's items, and the next one's token."""
        self.request.page_token = token
        return Call(
            self.rpc,
            self.request,
            lambda reply: (self.parse(reply), reply.next_page_token),
            may_retry=True,
        )


@dataclass(frozen=True)
class Stream(Generic[Result]):
    """One request and many replies. It may be retried until one of them has been delivered."""

    rpc: str
    request: Any
    parse: Callable[[Any], Result]
    answers: int = 0  # how many generations must finish for it to be whole
    timeout: float | None = None

    def finished_by(self, reply: Any) -> set[int]:
        return {reply.index} if self.answers and reply.finish_reason else set()
