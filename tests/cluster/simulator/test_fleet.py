import itertools
import random
from collections import Counter
from statistics import median

import pytest

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.simulator.fleet import PoolSpec, SimulatedFleet
from lorafleet_cluster.simulator.hardware import HardwareModel, StepModel, TransferModel
from lorafleet_cluster.simulator.routers import LEAST_LOADED, OURS, RoutingPolicy
from lorafleet_cluster.simulator.workload import SyntheticWorkload, WorkloadRequest, at_rate
from lorafleet_store.fleet.placement import Tier

STEP = StepModel(tokens=100, fixed_s=0.01, token_s=0.001, adapter_s=0.002, context_s=1e-6)
FREE = {"fetch": TransferModel(), "prepare": TransferModel(), "load": TransferModel()}


def hardware(**changes):
    return HardwareModel(**{"step": STEP, **FREE, **changes})


def traffic(count, rate, start_s=0, **workload):
    requests = SyntheticWorkload(lengths=[(20, 10), (60, 30)], **workload).requests(seed=1)
    return at_rate(list(itertools.islice(requests, count)), rate, start_s)


def step_by_step(requests):
    """The obvious engine: when each request gets its first token, and its last."""
    now, done, first, last = 0, Counter(), {}, {}
    while left := [each for each in requests if each not in last]:
        now = max(now, left[0].arrival_s)
        budget, batch = STEP.tokens, []
        for each in sorted(left, key=lambda each: each not in first):
            if each.arrival_s <= now and budget:
                chunk = min(max(each.prompt_tokens - done[each], 1), budget)
                done[each] += chunk
                budget -= chunk
                batch.append(each)
        context = sum(done[each] for each in batch)
        now += STEP.seconds(STEP.tokens - budget, 0, context, len({r.adapter for r in batch}), 0)
        for each in batch:
            if done[each] >= each.prompt_tokens:
                first.setdefault(each, now)
            if done[each] == each.prompt_tokens + each.output_tokens - 1:
                last[each] = now
    return first, last


@pytest.mark.parametrize("seed", range(3))
def test_skipping_steps_gives_the_times_of_taking_each(seed):
    rng = random.Random(seed)
    requests = [
        WorkloadRequest(rng.choice("abc"), rng.randint(1, 300), rng.randint(1, 400), arrival_s=time)
        for time in sorted(rng.uniform(0, 30) for _ in range(20))
    ]
    first, last = step_by_step(requests)
    results = SimulatedFleet(hardware(), [PoolSpec(1, 3)]).run(requests)
    assert len(results.finished) == 20
    for done in results.finished:  # to within a step, since an arrival may just miss one
        assert done.first_token == pytest.approx(first[done.spec], abs=0.04)
        assert done.ended == pytest.approx(last[done.spec], abs=0.06)


def test_a_closed_loop_keeps_so_many_in_flight():
    machine = hardware(step=StepModel(tokens=100, fixed_s=0.01))
    results = SimulatedFleet(machine, [PoolSpec(1, 1)]).run(
        [WorkloadRequest(None, 1, 10)] * 40, clients=4
    )
    assert len(results.finished) / results.seconds == pytest.approx(40, rel=0.1)
    assert results.output_tokens_per_s == pytest.approx(400, rel=0.1)
    assert median(c.ended - c.arrived for c in results.finished) == pytest.approx(0.1, rel=0.11)


def test_an_adapter_is_loaded_from_the_nearest_tier_that_has_it():
    moves = {
        "fetch": TransferModel(fixed_s=4),
        "prepare": TransferModel(fixed_s=2),
        "load": TransferModel(fixed_s=1),
    }
    fleet = SimulatedFleet(
        hardware(**moves, rank_bytes=1, host_bytes=32, disk_bytes=48), [PoolSpec(1, 1)]
    )
    results = fleet.run([WorkloadRequest(adapter, 1, 1) for adapter in "aabacb"], clients=1)
    assert [round(done.first_token_s) for done in results.finished] == [7, 0, 7, 1, 7, 3]
    assert results.loads == {Tier.DISK: 3, Tier.HOST: 4, Tier.SLOT: 5}
    assert not fleet.run([WorkloadRequest("b", 1, 1)]).loads


@pytest.mark.parametrize(("stalls", "seconds"), [(False, 1), (True, 6)])
def test_a_load_delays_others_only_if_it_stalls(stalls, seconds):
    fleet = SimulatedFleet(hardware(load=TransferModel(fixed_s=5, stalls=stalls)), [PoolSpec(1, 1)])
    results = fleet.run([WorkloadRequest(None, 1, 100), WorkloadRequest("a", 1, 1, arrival_s=0.5)])
    assert [round(done.ended) for done in results.finished if not done.digest] == [seconds]


@pytest.mark.parametrize(("reserves_kv", "waits"), [(True, True), (False, False)])
def test_kv_is_reserved_or_not(reserves_kv, waits):
    machine = hardware(kv_tokens=150, rank_kv_tokens=0, reserves_kv=reserves_kv)
    results = SimulatedFleet(machine, [PoolSpec(1, 1)]).run([WorkloadRequest(None, 10, 90)] * 2)
    assert (results.first_token_s(100) > 0.5) == waits


def test_affinity_saves_loads_and_runs_repeat_exactly():
    requests = traffic(600, 30, adapters=40)
    ours, again, rival = (
        SimulatedFleet(HardwareModel(), [PoolSpec(4, 8)], policy).run(requests, unmeasured=300)
        for policy in (OURS, OURS, LEAST_LOADED)
    )
    assert ours.loads[Tier.SLOT] < rival.loads[Tier.SLOT] / 2
    assert [done.ended for done in ours.finished] == [done.ended for done in again.finished]


def test_a_burst_through_two_gateways_fetches_a_cold_adapter_once():
    assert (
        SimulatedFleet(HardwareModel(), [PoolSpec(8, 8)])
        .run([WorkloadRequest("a", 20, 5)] * 20)
        .loads[Tier.DISK]
        == 1
    )


def test_ageing_bounds_a_slot_wait_under_a_flood():
    flood = [WorkloadRequest("ab"[n % 2], 5, 20, arrival_s=n / 20) for n in range(400)]
    requests = [*flood[:21], WorkloadRequest("cold", 5, 1, arrival_s=1), *flood[21:]]

    def wait(policy):
        finished = SimulatedFleet(hardware(), [PoolSpec(1, 2)], policy).run(requests).finished
        return next(done.first_token_s for done in finished if done.digest == "cold")

    assert wait(OURS) < 2
    assert wait(RoutingPolicy(OURS.router, has_plain_replicas=True)) > 18


def test_tenants_share_by_weight_through_several_gateways():
    pair = [
        WorkloadRequest("a", 20, 10, tenant="one"),
        WorkloadRequest("b", 20, 10, tenant="two", weight=2),
    ]
    finished = (
        SimulatedFleet(hardware(requests=4), [PoolSpec(2, 4)], gateways=3).run(pair * 400).finished
    )
    served = Counter(done.tenant for done in finished[50:450])
    assert served["two"] / served["one"] == pytest.approx(2, rel=0.1)


FLOODS = {
    "places": ([WorkloadRequest("a", 5, 2000)] * 64, {"requests": 8}),
    "prompts": ([WorkloadRequest("a", 2000, 5)] * 30, {}),
    "kv": ([WorkloadRequest("a", 500, 500)] * 30, {"kv_tokens": 4000, "rank_kv_tokens": 0}),
    "growing kv": (
        [WorkloadRequest("a", 190, 3000)] * 30,
        {"kv_tokens": 4000, "rank_kv_tokens": 0, "reserves_kv": False},
    ),
    "slots": ([WorkloadRequest(f"a{n}", 5, 2000) for n in range(64)], {}),
    "host": (
        [WorkloadRequest(f"a{n}", 5, 2000) for n in range(8)],
        {"rank_bytes": 1, "host_bytes": 64},
    ),
}


@pytest.mark.parametrize("resource", FLOODS)
def test_a_quiet_tenant_is_served_at_once_in_a_flood(resource):
    flood, sizes = FLOODS[resource]
    requests = [*flood, WorkloadRequest("quiet", 250, 20, arrival_s=5, tenant="quiet")]

    def run(policy):
        machine = hardware(step=StepModel(tokens=100, fixed_s=0.1), **sizes)
        finished = (
            SimulatedFleet(machine, [PoolSpec(1, 8)], policy, gateways=1).run(requests).finished
        )
        assert len(finished) == len(requests)
        return next(done for done in finished if done.tenant == "quiet"), max(
            c.ended for c in finished
        )

    (quiet, end), (held_up, plain_end) = run(OURS), run(RoutingPolicy(OURS.router, True))
    assert quiet.first_token_s < 0.8 < 8 < held_up.first_token_s
    assert quiet.per_token_s == pytest.approx(0.1)
    assert end < 1.1 * plain_end


@pytest.mark.parametrize("seed", [*range(10), 37, 50])
def test_every_request_ends_however_its_tenants_contend(seed):
    rng, moves = random.Random(seed), {name: TransferModel(fixed_s=0.05) for name in FREE}
    sizes = {"rank_bytes": 1, "host_bytes": 100, "disk_bytes": 200, "rank_kv_tokens": 0}
    machine = hardware(**moves, **sizes, requests=6, kv_tokens=800, reserves_kv=seed % 2)
    requests = []
    for number in range(300):
        tenant, rank = rng.choice([0, 0, 0, 1, 1, 2, 3]), rng.choice([0, 8, 9, 10, 32, 64])
        adapter, lengths = f"{tenant}-{rank}" if rank else None, rng.choices([1, 30, 399], k=2)
        requests.append(
            WorkloadRequest(adapter, *lengths, rank, number / 2, str(tenant), 4.0**tenant)
        )
    finished = SimulatedFleet(machine, [PoolSpec(1, 4)]).run(requests).finished
    assert len(finished) == len(requests)
    assert any(done.backoff.is_resumed for done in finished)


def test_an_overloaded_run_is_given_up():
    fleet = SimulatedFleet(hardware(), [PoolSpec(1, 1)])
    results = fleet.run(traffic(2000, 100), give_up_at=0.05)
    assert len(results.finished) < 200
    assert not results.meets_target
    with pytest.raises(RuntimeError):
        fleet.run(traffic(1, 1))


def test_a_pool_grows_drains_to_zero_and_wakes_without_losing_a_request():
    pool = PoolSpec(1, 2, bounds=(0, 8), scale_down_after_s=20)
    fleet = SimulatedFleet(hardware(startup_s=12, report_s=0.2), [pool])
    results = fleet.run(traffic(600, 10) + traffic(1, 1, start_s=150))
    sizes = [size.running for size in fleet.pools["p0"].sizes]
    peak = sizes.index(max(sizes))
    assert 1 < sizes[peak] < 8
    assert sizes == [*sorted(sizes[:peak]), *sorted(sizes[peak:-2], reverse=True), 0, 1]
    assert results.is_complete
    assert 12 < results.finished[-1].first_token_s < 15


@pytest.mark.parametrize(
    ("request_", "pool", "words"),
    [
        (WorkloadRequest("a", 1, 1, rank=128), PoolSpec(1, 1), "rank 128"),
        (WorkloadRequest("a", 10**6, 1), PoolSpec(1, 1), "1,000,001 tokens"),
        (WorkloadRequest("a", 1, 1), PoolSpec(0, 1), "No replica"),
        (WorkloadRequest("a", 1, 1), PoolSpec(1, 500), "no memory for the KV cache"),
        (WorkloadRequest("a", 1, 1, rank=4000), PoolSpec(1, 1, 4000), "host_bytes"),
    ],
)
def test_what_could_never_be_served_is_refused(request_, pool, words):
    with pytest.raises(ConfigurationError, match=words):
        SimulatedFleet(HardwareModel(), [pool]).run([request_])
