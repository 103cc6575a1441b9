"""A replica's own disk: when it is full, and what it must not keep."""

import asyncio
import logging
from types import SimpleNamespace

import pytest

from lorafleet.errors import UnavailableError
from lorafleet_deployments.replica import prefetch
from lorafleet_deployments.replica.adapter_cache import AdapterCache, claim_cache_folder
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.blobs.store import BlobStore, tenant_area
from lorafleet_store.fleet.load import ReplicaLimits
from lorafleet_store.records import Content
from tests.disk import ROOM_BYTES, SmallDisk, full_disk


class IdleEngine:
    limits = ReplicaLimits(2, requests=9, kv_tokens=9)

    async def prepare(self, digest, file):
        return file

    async def unload(self, digest):
        pass


async def stored(blobs, tmp_path, size):
    (tmp_path / "file").write_bytes(bytes(size))
    digest = await blobs.put(tenant_area("t"), tmp_path / "file")
    return Content(tenant="t", base="b", digest=digest, size_bytes=size, rank=1)


async def test_a_full_cache_fails_only_what_does_not_fit(tmp_path):
    blobs = BlobStore(str(tmp_path / "blobs"))
    small, large = [await stored(blobs, tmp_path, size) for size in (1, 2 * ROOM_BYTES)]
    with claim_cache_folder(tmp_path / "cache") as folder:
        sizes = {"host_bytes": None, "disk_bytes": 3 * ROOM_BYTES}
        cache = AdapterCache(IdleEngine(), blobs, folder, **sizes, on_change=list)
        with full_disk():
            with pytest.raises(UnavailableError, match="no room on disk"):
                await cache.warm(large)
            await cache.warm(small)
        assert [each.name for each in folder.iterdir()] == [small.digest]
        await cache.warm(large)


async def test_a_cache_evicts_to_stay_above_the_floor_and_refuses_if_it_cannot(tmp_path):
    blobs = BlobStore(str(tmp_path / "blobs"))
    *small, large = [await stored(blobs, tmp_path, size) for size in (301, 302, 303, 801)]
    with (
        claim_cache_folder(tmp_path / "cache") as folder,
        (disk := SmallDisk(folder, 1000)).mounted(),
    ):
        sizes = {"host_bytes": None, "disk_bytes": 1 << 30}
        cache = AdapterCache(IdleEngine(), blobs, folder, **sizes, on_change=list)
        for content in small:
            await cache.warm(content)
        with pytest.raises(UnavailableError, match=r"no room on disk .* is kept"):
            await cache.warm(large)
        assert len(cache.placement()) == 1  # two would leave pushes less than the floor
        assert cache.is_warm(small[-1].digest)
        assert min(disk.free(), disk.least_free) >= 200


@pytest.mark.parametrize("host_bytes", [4000, None])
async def test_a_cache_at_the_floor_takes_many_at_once_and_leaves_room(tmp_path, host_bytes):
    blobs = BlobStore(str(tmp_path / "blobs"))
    contents = [await stored(blobs, tmp_path, size) for size in range(1000, 1045)]
    with (
        claim_cache_folder(tmp_path / "cache") as folder,
        (disk := SmallDisk(folder, 25_000)).mounted(),
    ):
        sizes = {"host_bytes": host_bytes, "disk_bytes": 1 << 30}
        cache = AdapterCache(IdleEngine(), blobs, folder, **sizes, on_change=list)
        for start in range(0, len(contents), 3):
            await asyncio.gather(*map(cache.warm, contents[start : start + 3]))
        assert len(cache.placement()) > 6
        assert disk.least_free >= 10_000


def test_every_killed_replicas_folder_is_cleared(tmp_path):
    with claim_cache_folder(tmp_path) as live:
        (live / "in-use").touch()
        (tmp_path / "7/left").mkdir(parents=True)
        (tmp_path / "7.lock").touch()
        with claim_cache_folder(tmp_path):
            assert list(tmp_path.glob("*/*")) == [live / "in-use"]


async def test_dropping_deleted_adapters_outlives_an_error(store, monkeypatch, caplog):
    async def remove(digest):
        if not caplog.records:
            raise OSError("cannot remove it")
        removed.set_result(digest)
        return True

    monkeypatch.setattr(prefetch, "PERIOD_S", 0)
    caplog.set_level(logging.ERROR)
    await store.set("lorafleet:collected", 1)
    removed = asyncio.get_running_loop().create_future()
    content = Content(tenant="t", base="b", digest="gone", size_bytes=1, rank=1)
    cache = SimpleNamespace(contents={"gone": content}, remove=remove)
    task = asyncio.create_task(prefetch.drop_deleted_forever(cache, BlobLeases(store)))
    await asyncio.wait([task, removed], return_when=asyncio.FIRST_COMPLETED)
    task.cancel()
    assert removed.result() == "gone"


def test_replicas_on_one_disk_get_separate_folders_and_clear_leftovers(tmp_path):
    (tmp_path / "0/left-by-a-killed-replica").mkdir(parents=True)
    with claim_cache_folder(tmp_path) as first, claim_cache_folder(tmp_path) as second:
        assert first != second
        assert list(first.iterdir()) == []
