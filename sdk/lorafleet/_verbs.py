"""Lets a verb be written once for both clients.

A method marked `@verb` only describes its call, and the handle's transport carries it out:

    described as    blocking        asyncio
    UnaryCall[X]    X               awaitable of X
    PagedCall[X]    Iterator[X]     AsyncIterator[X]
    StreamCall[X]   Generator[X]    AsyncGenerator[X]
"""

from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterator,
)
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from lorafleet._convert import checked_name
from lorafleet._transport import AsyncTransport, PagedCall, Result, StreamCall, Transport, UnaryCall

Arguments = ParamSpec("Arguments")
Blocking = TypeVar("Blocking", covariant=True)
Awaited = TypeVar("Awaited", covariant=True)
Via = TypeVar("Via", bound=Transport | AsyncTransport)


class HasTransport(Generic[Via]):
    """A client or a handle. The kind of its transport decides what its verbs return."""

    _transport: Via


class Handle(HasTransport[Via]):
    """A name on a fleet. Making one makes no call."""

    def __init__(self, transport: Via, name: str) -> None:
        self._transport = transport
        self.name = checked_name(name)


class Verb(Protocol[Arguments, Blocking, Awaited]):
    """Tells a type checker what a verb returns on each kind of client."""

    @overload
    def __get__(
        self, handle: HasTransport[Transport], owner: type, /
    ) -> Callable[Arguments, Blocking]: ...
    @overload
    def __get__(
        self, handle: HasTransport[AsyncTransport], owner: type, /
    ) -> Callable[Arguments, Awaited]: ...


@overload
def verb(
    describe: Callable[Concatenate[Any, Arguments], UnaryCall[Result]],
) -> Verb[Arguments, Result, Coroutine[Any, Any, Result]]: ...
@overload
def verb(
    describe: Callable[Concatenate[Any, Arguments], PagedCall[Result]],
) -> Verb[Arguments, Iterator[Result], AsyncIterator[Result]]: ...
@overload
def verb(
    describe: Callable[Concatenate[Any, Arguments], StreamCall[Result]],
) -> Verb[Arguments, Generator[Result, None, None], AsyncGenerator[Result, None]]: ...
def verb(describe: Callable[..., UnaryCall[Any] | PagedCall[Any] | StreamCall[Any]]) -> Any:
    @wraps(describe)
    def send(self: HasTransport[Any], /, *arguments: Any, **keywords: Any) -> Any:
        match describe(self, *arguments, **keywords):
            case UnaryCall() as call:
                return self._transport.call(call)
            case PagedCall() as pages:
                return self._transport.pages(pages)
            case StreamCall() as stream:
                return self._transport.stream(stream)

    return send
