import asyncio

import pytest

from lorafleet_deployments.runtime.streams import read_ahead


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


async def test_a_quiet_stream_beats_until_it_is_closed():
    cleaned = []

    async def stream():
        try:
            yield await asyncio.Future()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    items = read_ahead(stream(), quiet_s=0.001)
    assert [await anext(items), await anext(items)] == [None, None]
    await items.aclose()
    assert cleaned
