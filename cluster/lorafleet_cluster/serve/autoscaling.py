"""The Ray Serve autoscaling policy: bounds on a pool's size, and the rule for cordoned replicas.

How many replicas a load needs is decided in `scheduling/autoscaler.py`.
"""

import warnings
from functools import partial
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from lorafleet_cluster.scheduling.autoscaler import Autoscaler
from lorafleet_deployments.config import Scaled
from lorafleet_deployments.replica.reporting import Demand

SAMPLE_PERIOD_S = 1.0
SCALE_DOWN_STARTUPS = 5  # by default a replica idles for this many start-ups before it goes


class ScalingPolicy:
    """Decides a deployment's size. It runs in Serve's controller, so it must never block."""

    def __init__(self, startup_s: float, scale_down_after_s: float, build_id: str = "") -> None:
        """`build_id` is unused, but must differ for each build.

        A build makes Serve drop every policy, and restore only those whose arguments changed.
        Without it, an unchanged pool would never scale again.
        """
        self._new_autoscaler = partial(Autoscaler, startup_s, scale_down_after_s)
        self._autoscaler = self._new_autoscaler()
        self._next_decision = 0.0

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        now, target = context.current_time or 0.0, context.target_num_replicas
        if not context.current_num_replicas:  # Serve itself wakes a pool that is called
            self._autoscaler = self._new_autoscaler()  # forget the idle time before it slept
        elif now >= self._next_decision:
            self._next_decision = now + SAMPLE_PERIOD_S
            target = self._decide(now, context)
        return target, {}

    def _decide(self, now: float, context: AutoscalingContext) -> int:
        def latest(metric: str) -> list[float]:
            by_replica = (context.raw_metrics or {}).get(metric, {})
            return [series[-1].value for series in by_replica.values() if series]

        running, target = context.current_num_replicas, context.target_num_replicas
        demand = Demand(sum(latest("busy")), sum(latest("backlog_s")))
        cordoned = round(sum(latest("cordoned")))  # Serve counts them, but they take nothing
        needed = self._autoscaler.decide(now, demand, running - cordoned, target - cordoned)
        wanted = cordoned + max(needed, context.capacity_adjusted_min_replicas)
        # Serve chooses which replica stops, and would spare a cordoned one.
        may_shrink = not cordoned and len(latest("busy")) >= running
        return wanted if may_shrink else max(wanted, target)


def scaling_options(size: Scaled, keeps_size: bool, build_id: str = "") -> dict[str, Any]:
    """Return the `serve.deployment` options that set a deployment's size.

    An autoscaled deployment goes back to `replicas` at each deploy, unless `keeps_size`.
    """
    if size.min_replicas == size.max_replicas:
        return {"num_replicas": size.replicas}
    arguments = {
        "startup_s": size.startup_s,
        "scale_down_after_s": size.scale_down_after_s or SCALE_DOWN_STARTUPS * size.startup_s,
        "build_id": build_id,
    }
    # Serve means to replace metrics_interval_s, with variables that are the whole cluster's.
    with warnings.catch_warnings(action="ignore"):
        config = AutoscalingConfig(
            min_replicas=size.min_replicas,
            initial_replicas=None if keeps_size else size.replicas,
            max_replicas=size.max_replicas,
            policy=AutoscalingPolicy(policy_function=ScalingPolicy, policy_kwargs=arguments),
            metrics_interval_s=SAMPLE_PERIOD_S,
            look_back_period_s=5 * SAMPLE_PERIOD_S,  # Serve samples five times in this
            upscale_delay_s=0,  # the scaler has delays of its own
            downscale_delay_s=0,
        )
    return {"autoscaling_config": config}
