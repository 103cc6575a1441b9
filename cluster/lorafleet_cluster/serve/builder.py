"""The application builder that a Serve config, such as KubeRay's, names as its `import_path`.

`lorafleet_cluster.serve.builder:build` is a public name: operators write it in their own configs.
"""

import asyncio
import logging
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayTaskError
from ray.serve import Application
from ray.serve.exceptions import RayServeException

from lorafleet.errors import ConfigurationError, LorafleetError, UnavailableError
from lorafleet_cluster.config import validate_config
from lorafleet_cluster.ray_compat import (
    HEAD_NODE,
    load_accepted_settings,
    running_deployments,
    save_accepted_settings,
)
from lorafleet_cluster.serve import app, preflight
from lorafleet_cluster.serve.spec import FleetSpec, admin_key_from_env, shared_storage

RawConfig = dict[str, Any]

REDIS_WAIT_S = 300  # it may be starting too, and nothing tries a failed build again
RETRY_INTERVAL_S = 1
MAX_WARNING_LINES = 20  # of warnings in an error, which KubeRay copies into a Kubernetes object

logger = logging.getLogger("ray.serve")


def build(args: RawConfig) -> Application:
    """Build the application from `args`, which is what `lorafleet serve --config` reads.

    If `args` is invalid, the last valid configuration keeps running and Serve's status shows the
    error.
    """
    try:
        spec = _run_on_head(checked_spec, args)
    except LorafleetError as error:
        return _rebuild_last_accepted(str(error))
    fleet = app.build_app(spec, running_deployments(app.APP_NAME), is_local=False)
    save_accepted_settings(args)
    return fleet


def _rebuild_last_accepted(reason: str) -> Application:
    """Build the last valid configuration again, plus a deployment that fails with `reason`.

    Simply raising would not do: after a failed build, Serve neither scales nor wakes any pool.
    """
    running, settings = running_deployments(app.APP_NAME), load_accepted_settings()
    if not (running and settings):
        raise RayServeException(reason) from None  # Serve shows this kind with no traceback
    refusal = serve.deployment(
        name="refused",
        ray_actor_options={"num_cpus": 0, "resources": HEAD_NODE},
        max_constructor_retry_count=1,
    )(RejectedConfig)
    fleet = app.build_app(_run_on_head(unchecked_spec, settings), running, is_local=False)
    return refusal.bind(reason, fleet)


class RejectedConfig:
    """Fails to start, which puts the reason in the application's status."""

    def __init__(self, reason: str, fleet: object) -> None:
        raise ConfigurationError(f"The fleet keeps its last accepted configuration. {reason}")


def _run_on_head(make_spec: Callable[[RawConfig], FleetSpec], settings: RawConfig) -> FleetSpec:
    """Call `make_spec` on the head node. Serve may build anywhere, but only it has the secrets."""
    task = ray.remote(num_cpus=0, resources=HEAD_NODE, max_calls=1)(make_spec)
    try:
        return ray.get(task.remote(settings))
    except RayTaskError as error:
        if isinstance(error.cause, LorafleetError):
            raise error.cause from None
        raise


def unchecked_spec(settings: RawConfig) -> FleetSpec:
    """Validate the configuration, and add this node's secrets to it."""
    if "redis_url" in settings:
        raise ConfigurationError(
            "Serve shows its arguments in logs and in its status. Leave out `redis_url`, and set "
            "LORAFLEET_REDIS_URL on the head node."
        )
    config, key = validate_config(settings), admin_key_from_env()
    if not (key and os.environ.get("LORAFLEET_REDIS_URL")):
        raise ConfigurationError(
            "Set LORAFLEET_REDIS_URL and LORAFLEET_ADMIN_KEY on the head node."
        )
    return replace(FleetSpec.of(config, shared_storage(config), key), build_id=uuid.uuid4().hex)


def checked_spec(settings: RawConfig) -> FleetSpec:
    """Like `unchecked_spec`, and then run the preflight checks, waiting for Redis if needed."""
    spec = unchecked_spec(settings)
    deadline = time.monotonic() + REDIS_WAIT_S
    while True:
        try:
            _preflight(spec)
            return spec
        except UnavailableError as error:
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"Redis was not usable for {REDIS_WAIT_S} s. Check LORAFLEET_REDIS_URL, "
                    f"then change any setting to deploy again. ({error})"
                ) from None
            logger.warning("Waiting for Redis: %s", error)
            time.sleep(RETRY_INTERVAL_S)


def _preflight(spec: FleetSpec) -> None:
    """Run the preflight checks, and put their warnings in any error that they raise."""
    lines: list[str] = []

    def echo(warning: str) -> None:
        logger.warning(warning)
        lines.extend(warning.splitlines())

    try:
        asyncio.run(preflight.check_for_cluster(spec, echo))
    except ConfigurationError as error:
        if len(lines) > MAX_WARNING_LINES:
            lines[MAX_WARNING_LINES:] = [f"  and {len(lines) - MAX_WARNING_LINES} more"]
        raise ConfigurationError("\n".join([*lines, str(error)])) from None
