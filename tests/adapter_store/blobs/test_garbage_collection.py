"""Deleted bytes go, and no others. Time passes by moving deadlines back."""

import asyncio

import pytest

from lorafleet.errors import QuotaExceededError, UnavailableError
from lorafleet_store.blobs import garbage_collection
from lorafleet_store.blobs.garbage_collection import GRACE_S, LEASE_S, BlobLeases
from lorafleet_store.blobs.store import new_upload_area
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.fleet.warm_adapters import WarmAdapters
from tests.catalog import ACTOR, add_tenant
from tests.stored import World


@pytest.fixture
async def world(store, tmp_path):
    await add_tenant(store, "t", quotas={"stored_bytes": 20})
    return await World.new(store, tmp_path)


async def test_a_blob_goes_with_the_last_version_that_refers_to_it(world):
    await world.push("a", "aaa", "config")
    await world.push("b", "bbb", "config")
    assert (await world.left_after(LEASE_S), await world.stored_bytes()) == (
        {"aaa", "bbb", "config"},
        12,
    )
    await world.delete("a")
    assert await world.left_after(GRACE_S / 2) == {"aaa", "bbb", "config"}
    assert (await world.left_after(GRACE_S), await world.stored_bytes()) == ({"bbb", "config"}, 9)
    await world.delete("b")
    assert (await world.left_after(GRACE_S), await world.stored_bytes()) == (set(), 0)


async def test_a_running_request_keeps_a_deleted_blob(world):
    content = (await world.push("a", "aaa", "config")).content
    await WarmAdapters(world.store).record_uses("pool", {content: 1})
    mix = content.model_copy(update={"digest": "derived", "mix": ((content.digest, 0.5),)})
    with world.blob_leases.lease("t", mix.parts):
        await world.delete("a")
        assert await world.left_after(99) == {"aaa"}
        assert await world.blob_leases.collected([content, mix]) == []
        assert await WarmAdapters(world.store).hottest("pool") == [content]
    assert await world.left_after(GRACE_S) == set()
    assert await world.blob_leases.collected([content, mix]) == [content, mix]
    assert await WarmAdapters(world.store).hottest("pool") == []


async def test_bytes_that_are_pushed_again_after_a_deletion_stay(world):
    await world.push("a", "aaa")
    await world.delete("a")
    await world.push("a", "aaa")
    assert await world.left_after(999) == {"aaa"}


async def test_a_push_that_lost_its_blobs_is_not_acknowledged(world):
    stalled = await world.stage("aaa")
    assert await world.left_after(GRACE_S) == set()
    with pytest.raises(UnavailableError, match="Send them again"):
        await Versions(world.store).add("a", stalled, ACTOR)


async def test_a_push_waits_for_a_deletion_that_is_under_way(world, monkeypatch):
    async def slow_delete(*arguments):
        begun.set()
        await may_end.wait()
        await delete(*arguments)

    begun, may_end, delete = asyncio.Event(), asyncio.Event(), world.blobs.delete
    monkeypatch.setattr(world.blobs, "delete", slow_delete)
    monkeypatch.setattr(garbage_collection, "PERIOD_S", 0.01)
    await world.stage("aaa")
    collecting = asyncio.create_task(world.left_after(GRACE_S))
    await begun.wait()
    pushing = asyncio.create_task(world.push("a", "aaa"))
    assert not (await asyncio.wait([pushing], timeout=0.1))[0]
    may_end.set()
    await asyncio.gather(collecting, pushing)
    assert await world.left_after(999) == {"aaa"}


async def test_a_blob_that_cannot_be_deleted_holds_up_no_other_and_is_tried_again(world):
    stuck = world.file_of(min((await world.stage("aaa", "bbb", "ccc")).blobs))
    stuck.unlink()
    stuck.mkdir()
    assert await world.left_after(GRACE_S) == set()
    assert stuck.exists()
    stuck.rmdir()
    stuck.write_text("stuck")
    assert await world.left_after(LEASE_S + GRACE_S) == set()


async def test_a_deletion_that_was_abandoned_yields_to_a_push(world):
    (digest,) = (await world.stage("aaa")).blobs
    await world.store.zadd("lorafleet:collecting", {f"t/{digest}": 1})
    await world.push("a", "aaa")
    await world.store.zadd("lorafleet:collecting", {f"t/{digest}": 1})
    assert await world.left_after(999) == {"aaa"}


async def test_uploads_go_once_nobody_leases_them(world):
    async def left():
        await world.collector.find_leftovers()
        await world.left_after(GRACE_S)
        return {f"uploads/{each.name}" for each in world.root.glob("uploads/*")}

    held, abandoned = new_upload_area(), new_upload_area()
    with world.blob_leases.lease_upload(held):
        for area in (held, abandoned):
            await world.put(area, "aaa")
            await world.put(area, "bbb")
        await world.collector.find_leftovers()
        assert await world.collector.collect() == 0
        assert await left() == {held}
    assert await left() == set()


async def test_holders_get_a_whole_grace_once_redis_is_back(world):
    content = (await world.push("a", "aaa")).content
    with world.blob_leases.lease("t", content.parts):
        await world.delete("a")
        await world.pass_time(GRACE_S)
        assert 0 < await world.store.ttl("lorafleet:renewing") < GRACE_S
        await world.store.delete("lorafleet:renewing")  # as it expires in an outage
        assert await world.collector.collect() == 0
        await BlobLeases(world.store).renew()  # another process is back first
        assert await world.collector.collect() == 0
        assert await world.left_after(GRACE_S) == {"aaa"}
    assert await world.left_after(GRACE_S) == set()


async def test_replicas_drop_nothing_because_redis_is_empty(world):
    content = (await world.push("a", "aaa")).content
    await world.store.flushall()
    assert await world.blob_leases.collected([content]) == []


async def test_the_quota_of_bytes_counts_a_shared_blob_once(world):
    await world.push("a", "a" * 5, "c" * 10)
    await world.push("b", "b" * 5, "c" * 10)
    with pytest.raises(QuotaExceededError, match="stores 20 bytes, and 1 more") as refusal:
        await world.push("b", "d", "c" * 10)
    assert refusal.value.quota == "stored_bytes"
    assert (await world.push("b", "b" * 5, "c" * 10)).number == 1
    assert await world.left_after(LEASE_S) == {"a" * 5, "b" * 5, "c" * 10}
