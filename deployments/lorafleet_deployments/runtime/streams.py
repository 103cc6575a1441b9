"""Asyncio tools for streams: reading ahead, interleaving, and cancelling one block of a task."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from types import TracebackType
from typing import Self, TypeVar, overload

T = TypeVar("T")


@overload
def read_ahead(stream: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]: ...
@overload
def read_ahead(
    stream: AsyncGenerator[T, None], heartbeat_s: float
) -> AsyncGenerator[T | None, None]: ...
async def read_ahead(
    stream: AsyncGenerator[T, None], heartbeat_s: float | None = None
) -> AsyncGenerator[T | None, None]:
    """Yield a stream's items, while a task of its own reads it as fast as they come.

    A slow reader thus holds up nothing that the stream uses. The buffer has no bound, but it holds
    at most one whole answer, which a caller may ask for anyway.

    None is yielded after each `heartbeat_s` without an item. Closing this closes the stream.
    """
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
                async with asyncio.timeout(heartbeat_s):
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


def interleaved(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    """Merge streams, yielding items as they come. A failure of one, or closing this, ends all.

    No stream is read more than one item ahead of the reader.
    """
    return streams[0] if len(streams) == 1 else _interleaved(streams)


async def _interleaved(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    # An item with the event that lets its stream go on, or the task of a stream that has ended.
    events: asyncio.Queue[tuple[T, asyncio.Event] | asyncio.Task[None]] = asyncio.Queue()

    async def pump(stream: AsyncGenerator[T, None]) -> None:
        async with aclosing(stream):
            async for item in stream:
                events.put_nowait((item, taken := asyncio.Event()))
                await taken.wait()

    def on_end(task: asyncio.Task[None]) -> None:
        events.put_nowait(task)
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
            while isinstance(event := await events.get(), tuple):
                item, taken = event
                taken.set()
                yield item
            event.result()
    finally:
        stop()
        await asyncio.wait(tasks)


class CancelScope:
    """An `async with` block that another task may cancel, and that then ends with no error.

    It cancels once, so the block's clean-up may still await. anyio's scope would cancel that too.
    """

    def __init__(self) -> None:
        self._timeout = asyncio.timeout(None)

    def cancel(self) -> None:
        """Cancel the block at its next wait. Call it only while the block is running."""
        if not self._timeout.expired():
            self._timeout.reschedule(0)

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        try:
            await self._timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            return True
        return isinstance(error, TimeoutError) and self._timeout.expired()


async def run_together(limit: int, steps: Iterable[Callable[[], Awaitable[object]]]) -> None:
    """Run steps, `limit` at a time. The first failure cancels the others, and is raised."""
    waiting = iter(steps)

    async def run_in_turn() -> None:
        for step in waiting:
            await step()

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(limit):
                group.create_task(run_in_turn())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
