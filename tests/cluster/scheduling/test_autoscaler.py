import random

import pytest

from lorafleet_cluster.scheduling.autoscaler import Autoscaler
from lorafleet_deployments.replica.reporting import Demand, estimate_demand
from lorafleet_store.fleet.load import LatencyEstimates, ReplicaLimits, ReplicaLoad

STARTUP_S, CALM_S = 120, 300


def targets(load, seconds, replicas):
    """The target in each second, for a pool that gets `load(now)` replicas' worth of work."""
    scaler, ready_at, backlog, history = Autoscaler(STARTUP_S, CALM_S), [0] * replicas, 0, []
    for now in range(seconds):
        running = sum(time <= now for time in ready_at)
        work = backlog + load(now)
        backlog = max(work - running, 0)
        busy = min(work, max(running, 1))
        target = scaler.decide(now, Demand(busy, backlog), running, len(ready_at))
        ready_at = (ready_at + [now + STARTUP_S] * target)[:target]
        history.append(target)
    return history


def test_replicas_that_are_starting_are_not_ordered_again():
    history = targets(lambda now: 6, 1500, replicas=2)
    assert history[STARTUP_S // 4] >= 7
    assert max(history) <= 10  # the extra ones clear what queued during the start
    assert 7 <= history[-1] <= 10


@pytest.mark.parametrize("mean", [0.3, 0.8, 2.5, 3.3, 9])
def test_a_noisy_steady_load_does_not_flap(mean):
    rng = random.Random(0)
    history = targets(lambda now: mean * rng.uniform(0.6, 1.4), 3000, replicas=1)
    settled = history[1000:]
    assert sorted(settled) == settled
    assert mean < settled[-1] <= settled[0] + 1


def test_one_short_burst_orders_nothing():
    assert set(targets(lambda now: 12 if now == 100 else 1, 400, replicas=2)) == {2}


def test_a_load_that_comes_and_goes_keeps_its_replicas():
    assert set(targets(lambda now: 3 if now % 240 < 60 else 0, 2000, replicas=4)) == {4}


def test_a_pool_scales_to_zero_and_wakes_at_the_first_request():
    history = targets(lambda now: 0.1 if now < 50 or now == 900 else 0, 1100, replicas=1)
    assert 50 + CALM_S <= history.index(0) <= 50 + CALM_S + STARTUP_S / 4
    assert (history[899], set(history[900:])) == (0, {1})


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (ReplicaLoad(), Demand()),
        (ReplicaLoad(5, 100), Demand(0.5)),
        (ReplicaLoad(1, 500, 500), Demand(1)),
        (ReplicaLoad(1, 750), Demand(0.75)),
        (ReplicaLoad(8, 100, 0, dict.fromkeys("abcdefgh", 1)), Demand(1, 2)),
    ],
)
def test_demand_is_by_whatever_is_scarcest(work, expected):
    assert (
        estimate_demand(
            work,
            ReplicaLimits(slots=4, requests=10, kv_tokens=1000),
            LatencyEstimates(request_s=2, prefill_s=0.1),
        )
        == expected
    )
