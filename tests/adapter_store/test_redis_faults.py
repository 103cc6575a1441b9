import asyncio

import pytest
import redis

from adapter_store.database import reachable, transaction
from lorafleet.errors import UnavailableError


async def increment(pipe):
    count = int(await pipe.get("count") or 0)
    pipe.multi()
    pipe.set("count", count + 1)


async def test_a_transaction_is_tried_again_after_a_conflict(store):
    await asyncio.gather(*(transaction(store, increment, "count") for _ in range(10)))
    assert await store.get("count") == "10"


async def test_a_transaction_whose_reply_is_lost_is_not_made_twice(store, monkeypatch):
    parse, losses = redis.asyncio.client.Pipeline.parse_response, [redis.ConnectionError()]

    async def lose_a_reply(*args, **options):
        reply = await parse(*args, **options)
        if isinstance(reply, list) and losses:  # EXEC's
            raise losses.pop()
        return reply

    monkeypatch.setattr(redis.asyncio.client.Pipeline, "parse_response", lose_a_reply)
    with pytest.raises(UnavailableError, match="whether it was made"), reachable():
        await transaction(store, increment, "count")
    assert await store.get("count") == "1"


async def test_a_full_redis_says_so(store):
    await store.config_set("maxmemory", 1)
    try:
        with pytest.raises(UnavailableError, match="memory is full"), reachable():
            await transaction(store, increment, "count")
    finally:
        await store.config_set("maxmemory", 0)
