"""Background requests take what interactive ones leave at a gateway, and follow their adapters."""

import random
from collections import Counter
from contextlib import ExitStack

from lorafleet_cluster.scheduling.autoscaler import Autoscaler
from lorafleet_cluster.scheduling.view import background_depth
from lorafleet_deployments.replica.reporting import Demand, LoadTracker
from lorafleet_store.fleet.load import LatencyEstimates, ReplicaLoad
from tests.cluster.scheduling.gateway import LIMITS, Gateway, job, report

DEPTH = background_depth(LIMITS)


def submit_rows(gateway, count, digest="a", **more):
    rows = [job(digest, is_background=True, **more) for _ in range(count)]
    for row in rows:
        gateway.submit(row)
    return rows


def test_a_job_changes_no_cost_and_takes_no_room_in_the_queue():
    gateway, chat = Gateway({"r1": report(), "r2": report()}), job("b")
    idle = list(gateway.costs(chat))
    submit_rows(gateway, 1000)
    assert len(gateway.sent) == 2 * DEPTH
    assert list(gateway.costs(chat)) == idle
    assert (gateway.queued(), gateway.has_room("acme", 1)) == ({}, True)
    assert gateway.run(chat)


def test_a_job_waits_behind_interactive_requests_that_came_later():
    gateway = Gateway({})
    assert gateway.background.window() == 1
    [row], chats = submit_rows(gateway, 1), [job(f"chat{n}") for n in range(20)]
    for chat in chats:
        gateway.submit(chat)
    gateway.observe({"pool": {"r1": report()}})
    for chat in chats:
        gateway.finish(chat)
    assert list(gateway.sent) == [*chats, row]


def test_a_job_in_order_of_adapter_keeps_replicas_full_and_loads_each_about_once():
    gateway, rng = Gateway({f"r{n}": report() for n in range(3)}), random.Random(0)
    rows = [job(f"a{n // 100}", is_background=True) for n in range(5000)]
    unsent, opened = rows[::-1], []
    while unsent or opened:
        while unsent and len(opened) < gateway.background.window():
            opened.append(unsent.pop())
            gateway.submit(opened[-1])
        running = [row for row in opened if row in gateway.sent]
        assert len(running) == min(len(opened), 3 * DEPTH)
        opened.remove(done := rng.choice(running))
        gateway.finish(done)
    assert len({(row.digest, gateway.sent[row]) for row in rows}) <= 1.3 * 50


def test_tenants_share_background_work_by_weight_and_each_in_order():
    gateway = Gateway({})
    light = [row for digest in "abc" for row in submit_rows(gateway, 10, digest, tenant="light")]
    submit_rows(gateway, 100, "d", tenant="heavy", weight=3)
    gateway.observe({"pool": {"r1": report()}})
    assert Counter(row.tenant for row in gateway.sent) == {"light": 17, "heavy": 51}
    assert [row for row in gateway.sent if row.tenant == "light"] == light[:17]


def test_a_gateway_gets_its_share_of_a_replica_that_another_has_filled():
    gateway = Gateway({"r1": report(background={"other": ReplicaLoad(requests=DEPTH)})})
    submit_rows(gateway, DEPTH)
    assert len(gateway.sent) == DEPTH // 2


def test_a_job_keeps_one_replica_awake_and_no_more():
    load, scaler, size = LoadTracker(list), Autoscaler(startup_s=6, scale_down_after_s=30), 4
    with ExitStack() as running:
        for number in range(DEPTH):
            running.enter_context(load.track("gateway", job(f"a{number}", is_background=True)))
        each, sizes = load.demand(LIMITS, LatencyEstimates()), []
        assert load.by_gateway == {}
    for second in range(200):
        sizes.append(size := scaler.decide(second, sum([each] * size, Demand()), size, size))
    assert sorted(set(sizes)) == [1, 4]
    assert sizes[-1] == 1
