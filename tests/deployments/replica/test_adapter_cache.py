import asyncio
from dataclasses import replace

import pytest

from lorafleet.errors import AdapterRefusedError, CorruptDataError, UnavailableError
from lorafleet_deployments.runtime.tracing import StageTimer
from tests.deployments.replica.conftest import SIZE
from tests.fleet import wait_until


async def use(cache, engine, content):
    async with cache.hold(content) as tier:
        engine.in_use.append(content.digest)
        try:
            assert content.digest in engine.slots
            await asyncio.sleep(0)
        finally:
            engine.in_use.remove(content.digest)
        return tier


async def test_adapters_sink_through_the_tiers(cache, engine, adapters, tmp_path):
    for content in adapters[:5]:
        await use(cache, engine, content)
    tiers = cache.placement()
    assert [tiers.get(c.digest) for c in adapters[:5]] == [None, "disk", "host", "slot", "slot"]
    assert {folder.name for folder in (tmp_path / "cache/0").iterdir()} == set(tiers)
    found = [await use(cache, engine, content) for content in adapters[4::-1]]
    assert found == ["slot", "slot", "host", "disk", "store"]


async def test_an_adapter_that_is_larger_than_a_slot_takes_several(cache, engine, adapters):
    engine.limits = replace(engine.limits, slot_bytes=SIZE - 1)
    for content in adapters[:2]:
        await use(cache, engine, content)
    assert [cache.placement()[content.digest] for content in adapters[:2]] == ["host", "slot"]
    with pytest.raises(AdapterRefusedError, match="room for 198 bytes"):
        await cache.fixed_to(adapters[:2]).__aenter__()
    engine.limits = replace(engine.limits, slot_bytes=SIZE // 3)
    with pytest.raises(AdapterRefusedError, match="room for 66 bytes"):
        await use(cache, engine, adapters[2])


async def test_one_load_however_many_ask(cache, engine, adapters):
    await asyncio.gather(*(use(cache, engine, adapters[0]) for _ in range(100)))
    counters = cache.counters()
    assert [counters[f"{tier}_loads"] for tier in ("disk", "host", "slot")] == [1, 1, 1]


async def test_cancelling_the_first_asker_does_not_fail_the_rest(cache, engine, adapters):
    engine.may_load.clear()
    first, second = (asyncio.create_task(use(cache, engine, adapters[0])) for _ in range(2))
    await engine.loading.wait()
    first.cancel()
    engine.may_load.set()
    assert await second == "store"
    with pytest.raises(asyncio.CancelledError):
        await first


async def test_a_failed_load_frees_its_slot_and_is_tried_again(cache, engine, adapters):
    engine.failing.add(adapters[0].digest)
    with pytest.raises(RuntimeError):
        await use(cache, engine, adapters[0])
    assert cache.tiers["slot"].allocator.used == 0
    engine.failing.clear()
    assert await use(cache, engine, adapters[0]) == "host"


async def test_a_failed_fetch_costs_nobody_a_slot(cache, engine, adapters, tmp_path):
    for content in adapters[:2]:
        await use(cache, engine, content)
    (tmp_path / "blobs/tenants/t" / adapters[2].digest).write_bytes(b"damaged")
    with pytest.raises(CorruptDataError, match="Push the adapter again"):
        await use(cache, engine, adapters[2])
    assert cache.placement() == {content.digest: "slot" for content in adapters[:2]}
    assert len(list((tmp_path / "cache/0").iterdir())) == 2


async def test_a_fixed_set_is_loaded_once_and_nothing_else_is(cache, engine, adapters):
    async with cache.fixed_to(adapters[:1]):
        assert await use(cache, engine, adapters[0]) == "slot"
        with pytest.raises(UnavailableError, match="fixed set"):
            await use(cache, engine, adapters[1])
        assert list(engine.slots) == [adapters[0].digest]


async def test_warming_if_free_takes_nobodys_slot(cache, engine, adapters):
    """The two in slots are worth least, so an ordinary warming would evict one of them."""
    hot, first, second, new, large = adapters[:5]
    for content in [hot] * 9:
        await cache.warm(content)
    for content in (first, second):
        await use(cache, engine, content)
    await cache.warm_if_free(new)
    assert [cache.placement()[c.digest] for c in adapters[:4]] == ["disk", "slot", "slot", "host"]

    await cache.warm_if_free(large.model_copy(update={"size_bytes": 2 * SIZE}))
    assert cache.placement() == {first.digest: "slot", second.digest: "slot", large.digest: "disk"}


async def test_a_deleted_adapter_leaves_once_it_is_idle(cache, engine, adapters, tmp_path):
    async with cache.fixed_to(adapters[:2]):
        async with cache.hold(adapters[0]):
            assert not await cache.remove(adapters[0].digest)
        assert await cache.remove(adapters[0].digest)
        left = [adapters[1].digest]
        assert list(engine.slots) == list(cache.placement()) == list(cache.contents) == left
        assert [folder.name for folder in (tmp_path / "cache/0").iterdir()] == left


async def test_each_wait_is_counted_in_its_own_stage(cache, engine, adapters):
    class Stages(StageTimer):
        def end(self, stage):
            stages.append(stage)

    async def hold():
        async with cache.hold(adapters[2], Stages()):
            pass

    stages = []
    async with cache.hold(adapters[0]), cache.hold(adapters[1]):
        engine.loading.clear()
        engine.may_load.clear()
        holding = asyncio.create_task(hold())
        await asyncio.to_thread(wait_until, lambda: cache.tiers["slot"].allocator.waiting)
        assert stages == ["slot_wait", "fetch", "slot_wait", "load"]
    await engine.loading.wait()
    assert stages[4:] == ["slot_wait"]
    engine.may_load.set()
    await holding
    assert stages[5:] == ["load"]


async def test_a_request_that_leaves_does_not_wait_for_a_load_that_has_not_begun(
    cache, engine, adapters
):
    engine.may_load.clear()
    first, second = (asyncio.create_task(use(cache, engine, each)) for each in adapters[:2])
    slots = cache.tiers["slot"]
    await asyncio.to_thread(wait_until, lambda: slots.allocator.used == 2)
    (begun, *_), tasks = (
        slots.allocator.held,
        {adapters[0].digest: first, adapters[1].digest: second},
    )
    running, (leaving,) = tasks.pop(begun), tasks.values()
    leaving.cancel()
    await asyncio.wait([leaving])
    assert slots.allocator.used == 1
    engine.may_load.set()
    await running
    assert list(engine.slots) == [begun]
