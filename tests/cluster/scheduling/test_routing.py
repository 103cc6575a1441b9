from collections import Counter

import pytest

from lorafleet_cluster.scheduling.routing import COST_TERMS, hash_prefixes
from lorafleet_cluster.scheduling.view import PoolView, max_waiting
from lorafleet_store.fleet.load import ReplicaLimits, ReplicaLoad
from tests.cluster.scheduling.gateway import LIMITS, Gateway, job, report


def idle(count):
    return {f"r{n}": report() for n in range(count)}


def busy(tiers=None, adapters="", requests=0, prefill_tokens=0, kv_tokens=0):
    work = ReplicaLoad(
        requests or len(adapters), kv_tokens, prefill_tokens, dict.fromkeys(adapters, 1)
    )
    return report(tiers, work={"another": work})


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        pytest.param(report(), busy({"a": "slot"}, "a", 3), id="a holder beats an idle replica"),
        pytest.param(report({"a": "disk"}), report({"a": "host"}), id="the nearest tier"),
        pytest.param(report(), busy(adapters="a"), id="a load that is under way"),
        pytest.param(busy({"a": "slot"}, "a", 9), busy({"a": "slot"}, "a", 2), id="less loaded"),
        pytest.param(busy({"a": "slot"}, "a", 60), report(), id="a crowded holder spills"),
        pytest.param(busy({"a": "slot"}, "a", kv_tokens=95_000), report(), id="KV pressure"),
        pytest.param(busy({"a": "slot"}, "a", prefill_tokens=50_000), report(), id="prefill"),
        pytest.param(busy({"a": "host"}, "bcdefghijk"), report({"a": "disk"}), id="a slot wait"),
        pytest.param(report({"a": "slot"}), busy({"a": "slot"}, "a"), id="a slot is shared"),
    ],
)
def test_choice(worse, better):
    assert Gateway({"r0": worse, "r1": better}).serve(job()) == "r1"
    assert Gateway({"r0": better, "r1": worse}).serve(job()) == "r0"


@pytest.mark.parametrize(("fetch_s", "expected"), [(1e-11, "idle"), (1e-7, "holder")])
def test_measured_times_decide_whether_a_load_is_worth_it(fetch_s, expected):
    latency = {"fetch": fetch_s, "prepare": 0, "load": 0}
    reports = {"holder": busy({"a": "slot"}, "a", 40), "idle": report(latency=latency)}
    assert Gateway(reports).serve(job()) == expected


def test_gateways_agree_on_a_cold_adapters_home_though_their_views_differ():
    homes = Counter()
    for number in range(400):
        one, other = Gateway(idle(4), "one"), Gateway(dict(reversed(idle(4).items())), "other")
        other.run(job(None))
        home = one.serve(job(f"cold{number}"))
        assert other.serve(job(f"cold{number}")) == home
        homes[home] += 1
    assert min(homes[replica] for replica in idle(4)) > 70


def test_a_replicas_going_moves_only_its_own_adapters():
    before, after = Gateway(idle(5)), Gateway(idle(4))
    for number in range(100):
        assert before.serve(job(f"a{number}")) in ("r4", after.serve(job(f"a{number}")))


def test_a_hot_adapter_spreads_and_shrinks_back():
    gateway, running = Gateway(idle(4)), []

    def replicas_in_use(concurrency):
        for _ in range(300):
            running.append(job())
            gateway.run(running[-1])
            while len(running) > concurrency:
                gateway.finish(running.pop(0))
        return len({gateway.sent[each] for each in running})

    assert [replicas_in_use(count) for count in (4, 200, 4)] == [1, 4, 1]


def test_a_gateways_own_work_counts_at_once_and_only_once():
    gateway = Gateway(idle(1))
    gateway.run(job())
    view = gateway.pools["pool"].replicas["r0"]
    assert view.requests == 1
    work = {"gateway": ReplicaLoad(1, 101, 0, {"a": 1}), "another": ReplicaLoad(2, 50, 0, {"b": 2})}
    gateway.observe({"pool": {"r0": report(work=work)}})
    assert (view.requests, view.kv_tokens, view.adapters) == (3, 151, {"a", "b"})


def test_a_part_without_tokens_changes_nothing():
    gateway, request = Gateway(idle(1)), job()
    gateway.submit(request)
    gateway.advance(request, 0)
    gateway.advance(request, 1)
    assert gateway.pools["pool"].replicas["r0"].prefill_tokens == 0


@pytest.mark.parametrize(("tenant", "expected"), [("acme", "r1"), ("stranger", "r0")])
def test_a_chats_next_turn_prefers_its_replica(tenant, expected):
    prompt, holder = tuple(range(600)), {"a": "slot"}
    gateway = Gateway({"r1": report(holder)})
    gateway.serve(job("a", 600, prefixes=hash_prefixes("acme", "a", prompt)))
    gateway.observe({"pool": {"r0": report(holder), "r1": busy(holder, requests=3)}})
    longer = hash_prefixes(tenant, "a", prompt + tuple(range(200)))
    assert gateway.serve(job("a", 800, tenant, prefixes=longer)) == expected


def classes(**reports):
    ranks = {"fixed": 0, "small": 16, "large": 64}
    pools = [PoolView(name, ranks[name]) for name in reports]
    return Gateway({name: {name: each} for name, each in reports.items()}, pools=pools)


def test_the_smallest_rank_class_is_preferred_even_to_a_warm_copy():
    gateway = classes(large=report({"a": "slot"}), small=report())
    assert gateway.serve(job(pools=("large", "small"))) == "small"
    assert gateway.serve(job(pools=("large",))) == "large"


def test_a_fixed_set_is_preferred():
    gateway = classes(small=report({"a": "slot"}), fixed=busy({"a": "slot"}, "b", 8))
    assert gateway.serve(job(pools=("small", "fixed"))) == "fixed"


@pytest.mark.parametrize(("num_busy", "expected"), [(7, "small"), (14, "large")])
def test_a_class_spills_into_a_larger_when_its_slots_are_waited_for(num_busy, expected):
    gateway = classes(small=busy({"a": "host"}, "bcdefghijklmno"[:num_busy]), large=report())
    assert gateway.serve(job(pools=("small", "large"))) == expected


def test_a_cordoned_replica_gets_nothing_until_it_is_opened():
    cordoned = report({"a": "slot"}, is_cordoned=True)
    gateway = Gateway({"r0": cordoned, "r1": report()})
    jobs = [job() for _ in range(100)]
    assert Counter(map(gateway.run, jobs[:50])) == {"r1": 50}
    for each in jobs[50:]:
        gateway.submit(each)
    assert Counter(gateway.sent.values()) == {"r1": LIMITS.requests + max_waiting(LIMITS)}
    gateway.observe({"pool": {"r0": report(), "r1": report()}})
    assert len(gateway.sent) == 100


def test_jobs_wait_for_a_pool_without_replicas_and_count_as_its_demand():
    gateway = Gateway({}, pools=[PoolView("small", 16), PoolView("large", 64, can_grow=True)])
    kept, cancelled = job(pools=("small", "large")), job(pools=("small",))
    gateway.submit(kept)
    gateway.submit(cancelled)
    gateway.finish(cancelled)
    assert gateway.queued() == {"large": ReplicaLoad(1, 100, 100, {"a": 1})}
    gateway.observe({"large": {"new": report(limits=ReplicaLimits(1, 1, 1000))}})
    assert (gateway.sent, gateway.queued()) == ({kept: "new"}, {})


def test_costs_explain_the_choice():
    gateway = Gateway({"r0": report(), "r1": report({"a": "slot"})})
    costs = {replica.id: (total, terms) for total, replica, terms in gateway.costs(job())}
    assert all(total == pytest.approx(sum(terms)) for total, terms in costs.values())
    load = {
        name: dict(zip(COST_TERMS, terms, strict=True))["load"]
        for name, (_, terms) in costs.items()
    }
    assert load["r0"] > load["r1"] == 0
