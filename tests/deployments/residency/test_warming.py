import asyncio

import pytest

from lorafleet_deployments.residency.warming import Warming
from lorafleet_deployments.settings import Pool
from lorafleet_store.garbage import Garbage
from lorafleet_store.warmth import Kept, Warmth
from tests.deployments.residency.conftest import SIZE


@pytest.fixture(autouse=True)
async def not_deleted(store, adapters):
    await Garbage(store).reserve("t", [content.digest for content in adapters])


@pytest.fixture
def warming(residency, store):
    return Warming(residency, Warmth(store), Pool(name="p", host_cache=4 * SIZE))


async def test_a_new_replica_fetches_what_its_pool_has_used_most(residency, warming, adapters):
    warming.uses.update({content: count for count, content in enumerate(adapters, 1)})
    await warming.share_uses()
    await warming.fetch_hottest("another base")
    assert residency.tiers() == {}
    await warming.fetch_hottest("b")
    assert residency.tiers() == {content.digest: "host" for content in adapters[-2:]}


async def test_old_popularity_fades(store, adapters):
    warmth = Warmth(store)
    await warmth.note_uses("p", {adapters[0]: 50_000})
    await warmth.note_uses("p", {adapters[1]: 20_000})
    assert await warmth.hottest("p") == [adapters[1], adapters[0]]


async def test_a_kept_adapter_outlasts_busier_ones(residency, warming, adapters, tmp_path):
    lost, kept, *others = adapters
    next((tmp_path / "blobs").rglob(lost.digest)).unlink()
    warming.keep(adapters)  # only two fit in half of the cache
    keeping = asyncio.create_task(warming.keep_warm())
    async with asyncio.timeout(30):
        while not residency.is_warm(kept.digest):  # noqa: ASYNC110
            await asyncio.sleep(0.001)
    keeping.cancel()
    assert residency.tiers() == {kept.digest: "host"}
    for content in others * 3:
        async with residency.hold(content):
            assert residency.is_warm(kept.digest)


async def test_forgetting_a_name_leaves_other_tenants_and_names(store):
    warmth = Warmth(store)
    staying = [Kept("a", "xy", 1), Kept("b", "x", 2)]
    for kept in [Kept("a", "x", 1), Kept("a", "x@2", 1), *staying]:
        await warmth.keep(kept)
    await warmth.forget("a", "x")
    assert await warmth.kept() == staying
