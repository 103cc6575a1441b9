import asyncio
from contextlib import aclosing
from functools import partial

import pytest

from lorafleet_deployments.runtime.streams import CancelScope, interleaved, read_ahead, run_together


async def test_the_stream_ends_before_its_reader_and_its_error_comes_last():
    ended = asyncio.Event()

    async def stream():
        for number in range(3):
            yield number
        ended.set()
        raise KeyError

    items = read_ahead(stream())
    assert await anext(items) == 0
    await ended.wait()
    assert [await anext(items), await anext(items)] == [1, 2]
    with pytest.raises(KeyError):
        await anext(items)


async def test_a_heartbeat_stream_beats_until_it_is_closed():
    cleaned = []

    async def stream():
        try:
            yield await asyncio.Future()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    items = read_ahead(stream(), heartbeat_s=0.001)
    assert [await anext(items), await anext(items)] == [None, None]
    await items.aclose()
    assert cleaned


class Source:
    def __init__(self, length, error=None):
        self.made, self.closed = 0, asyncio.Event()
        self.stream = self._items(length, error)

    async def _items(self, length, error):
        try:
            for item in range(length):
                self.made += 1
                yield self, item
            if error:
                raise error
        finally:
            await asyncio.to_thread(int)  # a clean-up that waits
            self.closed.set()


def of(sources):
    return aclosing(interleaved([source.stream for source in sources]))


async def test_each_stream_keeps_its_order_and_never_runs_ahead():
    sources = [Source(length) for length in (0, 3, 50)]
    read = {source: [] for source in sources}
    async with of(sources) as items:
        async for source, item in items:
            read[source].append(item)
            await asyncio.to_thread(int)  # a slow reader
            assert all(each.made <= len(read[each]) + 1 for each in sources)
    assert list(read.values()) == [list(range(length)) for length in (0, 3, 50)]


async def test_leaving_ends_them_all():
    sources = [Source(99), Source(99)]
    async with of(sources) as items:
        await anext(items)
    assert all(source.closed.is_set() for source in sources)


async def test_a_failure_ends_the_others_while_nobody_reads():
    failing, other = Source(1, KeyError()), Source(99)
    async with of([failing, other]) as items:
        await anext(items)
        await other.closed.wait()
        with pytest.raises(KeyError):
            _ = [item async for item in items]


async def test_a_cancelled_scope_ends_quietly_and_its_clean_up_may_wait():
    steps = []
    async with CancelScope() as scope:
        asyncio.get_running_loop().call_soon(scope.cancel)
        try:
            await asyncio.Future()
        finally:
            scope.cancel()
            await asyncio.sleep(0.001)
            steps.append("cleaned up")
    assert (steps, asyncio.current_task().cancelling()) == (["cleaned up"], 0)


async def test_a_scope_lets_out_other_timeouts():
    with pytest.raises(TimeoutError):
        async with CancelScope(), asyncio.timeout(0):
            await asyncio.Future()


async def test_a_scope_lets_out_a_cancellation_of_its_whole_task():
    async def cancelled_both_ways():
        async with CancelScope() as scope:
            scope.cancel()
            asyncio.current_task().cancel()
            await asyncio.Future()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(cancelled_both_ways())


async def test_steps_run_a_few_at_a_time_until_one_fails():
    async def step(number):
        begun.append(number)
        await asyncio.sleep(0)
        if number == 3:
            raise KeyError(number)
        if number != 1:
            await asyncio.Future()

    begun = []
    with pytest.raises(KeyError):
        await run_together(3, (partial(step, number) for number in range(9)))
    assert begun == [0, 1, 2, 3]
