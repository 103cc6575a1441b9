import asyncio
from contextlib import AsyncExitStack

import pytest

from lorafleet.errors import QuotaExceededError
from lorafleet_store.catalog import storage_quota
from lorafleet_store.catalog.storage_quota import LEASE_S, StorageQuota, StorageReservation
from tests.catalog import add_tenant

RESERVED = "lorafleet:tenant:t:reserved"


@pytest.fixture(autouse=True)
async def tenant(store):
    await add_tenant(store, "t", quotas={"stored_bytes": 100})


async def outcomes(calls):
    return sorted(bool(each) for each in await asyncio.gather(*calls, return_exceptions=True))


async def test_pushes_that_come_at_once_share_the_room_and_one_can_grow(store):
    pushes = [StorageReservation("t", str(number)) for number in range(9)]
    declared = [StorageQuota(store).declare(each, 40) for each in pushes]
    assert await outcomes(declared) == [False] * 2 + [True] * 7
    admitted = await store.hkeys(RESERVED)
    grown = [StorageQuota(store).settle(each, 80) for each in pushes if each.id in admitted]
    assert await outcomes(grown) == [False, True]


async def test_a_dead_gateways_reservation_lapses_and_a_live_ones_does_not(store, monkeypatch):
    async def lapse(reservation):
        await store.hset(RESERVED, reservation.id, "50 0")

    monkeypatch.setattr(storage_quota, "LEASE_S", 0.06)
    ours, dead = StorageQuota(store), StorageReservation("t", "a")
    await ours.declare(dead, 50)
    assert 0 < await store.ttl(RESERVED) <= LEASE_S
    async with AsyncExitStack() as stack, asyncio.timeout(30):
        live = await stack.enter_async_context(ours.reserve("t", "b"))
        await ours.declare(live, 50)
        await asyncio.gather(lapse(dead), lapse(live))
        while await store.hget(RESERVED, live.id) == "50 0":
            pass
        with pytest.raises(QuotaExceededError, match="is pushing 50,"):
            await ours.declare(StorageReservation("t", "c"), 51)
    assert not await store.exists(RESERVED)
