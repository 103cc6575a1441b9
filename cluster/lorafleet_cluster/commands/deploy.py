"""`lorafleet serve --ray-address`: deploys on a running Ray cluster, and leaves the fleet there."""

import asyncio
import logging
import os
from collections.abc import Callable

from lorafleet.errors import ConfigurationError, UnavailableError
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.environment import NO_TELEMETRY
from lorafleet_cluster.serve import preflight
from lorafleet_cluster.serve.spec import FleetSpec, resolve_admin_key, shared_storage


def run(config: FleetConfig, ray_address: str, echo: Callable[[str], None]) -> None:
    """Check the configuration, deploy it, and return once it serves."""
    storage = shared_storage(config)
    if ray_address == "local":  # Ray would start a cluster, with none of our precautions
        raise ConfigurationError("For a fleet on this machine, leave out --ray-address.")
    key, key_hint = resolve_admin_key(config.data_dir.expanduser(), config.grpc_port)
    spec = FleetSpec.of(config, storage, key)
    asyncio.run(preflight.check_for_cluster(spec, echo))

    os.environ.update(NO_TELEMETRY)
    import ray  # only now, since it reads some of those on import

    from lorafleet_cluster.ray_compat import IsolatedJobConfig
    from lorafleet_cluster.serve.app import deploy

    try:
        ray.init(
            ray_address,
            logging_level=logging.ERROR,
            log_to_driver=False,
            job_config=IsolatedJobConfig(),
        )
    except (ConnectionError, ValueError) as error:
        raise UnavailableError(
            f"Cannot reach Ray at {ray_address}. Run this on one of its nodes. {error}"
        ) from error
    try:
        echo(f"Deploying on {ray_address}")
        deploy(spec, echo)
    finally:
        ray.shutdown()
    echo(
        f"Ready. The fleet stays on the cluster, with its gateways on {config.gateway.host}.\n"
        f"  gRPC  port {config.grpc_port}\n"
        f"  HTTP  port {config.http_port}, with the console at /console\n"
        f"  key   {key_hint}"
    )
