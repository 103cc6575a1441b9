"""Nothing is deleted on the word of a Redis that may not know what is needed."""

import json

import pytest

from lorafleet.errors import ConfigurationError
from lorafleet_store import database
from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.ownership import OwnershipError
from tests.catalog import add_tenant
from tests.stored import World


@pytest.fixture
async def world(store, tmp_path):
    world = await World.new(store, tmp_path)
    await world.push("live", "live")
    return world


async def copy_of(store):
    return {name: await store.dump(name) for name in await store.keys()}


async def go_back_to(store, copy):
    await store.flushall()
    for name, value in copy.items():
        await store.restore(name, 0, value)


async def assert_paused(world, cause):
    before, marker = world.left(), await world.blobs.read("fleet")
    with pytest.raises(OwnershipError, match=f"{cause}.*lorafleet blobs --resume"):
        await world.left_after(999)
    assert (world.left(), await world.blobs.read("fleet")) == (before, marker)


async def test_a_redis_that_comes_back_empty(world, store, redis_url):
    await store.flushall()
    await world.stage("live")  # a push of the same bytes, which fails
    await assert_paused(world, "lost the catalog")
    await (await database.connect(redis_url)).aclose()  # a process restarts
    await assert_paused(world, "belongs to the fleet")


async def test_a_store_with_blobs_and_no_marker_is_not_claimed(world):
    await world.stage("unnamed")
    (world.root / "fleet").write_text("{ damaged")
    await assert_paused(world, "does not say which fleet's")
    await ownership.take_ownership(world.store, world.blobs)
    assert await world.left_after(999) == {"live"}


async def test_an_older_copy_of_redis(world, store):
    await world.push("a", "aaa", "shared")
    pushing = await world.stage("bbb")
    older = await copy_of(store)  # it lists bbb as garbage, and counts shared once
    await world.push("b", "bbb", "shared")
    everything = await world.left_after(999)
    newer = await copy_of(store)

    await go_back_to(store, older)
    await world.delete("a")
    for number in range(5):  # it overtakes the newer copy
        await add_tenant(store, f"later-{number}")
    await assert_paused(world, "older copy")
    assert world.file_of(pushing.content.digest).exists()

    await go_back_to(store, newer)
    assert await world.left_after(999) == everything


async def test_resuming_stops_every_other_copy(world, store):
    other = await copy_of(store)
    await ownership.take_ownership(store, world.blobs)
    await world.delete("live")
    assert await world.left_after(999) == set()
    await go_back_to(store, other)
    await assert_paused(world, "belongs to the fleet")


@pytest.mark.parametrize("lost", ["lorafleet:fleet", "lorafleet:audit"])
async def test_redis_is_replaced_just_after_the_marker_is_confirmed(world, monkeypatch, lost):
    async def confirm_and_lose(*arguments):
        marker = await confirm(*arguments)
        await world.store.delete(lost)
        return marker

    confirm = ownership.confirm_ownership
    monkeypatch.setattr(ownership, "confirm_ownership", confirm_and_lose)
    await world.stage("unnamed")
    assert await world.left_after(999) == {"live", "unnamed"}


async def test_a_store_that_takes_no_writes_can_still_be_emptied(world):
    (world.root / "partial").rmdir()
    (world.root / "partial").touch()
    await world.delete("live")
    assert await world.left_after(999) == set()


async def test_a_store_in_a_newer_format_is_left_alone(world):
    await world.stage("unnamed")
    (world.root / "fleet").write_text(newer := json.dumps({"format_version": 99}))
    for call in (world.left_after(999), ownership.take_ownership(world.store, world.blobs)):
        with pytest.raises(ConfigurationError, match="blob store is in format 99"):
            await call
    assert (world.left(), (world.root / "fleet").read_text()) == ({"live", "unnamed"}, newer)
