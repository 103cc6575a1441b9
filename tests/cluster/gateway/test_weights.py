"""Whatever a tenant takes turns at is told its weight."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_store.archive.usage import UsageArchive
from lorafleet_store.database import Page
from tests.cluster.gateway.scripted import running_gateway, until

pytestmark = pytest.mark.slow


@pytest.fixture
async def gateway(store, tmp_path):
    async with running_gateway(store, tmp_path) as gateway, gateway.client() as operator:
        await operator.tenant("t").create(weight=7)
        async with gateway.client((await operator.tenant("t").create_key()).secret) as client:
            gateway.operator, gateway.own = operator, client
            yield gateway


async def test_a_request_takes_each_turn_with_its_tenants_weight(gateway, monkeypatch):
    def noting(turns, share, *amount):
        taken.add((turns, share))
        return begin(turns, share, *amount)

    taken, begin = set(), FairSemaphore._begin
    monkeypatch.setattr(FairSemaphore, "_begin", noting)
    monkeypatch.setattr("lorafleet_cluster.gateway.time_slicing.SLICE_S", 1e-9)
    monkeypatch.setattr("lorafleet_cluster.gateway.inference.structured_output.check_schema", bool)
    await gateway.own.model("b").complete("a" * 20_000, max_tokens=1, json_schema={})
    # Its body, its schema, its prompt and its slices.
    assert [share for _, share in taken] == [Share("t", 7)] * 4


async def test_a_tenants_listings_leave_room_for_others(gateway, monkeypatch):
    async def page(tenant, *_):
        if tenant == "t":
            await may_end.wait()
        return Page([], "")

    async def usage(client):
        return [row async for row in client.usage()]

    may_end = asyncio.Event()
    monkeypatch.setattr(UsageArchive, "page", reading := AsyncMock(side_effect=page))
    flood = asyncio.gather(*(usage(gateway.own) for _ in range(10)))
    await until(lambda: reading.call_count)
    await usage(gateway.operator)
    assert reading.call_count == 2
    may_end.set()
    await flood
