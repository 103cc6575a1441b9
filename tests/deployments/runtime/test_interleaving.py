import asyncio
from contextlib import aclosing

import pytest

from lorafleet_deployments.runtime.streams import interleaved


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
