import asyncio

from lorafleet_deployments.residency.holds import Holder, Holds
from lorafleet_deployments.residency.ledger import Ledger, Standing
from lorafleet_deployments.sharing.shares import Share


async def test_one_that_has_backed_off_may_pause_others_again():
    ledger, paused = Ledger.of_places(2), asyncio.Event()
    holds, flood = Holds(ledger, on_idle=ledger.forget), Holder(Share("flood"), paused.set)

    async def come_back():
        async with holds.hold("quiet", 1, Holder(Share("quiet"), standing=Standing(True, 0.01))):
            return list(ledger.held)

    async with holds.hold("old", 1, flood):
        async with holds.hold("young", 1, flood):
            quiet = asyncio.create_task(come_back())
            await asyncio.sleep(0)
            assert not paused.is_set()
            await paused.wait()
        assert await quiet == ["old", "quiet"]


async def test_a_grace_ends_by_itself(monkeypatch):
    monkeypatch.setattr("lorafleet_deployments.residency.holds.GRACE_S", 0.01)
    ledger, paused = Ledger(2, worth=lambda key: 0), asyncio.Event()
    holds, flood = Holds(ledger, on_idle=lambda key: None), Holder(Share("flood"), paused.set)

    async def use(key, holder):
        async with holds.hold(key, 1, holder):
            return list(ledger.held)

    async with holds.hold("old", 1, flood):
        async with holds.hold("young", 1, flood):
            quiet = asyncio.create_task(use("quiet", Holder(Share("quiet"))))
            await paused.wait()
        assert await quiet == ["old", "quiet"]
        assert await use("young", flood) == ["old", "young"]
