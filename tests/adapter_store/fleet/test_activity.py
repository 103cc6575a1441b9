import time
from collections import Counter

from lorafleet_store.fleet import activity
from lorafleet_store.fleet.activity import (
    KEPT_S,
    REQUESTS_KEPT,
    STEPS_KEPT,
    STEPS_S,
    Activity,
    ActivityBatch,
)
from lorafleet_store.tenant_deletion import delete_tenant
from tests.catalog import ACTOR, add_tenant


async def add(store, tenant, *ids, ended=None):
    batch = ActivityBatch(Counter(requests=len(ids)))
    for each in ids:
        batch.requests.append(
            {"tenant": tenant, "id": each, "ended": (ended or time.time()) + each}
        )
    for name in ("default", tenant):
        await add_tenant(store, name)
    await Activity(store).add({tenant: batch})


async def ids(store, tenant):
    return [request["id"] for request in await Activity(store).requests(tenant)]


async def totals(store, tenant):
    found = [(await Activity(store).steps(tenant, step))[1] for step in STEPS_S]
    return {sum(counts["requests"] for counts in steps.values()) for steps in found}


async def test_gateways_add_up_and_tenants_stay_apart(store):
    await add(store, "a", 1, 4)
    await add(store, "b", 2)
    await add(store, "a", 3)
    assert [await ids(store, t) for t in ("a", "b", "c", None)] == [
        [4, 3, 1],
        [2],
        [],
        [4, 3, 2, 1],
    ]
    assert [await totals(store, t) for t in ("a", "b", "c", None)] == [{3}, {1}, {0}, {4}]


async def test_it_is_bounded_in_size_and_in_time(store):
    old = int(time.time()) // 5 * 5 - 5 * STEPS_KEPT
    await store.zadd(activity._key("a", 5), {f'{{"start": {old}, "requests": 7}}': old})
    await add(store, "a", *range(200))
    await add(store, "a", *range(200, 210))
    await add(store, "b", 0, ended=time.time() - KEPT_S - 5)
    assert await ids(store, "a") == await ids(store, None) == [*range(210)][::-1][:REQUESTS_KEPT]
    assert await ids(store, "b") == []
    assert await totals(store, "a") == {210}
    assert await store.zcount(activity._key("a", 5), old, old) == 0
    lives = [await store.ttl(name) for name in await store.keys("*activity*")]
    assert len(lives) == 9
    assert all(0 < seconds <= KEPT_S for seconds in lives)


async def test_a_deleted_tenants_requests_go_and_a_late_one_is_not_kept(store):
    await add(store, "a", 1)
    await add(store, "b", 2)
    await delete_tenant(store, "a", ACTOR)
    await add(store, "a", 3)
    assert await store.keys("lorafleet:tenant:a:activity*") == []
    assert await ids(store, None) == await ids(store, "b") == [2]
