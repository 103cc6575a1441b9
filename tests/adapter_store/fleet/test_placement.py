import json

from lorafleet_store.fleet.load import LatencyEstimates, ReplicaLimits, ReplicaLoad
from lorafleet_store.fleet.placement import PlacementLease, ReplicaStats, Tier, read_reports

IDLE = ReplicaStats(ReplicaLimits(slots=2, requests=8, kv_tokens=99))
BUSY = ReplicaStats(
    IDLE.limits, {"gateway": ReplicaLoad(1, 9, 9, {"c": 1})}, {"hold": 0.5}, is_cordoned=True
)


async def tiers_seen(store, known=None, cluster="c"):
    reports = await read_reports(store, cluster, ["r", "gone"], known or {})
    return {replica: report.tiers for replica, report in reports.items()}


async def test_a_mirror_follows_the_replica(store):
    lease = PlacementLease(store, "c", "r")
    await lease.renew({"a": Tier.SLOT, "b": Tier.SLOT}, IDLE)
    known = await read_reports(store, "c", ["r"], {})
    await lease.renew({"b": Tier.DISK, "c": Tier.SLOT}, BUSY)
    assert await tiers_seen(store, known) == {"r": {"b": "disk", "c": "slot"}}
    assert (await read_reports(store, "c", ["r"], known))["r"].status == BUSY
    assert await tiers_seen(store, cluster="another") == {}
    await lease.release()
    assert await tiers_seen(store, known) == {}


async def test_a_lapsed_lease_is_rebuilt_whole(store):
    lease = PlacementLease(store, "c", "r")
    await lease.renew({"a": Tier.HOST}, IDLE)
    assert await store.ttl("lorafleet:placement:c:r") > 0
    await store.flushall()
    await lease.renew({"a": Tier.HOST, "b": Tier.SLOT}, IDLE)
    assert await tiers_seen(store) == {"r": {"a": "host", "b": "slot"}}


async def test_latencies_keep_their_stored_names(store):
    await PlacementLease(store, "c", "r").renew({}, BUSY)
    _, stored = json.loads(await store.hget("lorafleet:placement:c:r", "status"))
    assert stored["pace"] == {"hold": 0.5}
    pooled = LatencyEstimates.pooled([stored["pace"], {"hold": 1.5, "load": 2}])
    assert pooled == LatencyEstimates(request_s=1, load_s=2)
