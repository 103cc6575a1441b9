"""Builds the Ray Serve application (gateways, intake and each pool's replicas) and deploys it.

Each deployment has its own version: a hash of the settings that it cannot take on while it runs.
Serve replaces its replicas when that changes, and only then.
"""

import hashlib
import json
import logging
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict
from importlib import metadata
from typing import Any

from ray import serve
from ray.serve import Application
from ray.serve.schema import ApplicationStatus

from lorafleet.errors import ConfigurationError, LorafleetError
from lorafleet_cluster.config import GatewayConfig
from lorafleet_cluster.environment import SAFE_PATH
from lorafleet_cluster.gateway.deployment import Gateway
from lorafleet_cluster.ray_compat import (
    CONTROLLER_OPTIONS,
    GATEWAY_ENVIRONMENT,
    HEAD_NODE,
    HEALTH_CHECK_FAILURE_THRESHOLD,
    REPLICA_ENVIRONMENT,
    RunningDeployment,
    application_status,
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

APP_NAME = "lorafleet"
CLEANUP_S = 20  # for a replica to close, after its requests have drained
SURGE_BY_ONE = 1  # percent, which Serve rounds up to a whole replica
MIN_HEALTH_TIMEOUT_S = 5  # enough for a machine with no core to spare

COMMON_OPTIONS: dict[str, Any] = {
    "max_ongoing_requests": 10_000,  # requests wait in our own queues, where adapters are known
    "health_check_period_s": 2,
    "graceful_shutdown_wait_loop_s": 1,  # for calls that were on their way when it began to stop
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
}

# How one of our errors ends the traceback in a deployment's status.
CONFIGURATION_ERROR = re.compile(
    r".*^lorafleet\.errors\.ConfigurationError: (.*)", re.MULTILINE | re.DOTALL
)
STILL_DEPLOYED = " The fleet or one of its pools may be down until you mend this and deploy again."


def deploy(spec: FleetSpec, echo: Callable[[str], None], is_local: bool = False) -> None:
    """Deploy the application on the connected Ray cluster, and wait until it serves."""
    logging.disable(logging.INFO)  # Serve resets its own logger's level at each call
    serve.start(
        proxy_location="Disabled",
        logging_config={"log_level": "ERROR"},
        controller_options=CONTROLLER_OPTIONS,
    )
    old_messages = {each.message for each in application_status(APP_NAME).deployment_statuses}
    app = build_app(spec, running_deployments(APP_NAME), is_local)
    target = serve.RunTarget(app, APP_NAME, route_prefix=None)
    serve.run_many([target], wait_for_applications_running=False)
    _wait_until_running(old_messages, echo, is_local)


def _wait_until_running(
    old_messages: set[str], echo: Callable[[str], None], is_local: bool
) -> None:
    """Poll Serve's status, ignoring the `old_messages` that an earlier deploy left in it."""
    shown: set[str] = set()
    while (status := application_status(APP_NAME)).app_status.status != ApplicationStatus.RUNNING:
        messages = [deployment.message for deployment in status.deployment_statuses]
        for message in set(messages) - old_messages:
            # Serve would try again, but a wrong configuration stays wrong.
            if cause := CONFIGURATION_ERROR.match(message):
                raise ConfigurationError(cause[1].strip() + STILL_DEPLOYED * (not is_local))
            waiting = message.partition("Total resources available")[0]
            # On one machine it means only a slow start, as devices and labels were checked.
            if "to be scheduled" in waiting and waiting not in shown and not is_local:
                shown.add(waiting)
                echo(message)
        if status.app_status.status == ApplicationStatus.DEPLOY_FAILED:
            lines = ["The fleet did not start.", status.app_status.message, *messages]
            raise LorafleetError("\n".join(lines))
        time.sleep(0.2)


def build_app(
    spec: FleetSpec, deployed: Mapping[str, RunningDeployment], is_local: bool
) -> Application:
    """Build the application. `deployed` is what the cluster runs now, by deployment name."""
    config = spec.config
    current = defaultdict(RunningDeployment, deployed)
    pools = {
        pool.name: _bind_pool(spec, base, pool, current[f"pool-{pool.name}"])
        for base in config.bases
        for pool in base.pools
    }
    intake = _bind_intake(spec, current["intake"])
    return _bind_gateway(spec, intake, pools, current["gateway"], is_local)


def _bind_gateway(
    spec: FleetSpec,
    intake: Application,
    pools: dict[str, Application],
    current: RunningDeployment,
    is_local: bool,
) -> Application:
    config, gateways = spec.config, spec.config.gateway
    deployment = serve.deployment(
        name="gateway",
        user_config=[base.model_dump(mode="json") for base in config.bases],
        health_check_timeout_s=_health_timeout_s(min(pool.stall_s for pool in config.pools)),
        **gateway_placement(gateways, current.running, is_local),
        **_lifetime_options(spec, gateways, current.running > 0, gateways.notice_s),
        **COMMON_OPTIONS,
    )(Gateway)
    # Only where it is needed, since another program could then take some of their connections.
    shares_ports = gateways.max_replicas > 1 or not is_local
    return with_version(deployment, gateway_version(spec, current)).bind(
        config, spec.storage, spec.admin_key_hash, intake, pools, shares_ports
    )


def _bind_intake(spec: FleetSpec, current: RunningDeployment) -> Application:
    config = spec.config
    deployment = serve.deployment(
        name="intake",
        ray_actor_options={"num_cpus": 0, "label_selector": config.intake.node_labels},
        graceful_shutdown_timeout_s=config.gateway.drain_s + CLEANUP_S,
        **COMMON_OPTIONS,
    )(Intake)
    sources = [(base, spec.hub_tokens[base.id]) for base in config.bases]
    return with_version(deployment, intake_version(spec, current)).bind(spec.storage, sources)


def _bind_pool(
    spec: FleetSpec, base: BaseSource, pool: Pool, current: RunningDeployment
) -> Application:
    version = pool_version(spec, base, pool, current)
    # A sleeping pool is woken only to try settings that are new to it.
    keeps_size = current.running > 0 or current.version == version
    deployment = serve.deployment(
        name=f"pool-{pool.name}",
        ray_actor_options=replica_options(pool),
        request_router_config=pinning_router(),
        health_check_timeout_s=_health_timeout_s(pool.stall_s),
        max_surge_percent=SURGE_BY_ONE if pool.start_first else 0,
        **_lifetime_options(spec, pool, keeps_size),
        **COMMON_OPTIONS,
    )(Replica)
    return with_version(deployment, version).bind(
        base, pool, spec.storage, spec.hub_tokens[base.id]
    )


def gateway_placement(gateways: GatewayConfig, running: int, is_local: bool) -> dict[str, Any]:
    """Return the options that decide where gateways run, and how a rollout replaces them."""
    is_single = gateways.max_replicas == 1
    on_the_head = is_single and not gateways.node_labels  # where clients can find it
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
        options["max_surge_percent"] = SURGE_BY_ONE
    return options


def replica_options(pool: Pool) -> dict[str, Any]:
    """Return the Ray actor options for one replica of a pool.

    One actor asks for all of a replica's devices, so they are on one node and are freed together.
    """
    hardware = HARDWARE[pool.hardware]
    devices = {hardware.resource: pool.tensor_parallel} if hardware.resource else {}
    env_vars = REPLICA_ENVIRONMENT | SAFE_PATH | hardware.environment | pool.env
    return {
        "num_cpus": pool.num_cpus,
        "num_gpus": devices.pop("GPU", 0),  # Ray takes this one resource under another name
        "resources": devices,
        "label_selector": pool.node_labels,
        "runtime_env": {"env_vars": env_vars},
    }


def _lifetime_options(
    spec: FleetSpec, size: Scaled, keeps_size: bool, notice_s: float = 0
) -> dict[str, Any]:
    return scaling_options(size, keeps_size, spec.build_id) | {
        "graceful_shutdown_timeout_s": notice_s + size.drain_s + CLEANUP_S
    }


def _health_timeout_s(stall_s: float) -> float:
    return max(stall_s / HEALTH_CHECK_FAILURE_THRESHOLD, MIN_HEALTH_TIMEOUT_S)


def pool_version(spec: FleetSpec, base: BaseSource, pool: Pool, current: RunningDeployment) -> str:
    settings = pool.model_dump(exclude={*Scaled.model_fields, "start_first"})
    return _version(spec, current, _without_pools(base), settings, spec.hub_tokens[base.id])


def intake_version(spec: FleetSpec, current: RunningDeployment) -> str:
    bases = {base.id: _without_pools(base) for base in spec.config.bases}
    return _version(spec, current, bases, spec.hub_tokens)


def gateway_version(spec: FleetSpec, current: RunningDeployment) -> str:
    """Hash the gateway's settings.

    Of the pools, only the names count: a running gateway takes on their new settings, but gets its
    handles to them only when it starts.
    """
    settings = spec.config.model_dump(exclude={"bases", "retired_bases", "intake", "data_dir"})
    pools = [(base.id, [pool.name for pool in base.pools]) for base in spec.config.bases]
    return _version(spec, current, settings, pools, spec.admin_key_hash, spec.certificate)


def _without_pools(base: BaseSource) -> object:
    return base.model_dump(exclude={"pools", "known_as", "accept"})  # only gateways read those two


def _version(spec: FleetSpec, current: RunningDeployment, *identity: object) -> str:
    identity = (metadata.version("lorafleet"), asdict(spec.storage), *identity)
    text = json.dumps(identity, sort_keys=True, default=str)
    version = hashlib.sha256(text.encode()).hexdigest()[:16]
    if not current.version.startswith(version):
        return version
    # Serve never retries a version that has failed, even once the cause is fixed.
    return f"{version}-{uuid.uuid4().hex[:8]}" if current.has_failed else current.version
