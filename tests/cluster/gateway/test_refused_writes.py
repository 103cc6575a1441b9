"""A gateway whose Redis answers, but refuses writes."""

import asyncio
import socket
from pathlib import Path

import pytest

from lorafleet_cluster.gateway.telemetry.fleet_metrics import WriteProbe
from lorafleet_store import database
from lorafleet_store.fleet.load import ReplicaLimits
from lorafleet_store.fleet.placement import PlacementLease, ReplicaReport, ReplicaStats, Tier
from lorafleet_store.tenants.api_keys import ApiKeys, hash_key
from tests.cluster.gateway.scripted import CONTEXT, KEY, running_gateway
from tests.cluster.gateway.telemetry.test_fleet_metrics import once_risen
from tests.temporary_redis import temporary_redis

pytestmark = pytest.mark.slow

IDLE = ReplicaStats(ReplicaLimits(8, 8, CONTEXT))


@pytest.fixture
def redis_url():
    """Each test has a Redis of its own to spoil."""
    with temporary_redis() as url:
        yield url


@pytest.fixture
async def store(redis_url):
    async with await database.connect(redis_url) as connection:
        yield connection


async def fill_memory(store):
    await store.config_set("maxmemory", 1)


async def require_a_replica(store):
    await store.config_set("min-replicas-to-write", 1)


async def demote(store):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        await store.replicaof(*silent.getsockname())


async def fail_a_snapshot(store):
    in_the_way = Path((await store.config_get("dir"))["dir"], "dump.rdb")
    await asyncio.to_thread(in_the_way.mkdir)
    await store.config_set("save", "3600 1")
    await store.bgsave()
    while (await store.info("persistence"))["rdb_last_bgsave_status"] == "ok":
        pass


def answer_for_reports(replicas, reports):
    others = replicas.call

    async def call(method, target):
        return await (reports[target]() if method == "report" else others(method, target))

    replicas.call = call


async def replicas_once(client, condition):
    async with asyncio.timeout(30):
        while not condition(replicas := (await client.status()).pools[0].replicas):
            pass
    return replicas


@pytest.mark.parametrize(
    ("spoil", "cause", "explanation"),
    [
        (fill_memory, "out_of_memory", "its memory is full"),
        (require_a_replica, "too_few_replicas", "too few of its replicas are up"),
        (demote, "read_only", "it is a read-only replica"),
        (fail_a_snapshot, "disk", "it cannot write to its disk"),
    ],
)
async def test_it_shows_and_a_new_replica_still_gets_traffic(
    store, redis_url, tmp_path, spoil, cause, explanation
):
    async def report():
        return ReplicaReport(IDLE, {})

    async with running_gateway(store, tmp_path) as gateway, gateway.client() as client:
        assert (await client.status()).redis_write_refusal == ""
        await spoil(store)
        assert await once_risen(gateway, "redis_refusing_writes", cause=cause) == 1
        assert (await gateway.scrape_after(0)).total("redis_refusing_writes") == 1
        assert (await client.status()).redis_write_refusal == explanation

        answer_for_reports(gateway.replicas, {"new": report})
        gateway.replicas.names[:] = ["new"]
        await replicas_once(client, lambda replicas: [each.id for each in replicas] == ["new"])
        assert (await client.model("b").complete("Hi", max_tokens=3)).served.replica == "new"

    async with await database.connect(redis_url) as successor:  # as a new gateway starts
        await ApiKeys(successor).set_admin_key(hash_key(KEY))


async def test_a_stale_report_gives_way_to_the_replicas_own_until_redis_mends(store, tmp_path):
    async def report():
        return ReplicaReport(IDLE, {"asked": Tier.SLOT})

    def holds(digest):
        return lambda replicas: [held.digest for held in replicas[0].adapters] == [digest]

    async with running_gateway(store, tmp_path) as gateway, gateway.client() as client:
        await store.persist("lorafleet:placement:c:r1")  # so that it stays, but is not renewed
        await fill_memory(store)
        answer_for_reports(gateway.replicas, {"r1": report, "r2": asyncio.Future})  # r2 hangs
        await replicas_once(client, holds("asked"))
        assert holds("asked")((await client.status()).pools[0].replicas)

        await store.config_set("maxmemory", 0)
        await PlacementLease(store, "c", "r1").renew({"written": Tier.SLOT}, IDLE)
        await replicas_once(client, holds("written"))
        assert (await client.status()).redis_write_refusal == ""
        assert (await gateway.scrape_after(0)).total("redis_refusing_writes") == 0


async def test_a_probe_gives_the_disk_nothing_to_do(store):
    before = (await store.info("persistence"))["aof_current_size"]
    assert await WriteProbe(store).probe() is None
    assert (await store.info("persistence"))["aof_current_size"] == before
