"""Builds the Ray Serve application (gateways, intake and each pool's replicas) and deploys it."""

import hashlib
import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict
from importlib import metadata
from typing import Any

from ray import serve
from ray.serve import Application
from ray.serve.schema import ApplicationStatus

from lorafleet.errors import ConfigurationError, LorafleetError
from lorafleet_cluster.config import GatewayConfig
from lorafleet_cluster.gateway.deployment import Gateway
from lorafleet_cluster.ray_compat import (
    CONTROLLER_OPTIONS,
    GATEWAY_ENVIRONMENT,
    HEAD_NODE,
    HEALTH_CHECK_FAILURE_THRESHOLD,
    REPLICA_ENVIRONMENT,
    RunningDeployment,
    pinning_router,
    running_deployments,
    with_version,
)
from lorafleet_cluster.serve.autoscaling import scaling_options
from lorafleet_cluster.serve.spec import FleetSpec
from lorafleet_deployments.config import BaseSource, Pool, Scaled
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_deployments.intake.deployment import Intake
from lorafleet_deployments.replica.deployment import Replica

# The Ray Serve application: gateways in front of intake and each pool's replicas.


APP_NAME = "lorafleet"
CLEANUP_S = 20
ONE_MORE = 1  # percent, which Serve rounds up to a whole replica
SLOWEST_HEALTHY_S = 5  # to answer a health check, on a machine with no core to spare

COMMON: dict[str, Any] = {
    "max_ongoing_requests": 10_000,  # requests wait in our own queues, where adapters are known
    "health_check_period_s": 2,
    "graceful_shutdown_wait_loop_s": 1,  # for calls that were on their way when it began to stop
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
}


def build_app(
    plan: FleetSpec, deployed: Mapping[str, RunningDeployment], is_local: bool
) -> Application:
    """`deployed` is what the cluster runs now, by the deployment's name."""
    config, storage = plan.config, plan.storage
    pools = {
        pool.name: _replicas(
            plan, base, pool, deployed.get(f"pool-{pool.name}", RunningDeployment())
        )
        for base in config.bases
        for pool in base.pools
    }
    intake = serve.deployment(
        name="intake",
        ray_actor_options={"num_cpus": 0, "label_selector": config.intake.node_labels},
        graceful_shutdown_timeout_s=config.gateway.drain_s + CLEANUP_S,
        **COMMON,
    )(Intake)
    intake = with_version(intake, intake_version(plan, deployed.get("intake", RunningDeployment())))
    gateways, before = config.gateway, deployed.get("gateway", RunningDeployment())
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
    return with_version(gateway, gateway_version(plan, before)).bind(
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


def gateway_placement(gateways: GatewayConfig, running: int, is_local: bool) -> dict[str, Any]:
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
    return max(stall_s / HEALTH_CHECK_FAILURE_THRESHOLD, SLOWEST_HEALTHY_S)


def _lifetime_options(
    plan: FleetSpec, size: Scaled, keeps_size: bool, notice_s: float = 0
) -> dict[str, Any]:
    return scaling_options(size, keeps_size, plan.build_id) | {
        "graceful_shutdown_timeout_s": notice_s + size.drain_s + CLEANUP_S
    }


def _replicas(
    plan: FleetSpec, base: BaseSource, pool: Pool, before: RunningDeployment
) -> Application:
    version = pool_version(plan, base, pool, before)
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
    return with_version(deployment, version).bind(
        base, pool, plan.storage, plan.hub_tokens[base.id]
    )


# Each deployment's version. Serve replaces its replicas when that changes, and only then.


def pool_version(plan: FleetSpec, base: BaseSource, pool: Pool, before: RunningDeployment) -> str:
    settings = pool.model_dump(exclude={*Scaled.model_fields, "start_first"})
    return _version(plan, before, _without_pools(base), settings, plan.hub_tokens[base.id])


def intake_version(plan: FleetSpec, before: RunningDeployment) -> str:
    bases = {base.id: _without_pools(base) for base in plan.config.bases}
    return _version(plan, before, bases, plan.hub_tokens)


def gateway_version(plan: FleetSpec, before: RunningDeployment) -> str:
    """A running gateway takes new settings for its pools, but has a handle for each from birth."""
    settings = plan.config.model_dump(exclude={"bases", "retired_bases", "intake", "data_dir"})
    pools = [(base.id, [pool.name for pool in base.pools]) for base in plan.config.bases]
    return _version(plan, before, settings, pools, plan.admin_key_hash, plan.certificate)


def _without_pools(base: BaseSource) -> object:
    return base.model_dump(exclude={"pools", "known_as", "accept"})  # only gateways read those two


def _version(plan: FleetSpec, before: RunningDeployment, *identity: object) -> str:
    identity = (metadata.version("lorafleet"), asdict(plan.storage), *identity)
    text = json.dumps(identity, sort_keys=True, default=str)
    version = hashlib.sha256(text.encode()).hexdigest()[:16]
    if not before.version.startswith(version):
        return version
    # Serve tries a version that has failed no more, even if the cause has been mended.
    return f"{version}-{uuid.uuid4().hex[:8]}" if before.has_failed else before.version


# Puts the application on the connected Ray cluster, and waits until it serves.


# How one of our errors ends the traceback in a deployment's status.
OUR_ERROR = re.compile(r".*^lorafleet\.errors\.ConfigurationError: (.*)", re.MULTILINE | re.DOTALL)
STILL_DEPLOYED = " The fleet or one of its pools may be down until you mend this and deploy again."


def deploy(plan: FleetSpec, say: Callable[[str], None], is_local: bool = False) -> None:
    logging.disable(logging.INFO)  # Serve resets its own logger's level at each call
    serve.start(
        proxy_location="Disabled",
        logging_config={"log_level": "ERROR"},
        controller_options=CONTROLLER_OPTIONS,
    )
    before = serve.status().applications.get(APP_NAME)
    old_messages = {each.message for each in before.deployments.values()} if before else set()
    app = build_app(plan, running_deployments(APP_NAME), is_local)
    target = serve.RunTarget(app, APP_NAME, route_prefix=None)
    serve.run_many([target], wait_for_applications_running=False)

    said: set[str] = set()
    while (status := serve.status().applications[APP_NAME]).status != ApplicationStatus.RUNNING:
        messages = [deployment.message for deployment in status.deployments.values()]
        for message in set(messages) - old_messages:
            # Serve would try again, but a wrong configuration stays wrong.
            if cause := OUR_ERROR.match(message):
                raise ConfigurationError(cause[1].strip() + STILL_DEPLOYED * (not is_local))
            waiting = message.partition("Total resources available")[0]
            # On one machine it means only a slow start, as devices and labels were checked.
            if "to be scheduled" in waiting and waiting not in said and not is_local:
                said.add(waiting)
                say(message)
        if status.status == ApplicationStatus.DEPLOY_FAILED:
            raise LorafleetError("\n".join(["The fleet did not start.", status.message, *messages]))
        time.sleep(0.2)
