from adapter_store.placement import Lease, Tier, read_reports


async def tiers_seen(store, known=None, cluster="c"):
    reports = await read_reports(store, cluster, ["r", "gone"], known or {})
    return {replica: report.tiers for replica, report in reports.items()}


async def test_a_mirror_follows_the_replica(store):
    lease = Lease(store, "c", "r")
    await lease.renew({"a": Tier.SLOT, "b": Tier.SLOT}, {}, {})
    known = await read_reports(store, "c", ["r"], {})
    await lease.renew({"b": Tier.DISK, "c": Tier.SLOT}, {"gateway": 1}, {})
    assert await tiers_seen(store, known) == {"r": {"b": "disk", "c": "slot"}}
    assert await tiers_seen(store, cluster="another") == {}
    await lease.give_up()
    assert await tiers_seen(store, known) == {}


async def test_a_lapsed_lease_is_rebuilt_whole(store):
    lease = Lease(store, "c", "r")
    await lease.renew({"a": Tier.HOST}, {}, {})
    assert await store.ttl("lorafleet:placement:c:r") > 0
    await store.flushall()
    await lease.renew({"a": Tier.HOST, "b": Tier.SLOT}, {}, {})
    assert await tiers_seen(store) == {"r": {"a": "host", "b": "slot"}}
