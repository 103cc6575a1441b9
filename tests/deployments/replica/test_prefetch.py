import asyncio

import pytest

from lorafleet_deployments.config import Pool
from lorafleet_deployments.replica.prefetch import Prefetcher
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.fleet.warm_adapters import KeepWarmRule, WarmAdapters
from tests.deployments.replica.conftest import SIZE


@pytest.fixture(autouse=True)
async def not_deleted(store, adapters):
    await BlobLeases(store).reserve("t", [content.digest for content in adapters])


@pytest.fixture
def prefetcher(cache, store):
    return Prefetcher(cache, WarmAdapters(store), Pool(name="p", host_cache=4 * SIZE))


async def test_a_new_replica_fetches_what_its_pool_has_used_most(cache, prefetcher, adapters):
    prefetcher.uses.update({content: count for count, content in enumerate(adapters, 1)})
    await prefetcher.publish_uses()
    await prefetcher.prefetch_hottest("another base")
    assert cache.placement() == {}
    await prefetcher.prefetch_hottest("b")
    assert cache.placement() == {content.digest: "host" for content in adapters[-2:]}


async def test_old_popularity_fades(store, adapters):
    warm_adapters = WarmAdapters(store)
    await warm_adapters.record_uses("p", {adapters[0]: 50_000})
    await warm_adapters.record_uses("p", {adapters[1]: 20_000})
    assert await warm_adapters.hottest("p") == [adapters[1], adapters[0]]


async def test_a_kept_adapter_outlasts_busier_ones(cache, prefetcher, adapters, tmp_path):
    lost, kept, *others = adapters
    next((tmp_path / "blobs").rglob(lost.digest)).unlink()
    prefetcher.set_kept(adapters)  # only two fit in half of the cache
    keeping = asyncio.create_task(prefetcher.keep_warm_forever())
    async with asyncio.timeout(30):
        while not cache.is_warm(kept.digest):  # noqa: ASYNC110
            await asyncio.sleep(0.001)
    keeping.cancel()
    assert cache.placement() == {kept.digest: "host"}
    for content in others * 3:
        async with cache.hold(content):
            assert cache.is_warm(kept.digest)


async def test_forgetting_a_name_leaves_other_tenants_and_names(store):
    warm_adapters = WarmAdapters(store)
    staying = [KeepWarmRule("a", "xy", 1), KeepWarmRule("b", "x", 2)]
    for kept in [KeepWarmRule("a", "x", 1), KeepWarmRule("a", "x@2", 1), *staying]:
        await warm_adapters.keep(kept)
    await warm_adapters.forget("a", "x")
    assert await warm_adapters.kept() == staying
