"""Holds a tenant that is in debt to one running answer on this gateway, which is its oldest."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class PausedError(Exception):
    """The answer may not run for now."""


class Leave:
    """One answer's leave to run."""

    def __init__(self) -> None:
        self.given = asyncio.Event()
        self._waiting: asyncio.Timeout | None = None

    def withdraw(self) -> None:
        self.given.clear()
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)

    async def while_given(self, step: Awaitable[T]) -> T:
        """A withdrawal cancels the step, since an answer may be in a queue for long."""
        try:
            async with asyncio.timeout(None if self.given.is_set() else 0) as waiting:
                self._waiting = waiting
                return await step
        except TimeoutError:
            if waiting.expired():
                raise PausedError from None
            raise
        finally:
            self._waiting = None


class Brake:
    def __init__(self) -> None:
        self._is_on = False
        self._leaves: dict[Leave, None] = {}  # oldest first

    def set(self, is_on: bool) -> None:
        if is_on == self._is_on:
            return
        self._is_on = is_on
        for leave in list(self._leaves)[1:]:
            if is_on:
                leave.withdraw()
            else:
                leave.given.set()

    @contextmanager
    def answering(self) -> Iterator[Leave]:
        leave = Leave()
        if not (self._is_on and self._leaves):
            leave.given.set()
        self._leaves[leave] = None
        try:
            yield leave
        finally:
            del self._leaves[leave]
            if self._leaves:
                next(iter(self._leaves)).given.set()
