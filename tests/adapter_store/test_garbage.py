"""Deleted bytes go, and no others. Time passes by moving deadlines back."""

import asyncio
import hashlib

import pytest

from adapter_store import garbage as garbage_module
from adapter_store.blobs import Blobs, tenant_area
from adapter_store.garbage import GRACE_S, LEASE_S, Garbage
from adapter_store.tenants import Tenants
from adapter_store.versions import Versions
from adapter_store.warmth import Warmth
from lorafleet.errors import QuotaExceededError, UnavailableError
from tests.catalog import ACTOR, add_tenant, staged


class World:
    def __init__(self, store, folder):
        self.store, self.folder = store, folder
        self.garbage, self.blobs = Garbage(store), Blobs(str(folder / "blobs"))

    async def stage(self, *texts):
        sizes = {hashlib.sha256(text.encode()).hexdigest(): len(text) for text in texts}
        await self.garbage.reserve("t", sizes)
        for text in texts:
            (self.folder / "file").write_text(text)
            await self.blobs.put(tenant_area("t"), self.folder / "file")
        return staged(next(iter(sizes)), sizes)

    async def push(self, name, *texts):
        return await Versions(self.store).add(name, await self.stage(*texts), ACTOR)

    async def delete(self, name):
        await Versions(self.store).delete_adapter("t", name, ACTOR)

    async def left_after(self, seconds):
        for deadlines in ("lorafleet:garbage", "lorafleet:collecting"):
            for blob in await self.store.zrange(deadlines, 0, -1):
                await self.store.zincrby(deadlines, -seconds, blob)
        await self.garbage.renew()
        await Garbage(self.store).collect(self.blobs)
        return {file.read_text() for file in (self.folder / "blobs").glob("tenants/t/*")}

    async def stored_bytes(self):
        return (await Tenants(self.store).holdings(["t"]))[0].stored_bytes


@pytest.fixture
async def world(store, tmp_path):
    await add_tenant(store, "t", quotas={"stored_bytes": 20})
    return World(store, tmp_path)


async def test_a_blob_goes_with_the_last_version_that_names_it(world):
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
    await Warmth(world.store).note_uses("pool", {content: 1})
    mix = content.model_copy(update={"digest": "derived", "mix": ((content.digest, 0.5),)})
    with world.garbage.holding("t", mix.parts):
        await world.delete("a")
        assert await world.left_after(99) == {"aaa"}
        assert await world.garbage.collected([content, mix]) == []
        assert await Warmth(world.store).hottest("pool") == [content]
    assert await world.left_after(GRACE_S) == set()
    assert await world.garbage.collected([content, mix]) == [content, mix]
    assert await Warmth(world.store).hottest("pool") == []


async def test_bytes_that_are_pushed_again_after_a_deletion_stay(world):
    await world.push("a", "aaa")
    await world.delete("a")
    await world.push("a", "aaa")
    assert await world.left_after(999) == {"aaa"}


async def test_a_push_that_lost_its_blobs_is_not_acknowledged(world):
    stalled = await world.stage("aaa")
    assert await world.left_after(GRACE_S) == set()
    with pytest.raises(UnavailableError, match="Push it again"):
        await Versions(world.store).add("a", stalled, ACTOR)


async def test_a_push_waits_for_a_deletion_that_is_under_way(world, monkeypatch):
    async def slow_delete(*arguments):
        begun.set()
        await may_end.wait()
        await delete(*arguments)

    begun, may_end, delete = asyncio.Event(), asyncio.Event(), world.blobs.delete
    monkeypatch.setattr(world.blobs, "delete", slow_delete)
    monkeypatch.setattr(garbage_module, "PERIOD_S", 0.01)
    await world.stage("aaa")
    collecting = asyncio.create_task(world.left_after(GRACE_S))
    await begun.wait()
    pushing = asyncio.create_task(world.push("a", "aaa"))
    assert not (await asyncio.wait([pushing], timeout=0.1))[0]
    may_end.set()
    await asyncio.gather(collecting, pushing)
    assert await world.left_after(999) == {"aaa"}


async def test_a_deletion_that_failed_is_tried_again(world, monkeypatch):
    await world.stage("aaa")
    with monkeypatch.context() as patch:
        patch.delattr(Blobs, "delete")
        with pytest.raises(AttributeError):
            await world.left_after(GRACE_S)
    assert await world.left_after(LEASE_S) == set()


async def test_the_quota_of_bytes_counts_a_shared_blob_once(world):
    await world.push("a", "a" * 5, "c" * 10)
    await world.push("b", "b" * 5, "c" * 10)
    with pytest.raises(QuotaExceededError, match="stores 20 bytes, and 1 more") as refusal:
        await world.push("b", "d", "c" * 10)
    assert refusal.value.quota == "stored_bytes"
    assert (await world.push("b", "b" * 5, "c" * 10)).number == 1
    assert await world.left_after(LEASE_S) == {"a" * 5, "b" * 5, "c" * 10}
