"""The Ray Serve application: gateways in front of intake and each pool's replicas."""

from typing import Any

from ray import serve
from ray.serve import Application

from cluster.config import FleetConfig
from cluster.gateway.deployment import Gateway
from cluster.ray_internals import GATEWAY_ENVIRONMENT, pinning_router
from deployments.intake.deployment import Intake
from deployments.replica import Replica
from deployments.settings import BaseSource, Pool, Storage

APP_NAME = "lorafleet"

COMMON: dict[str, Any] = {
    "max_ongoing_requests": 10_000,  # requests wait in our own queues, where adapters are known
    "health_check_period_s": 2,
    "graceful_shutdown_timeout_s": 120,  # long enough for a stream to finish
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
}


def build(config: FleetConfig, storage: Storage, host: str, admin_key_hash: str) -> Application:
    pools = {
        pool.name: _replicas(base, pool, storage) for base in config.bases for pool in base.pools
    }
    intake = serve.deployment(name="intake", ray_actor_options={"num_cpus": 0}, **COMMON)(Intake)
    gateway = serve.deployment(
        name="gateway",
        max_replicas_per_node=1,  # each takes the same two ports
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": GATEWAY_ENVIRONMENT}},
        **COMMON,
    )(Gateway)
    return gateway.bind(config, storage, host, admin_key_hash, intake.bind(storage), pools)


def _replicas(base: BaseSource, pool: Pool, storage: Storage) -> Application:
    deployment = serve.deployment(
        name=f"pool-{pool.name}",
        num_replicas=pool.replicas,
        ray_actor_options={"num_cpus": pool.cpus or 1},
        request_router_config=pinning_router(),
        **COMMON,
    )(Replica)
    return deployment.bind(base, pool, storage)
