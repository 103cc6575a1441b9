import asyncio
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import redis

from lorafleet.errors import ConfigurationError, UnavailableError
from lorafleet_cluster.local.redis_server import find_redis, running_redis
from lorafleet_store import database
from lorafleet_store.audit import AuditLog
from lorafleet_store.database import transaction, translate_redis_errors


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
    with pytest.raises(UnavailableError, match="whether it was made"), translate_redis_errors():
        await transaction(store, increment, "count")
    assert await store.get("count") == "1"


async def test_a_url_cannot_have_a_change_sent_twice(store, redis_url, monkeypatch):
    parse = redis.asyncio.Redis.parse_response

    async def lose_the_reply(*args, **options):
        await parse(*args, **options)
        raise redis.TimeoutError

    async with await database.connect(f"{redis_url}?retry_on_timeout=yes") as other:
        monkeypatch.setattr(redis.asyncio.Redis, "parse_response", lose_the_reply)
        with pytest.raises(redis.TimeoutError):
            await other.incr("count")
    monkeypatch.undo()
    assert await store.get("count") == "1"


async def test_a_url_cannot_change_the_shape_of_replies(store, redis_url):
    async with await database.connect(f"{redis_url}?protocol=3") as other:
        await AuditLog(other).record("t", "actor", "action", "target")
        (event,), _ = await AuditLog(other).follow("0", wait_s=1)
    assert event.target == "target"


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("maxmemory", "memory is full"), ("min-replicas-to-write", "too few of its replicas")],
)
async def test_a_redis_that_takes_no_changes_says_why(store, setting, cause):
    await store.config_set(setting, 1)
    try:
        for change in (transaction(store, increment, "count"), store.incr("count")):
            with pytest.raises(UnavailableError, match=cause), translate_redis_errors():
                await change
    finally:
        await store.config_set(setting, 0)


async def test_a_busy_redis_says_so_to_a_pipeline(store):
    async with store.pipeline(transaction=False) as pipe:
        pipe.eval("return redis.error_reply('BUSY Redis is busy running a script.')", 0)
        with (
            pytest.raises(UnavailableError, match="busy with a long script"),
            translate_redis_errors(),
        ):
            await pipe.execute()


async def test_a_redis_that_is_loading_says_so(store):
    with pytest.raises(UnavailableError, match="still loading"), translate_redis_errors():
        await store.eval("return redis.error_reply('LOADING Redis is loading the dataset')", 0)


async def test_a_fault_of_our_own_is_not_blamed_on_redis(store):
    async with store.pipeline() as pipe:
        with pytest.raises(redis.ResponseError, match="WRONGTYPE"), translate_redis_errors():
            await pipe.set("MISCONF", 1).hget("MISCONF", "BUSY").execute()


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [lambda store: store.incr("count"), lambda store: transaction(store, increment, "count")],
    ids=["a command", "a transaction"],
)
async def test_changes_follow_a_failover(store, redis_url, change):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        stack.enter_context(running_redis(find_redis(), folder, folder / "old"))
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        (address := folder / "primary").symlink_to(folder / "old")
        async with await database.connect(f"unix://{address}") as fleet:
            await fleet.replicaof(*silent.getsockname())
            (folder / "new").symlink_to(redis_url.removeprefix("unix://"))
            (folder / "new").replace(address)
            with (
                pytest.raises(UnavailableError, match="read-only replica"),
                translate_redis_errors(),
            ):
                await change(fleet)
            await change(fleet)
    assert await store.get("count") == "1"


@pytest.mark.parametrize(("found", "remedy"), [(99, "Upgrade"), (1, "push the adapters again")])
async def test_another_format_is_refused_and_left_alone(store, redis_url, found, remedy):
    await store.delete("lorafleet:fleet")
    await store.hset("lorafleet:fleet", "format_version", found)
    with pytest.raises(ConfigurationError, match=f"format {found}.*{remedy}"):
        await database.connect(redis_url)
    assert await store.keys() == ["lorafleet:fleet"]
    assert await store.hgetall("lorafleet:fleet") == {"format_version": str(found)}


async def test_an_absent_redis_is_unavailable(tmp_path):
    with pytest.raises(UnavailableError):
        await database.connect(f"unix://{tmp_path}/none")
