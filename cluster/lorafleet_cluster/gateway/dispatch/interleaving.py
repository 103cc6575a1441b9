"""Many streams as one."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TypeVar

T = TypeVar("T")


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
