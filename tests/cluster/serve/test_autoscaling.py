"""The scaler has tests of its own. These cover what Serve adds."""

from types import SimpleNamespace

from lorafleet_cluster.serve.autoscaling import ScalingPolicy, scaling_options
from lorafleet_deployments.config import Pool


def decide(policy, seconds, replicas, running=None, target=None):
    """The last decision, after each replica has sent the same metrics for these seconds."""
    names = {name for metrics in replicas for name in metrics}
    running = len(replicas) if running is None else running
    context = SimpleNamespace(
        current_num_replicas=running,
        capacity_adjusted_min_replicas=0,
        target_num_replicas=running if target is None else target,
        raw_metrics={
            name: {n: [SimpleNamespace(value=m.get(name, 0))] for n, m in enumerate(replicas)}
            for name in names
        },
    )
    for context.current_time in seconds:
        decision, _ = policy(context)
    return decision


def test_a_pool_that_has_just_woken_stays_awake():
    policy = ScalingPolicy(startup_s=6, scale_down_after_s=30)
    assert decide(policy, range(40), [{"busy": 0}]) == 0
    assert decide(policy, range(40, 500), [], target=1) == 1
    assert decide(policy, range(500, 520), [{"busy": 0}]) == 1


def test_silence_is_not_taken_for_idleness():
    assert decide(ScalingPolicy(6, 30), range(99), [{"busy": 0}], running=2) == 2
    assert decide(ScalingPolicy(6, 30), range(99), [{"busy": 0}] * 2) == 0


def test_a_cordoned_replica_gets_a_stand_in():
    assert decide(ScalingPolicy(6, 30), range(9), [{"busy": 0.5}]) == 1
    assert decide(ScalingPolicy(6, 30), range(9), [{"busy": 0.5, "cordoned": 1}]) == 2
    assert decide(ScalingPolicy(6, 30), range(99), [{"busy": 0, "cordoned": 1}, {"busy": 0}]) == 2


def test_deploying_again_does_not_reset_a_pools_size():
    pool = Pool(name="p", replicas=2, max_replicas=8)
    configs = [
        scaling_options(pool, keeps_size)["autoscaling_config"] for keeps_size in (False, True)
    ]
    assert [config.initial_replicas for config in configs] == [2, None]
