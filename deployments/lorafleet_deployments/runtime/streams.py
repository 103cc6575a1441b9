"""Runs a stream in a task of its own, so that a slow reader holds up nothing that it uses.

What waits for the reader is at most one whole answer, which a caller may ask for anyway.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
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


# Many streams as one.


def interleaved(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    """Their items as they come. A failure of one, or closing this, ends them all.

    No stream is read more than one item ahead of the reader.
    """
    return streams[0] if len(streams) == 1 else _interleaved(streams)


async def _interleaved(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    # An item with the event that lets its stream go on, or the task of a stream that has ended.
    news: asyncio.Queue[tuple[T, asyncio.Event] | asyncio.Task[None]] = asyncio.Queue()

    async def pump(stream: AsyncGenerator[T, None]) -> None:
        async with aclosing(stream):
            async for item in stream:
                news.put_nowait((item, taken := asyncio.Event()))
                await taken.wait()

    def on_end(task: asyncio.Task[None]) -> None:
        news.put_nowait(task)
        if task.cancelled() or task.exception():
            stop()  # at once, however slow the reader is

    def stop() -> None:
        for task in tasks:
            if not task.cancelling():  # a second cancellation would cut its clean-up short
                task.cancel()

    tasks = [asyncio.create_task(pump(stream)) for stream in streams]
    for task in tasks:
        task.add_done_callback(on_end)
    try:
        for _ in tasks:
            while isinstance(new := await news.get(), tuple):
                item, taken = new
                taken.set()
                yield item
            new.result()
    finally:
        stop()
        await asyncio.wait(tasks)
