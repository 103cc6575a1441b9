import asyncio

import pytest

from lorafleet.errors import CorruptDataError, UnavailableError
from lorafleet_deployments.runtime.tracing import StageTimer
from tests.deployments.replica.conftest import SIZE
from tests.fleet import wait_until


async def use(residency, engine, content):
    async with residency.hold(content) as tier:
        engine.in_use.append(content.digest)
        try:
            assert content.digest in engine.slots
            await asyncio.sleep(0)
        finally:
            engine.in_use.remove(content.digest)
        return tier


async def test_adapters_sink_through_the_tiers(residency, engine, adapters, tmp_path):
    for content in adapters[:5]:
        await use(residency, engine, content)
    tiers = residency.tiers()
    assert [tiers.get(c.digest) for c in adapters[:5]] == [None, "disk", "host", "slot", "slot"]
    assert {folder.name for folder in (tmp_path / "cache/0").iterdir()} == set(tiers)
    found = [await use(residency, engine, content) for content in adapters[4::-1]]
    assert found == ["slot", "slot", "host", "disk", "store"]


async def test_one_load_however_many_ask(residency, engine, adapters):
    await asyncio.gather(*(use(residency, engine, adapters[0]) for _ in range(100)))
    counters = residency.counters()
    assert [counters[f"{tier}_loads"] for tier in ("disk", "host", "slot")] == [1, 1, 1]


async def test_cancelling_the_first_asker_does_not_fail_the_rest(residency, engine, adapters):
    engine.may_load.clear()
    first, second = (asyncio.create_task(use(residency, engine, adapters[0])) for _ in range(2))
    await engine.loading.wait()
    first.cancel()
    engine.may_load.set()
    assert await second == "store"
    with pytest.raises(asyncio.CancelledError):
        await first


async def test_a_failed_load_frees_its_slot_and_is_tried_again(residency, engine, adapters):
    engine.failing.add(adapters[0].digest)
    with pytest.raises(RuntimeError):
        await use(residency, engine, adapters[0])
    assert residency.caches["slot"].ledger.used == 0
    engine.failing.clear()
    assert await use(residency, engine, adapters[0]) == "host"


async def test_a_failed_fetch_costs_nobody_a_slot(residency, engine, adapters, tmp_path):
    for content in adapters[:2]:
        await use(residency, engine, content)
    (tmp_path / "blobs/tenants/t" / adapters[2].digest).write_bytes(b"damaged")
    with pytest.raises(CorruptDataError, match="Push the adapter again"):
        await use(residency, engine, adapters[2])
    assert residency.tiers() == {content.digest: "slot" for content in adapters[:2]}
    assert len(list((tmp_path / "cache/0").iterdir())) == 2


async def test_a_fixed_set_is_loaded_once_and_nothing_else_is(residency, engine, adapters):
    async with residency.fixed_to(adapters[:1]):
        assert await use(residency, engine, adapters[0]) == "slot"
        with pytest.raises(UnavailableError, match="fixed set"):
            await use(residency, engine, adapters[1])
        assert list(engine.slots) == [adapters[0].digest]


async def test_a_gentle_warming_takes_nobodys_slot(residency, engine, adapters):
    """The two in slots are worth least, so an ordinary warming would evict one of them."""
    hot, first, second, new, large = adapters[:5]
    for content in [hot] * 9:
        await residency.warm(content)
    for content in (first, second):
        await use(residency, engine, content)
    await residency.warm_if_free(new)
    assert [residency.tiers()[c.digest] for c in adapters[:4]] == ["disk", "slot", "slot", "host"]

    await residency.warm_if_free(large.model_copy(update={"size_bytes": 2 * SIZE}))
    assert residency.tiers() == {first.digest: "slot", second.digest: "slot", large.digest: "disk"}


async def test_a_deleted_adapter_leaves_once_it_is_idle(residency, engine, adapters, tmp_path):
    async with residency.fixed_to(adapters[:2]):
        async with residency.hold(adapters[0]):
            assert not await residency.remove(adapters[0].digest)
        assert await residency.remove(adapters[0].digest)
        left = [adapters[1].digest]
        assert list(engine.slots) == list(residency.tiers()) == list(residency.contents) == left
        assert [folder.name for folder in (tmp_path / "cache/0").iterdir()] == left


async def test_each_wait_is_counted_in_its_own_stage(residency, engine, adapters):
    class Stages(StageTimer):
        def end(self, stage):
            stages.append(stage)

    async def hold():
        async with residency.hold(adapters[2], Stages()):
            pass

    stages = []
    async with residency.hold(adapters[0]), residency.hold(adapters[1]):
        engine.loading.clear()
        engine.may_load.clear()
        holding = asyncio.create_task(hold())
        await asyncio.to_thread(wait_until, lambda: residency.caches["slot"].ledger.waiting)
        assert stages == ["slot_wait", "fetch", "slot_wait", "load"]
    await engine.loading.wait()
    assert stages[4:] == ["slot_wait"]
    engine.may_load.set()
    await holding
    assert stages[5:] == ["load"]


async def test_a_request_that_leaves_does_not_wait_for_a_load_that_has_not_begun(
    residency, engine, adapters
):
    engine.may_load.clear()
    first, second = (asyncio.create_task(use(residency, engine, each)) for each in adapters[:2])
    slots = residency.caches["slot"]
    await asyncio.to_thread(wait_until, lambda: slots.ledger.used == 2)
    (begun, *_), tasks = slots.ledger.held, {adapters[0].digest: first, adapters[1].digest: second}
    running, (leaving,) = tasks.pop(begun), tasks.values()
    leaving.cancel()
    await asyncio.wait([leaving])
    assert slots.ledger.used == 1
    engine.may_load.set()
    await running
    assert list(engine.slots) == [begun]
