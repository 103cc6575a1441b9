import asyncio

import pytest

from lorafleet_store.database import redis_key
from lorafleet_store.fleet.load import ReplicaLimits
from lorafleet_store.fleet.placement import PlacementLease, ReplicaStats
from tests.cluster.gateway.scripted import running_gateway

pytestmark = pytest.mark.slow


async def once_risen(gateway, metric, **labels):
    async with asyncio.timeout(60):
        while not (total := sum((await gateway.scrape_after(0)).values(metric, **labels))):
            pass
    return total


async def test_paused_collection_shows(store, tmp_path, monkeypatch):
    monkeypatch.setattr("lorafleet_store.blobs.garbage_collection.PERIOD_S", 0.02)
    async with running_gateway(store, tmp_path) as gateway:
        assert (await gateway.scrape_after(0)).total("blob_collection_paused") == 0
        await store.hset(redis_key("fleet"), "restored", "yesterday")
        assert await once_risen(gateway, "blob_collection_paused") == 1


async def test_a_replicas_prefix_cache_shows(store, tmp_path):
    status = ReplicaStats(ReplicaLimits(8, 8, 100), counters={"cached_prompt_tokens": 128})
    async with running_gateway(store, tmp_path) as gateway:
        await PlacementLease(store, "c", "r3").renew({}, status)
        gateway.replicas.names.append("r3")
        assert await once_risen(gateway, "replica_cached_prompt_tokens_total", replica="r3") == 128
