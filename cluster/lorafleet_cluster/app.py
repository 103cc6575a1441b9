"""The Ray Serve application: gateways in front of intake and each pool's replicas."""

from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.serve import Application

from lorafleet_cluster import versions
from lorafleet_cluster.autoscaling import size_options
from lorafleet_cluster.config import Gateways
from lorafleet_cluster.gateway.deployment import Gateway
from lorafleet_cluster.plan import Plan
from lorafleet_cluster.ray_internals import (
    GATEWAY_ENVIRONMENT,
    HEAD_NODE,
    HEALTH_STRIKES,
    REPLICA_ENVIRONMENT,
    Deployed,
    pinning_router,
    versioned,
)
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_deployments.intake.deployment import Intake
from lorafleet_deployments.replica import Replica
from lorafleet_deployments.settings import BaseSource, Pool, Scaled

APP_NAME = "lorafleet"
CLEAN_UP_S = 20
ONE_MORE = 1  # percent, which Serve rounds up to a whole replica
SLOWEST_HEALTHY_S = 5  # to answer a health check, on a machine with no core to spare

COMMON: dict[str, Any] = {
    "max_ongoing_requests": 10_000,  # requests wait in our own queues, where adapters are known
    "health_check_period_s": 2,
    "graceful_shutdown_wait_loop_s": 1,  # for calls that were on their way when it began to stop
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
}


def build(plan: Plan, deployed: Mapping[str, Deployed], is_local: bool) -> Application:
    """`deployed` is what the cluster runs now, by the deployment's name."""
    config, storage = plan.config, plan.storage
    pools = {
        pool.name: _replicas(plan, base, pool, deployed.get(f"pool-{pool.name}", Deployed()))
        for base in config.bases
        for pool in base.pools
    }
    intake = serve.deployment(
        name="intake",
        ray_actor_options={"num_cpus": 0, "label_selector": config.intake.node_labels},
        graceful_shutdown_timeout_s=config.gateway.drain_s + CLEAN_UP_S,
        **COMMON,
    )(Intake)
    intake = versioned(intake, versions.of_intake(plan, deployed.get("intake", Deployed())))
    gateways, before = config.gateway, deployed.get("gateway", Deployed())
    gateway = serve.deployment(
        name="gateway",
        user_config=[base.model_dump(mode="json") for base in config.bases],
        health_check_timeout_s=_health_timeout_s(min(pool.stall_s for pool in config.pools)),
        **gateway_placement(gateways, before.running, is_local),
        **_lifetime_options(plan, gateways, before.running > 0, gateways.notice_s),
        **COMMON,
    )(Gateway)
    sources = [(base, plan.hub_tokens[base.id]) for base in config.bases]
    # Only where it is needed, since another program could then take some of their connections.
    shares_ports = gateways.max_replicas > 1 or not is_local
    return versioned(gateway, versions.of_gateways(plan, before)).bind(
        config, storage, plan.admin_key_hash, intake.bind(storage, sources), pools, shares_ports
    )


def replica_options(pool: Pool) -> dict[str, Any]:
    """One actor asks for all of a replica's devices, so they are on one node and go together."""
    hardware = HARDWARE[pool.hardware]
    devices = {hardware.resource: pool.tensor_parallel} if hardware.resource else {}
    return {
        "num_cpus": pool.num_cpus,
        "num_gpus": devices.pop("GPU", 0),  # Ray takes this one resource under another name
        "resources": devices,
        "label_selector": pool.node_labels,
        "runtime_env": {"env_vars": REPLICA_ENVIRONMENT | hardware.environment | pool.env},
    }


def gateway_placement(gateways: Gateways, running: int, is_local: bool) -> dict[str, Any]:
    is_single = gateways.max_replicas == 1
    on_the_head = is_single and not gateways.node_labels  # for clients to find
    options: dict[str, Any] = {
        "ray_actor_options": {
            "num_cpus": 0,
            "resources": HEAD_NODE if on_the_head else {},
            "label_selector": gateways.node_labels,
            "runtime_env": {"env_vars": GATEWAY_ENVIRONMENT},
        }
    }
    if not (is_single or is_local):  # so that a load balancer gives each the same share
        options["max_replicas_per_node"] = 1
    # A lone gateway waits for its successor. Several take turns, as there may be no spare node.
    if is_single or (gateways.min_replicas == 1 and running == 1):
        options["max_surge_percent"] = ONE_MORE
    return options


def _health_timeout_s(stall_s: float) -> float:
    return max(stall_s / HEALTH_STRIKES, SLOWEST_HEALTHY_S)


def _lifetime_options(
    plan: Plan, size: Scaled, keeps_size: bool, notice_s: float = 0
) -> dict[str, Any]:
    return size_options(size, keeps_size, plan.build_id) | {
        "graceful_shutdown_timeout_s": notice_s + size.drain_s + CLEAN_UP_S
    }


def _replicas(plan: Plan, base: BaseSource, pool: Pool, before: Deployed) -> Application:
    version = versions.of_pool(plan, base, pool, before)
    # A sleeping pool is woken only to try settings that are new to it.
    keeps_size = before.running > 0 or before.version == version
    deployment = serve.deployment(
        name=f"pool-{pool.name}",
        ray_actor_options=replica_options(pool),
        request_router_config=pinning_router(),
        health_check_timeout_s=_health_timeout_s(pool.stall_s),
        max_surge_percent=ONE_MORE if pool.start_first else 0,
        **_lifetime_options(plan, pool, keeps_size),
        **COMMON,
    )(Replica)
    return versioned(deployment, version).bind(base, pool, plan.storage, plan.hub_tokens[base.id])
