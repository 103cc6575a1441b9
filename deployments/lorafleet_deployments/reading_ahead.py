"""Runs a stream in a task of its own, so that a slow reader holds up nothing that it uses.

What waits for the reader is at most one whole answer, which a caller may ask for anyway.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar, overload

T = TypeVar("T")


@overload
def read_ahead(stream: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]: ...
@overload
def read_ahead(
    stream: AsyncGenerator[T, None], quiet_s: float
) -> AsyncGenerator[T | None, None]: ...
async def read_ahead(
    stream: AsyncGenerator[T, None], quiet_s: float | None = None
) -> AsyncGenerator[T | None, None]:
    """Its items, and None after each `quiet_s` with none. Closing this ends the stream."""
    items: asyncio.Queue[T | asyncio.Task[None]] = asyncio.Queue()

    async def pump() -> None:
        async with aclosing(stream):
            async for item in stream:
                items.put_nowait(item)

    pumping = asyncio.create_task(pump())
    pumping.add_done_callback(items.put_nowait)
    try:
        while True:
            try:
                async with asyncio.timeout(quiet_s):
                    item = await items.get()
            except TimeoutError:
                yield None
                continue
            if isinstance(item, asyncio.Task):
                item.result()
                return
            yield item
    finally:
        pumping.cancel()
        await asyncio.gather(pumping, return_exceptions=True)
