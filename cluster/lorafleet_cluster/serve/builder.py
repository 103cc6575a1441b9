"""The application builder that a Serve config, such as KubeRay's, names as its `import_path`."""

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
from lorafleet_cluster.serve import app, preflight, spec
from lorafleet_cluster.serve.spec import FleetSpec, shared_storage

# Builds the application for a Serve config, such as KubeRay's, whose `import_path` names it.


Settings = dict[str, Any]


def build(args: Settings) -> Application:
    """`args` is what `lorafleet serve --config` reads."""
    try:
        plan = _on_the_head(checked_spec, args)
    except LorafleetError as error:
        return _as_before(str(error))
    fleet = app.build_app(plan, running_deployments(app.APP_NAME), is_local=False)
    save_accepted_settings(args)
    return fleet


def _as_before(reason: str) -> Application:
    """After a build that fails, Serve scales and wakes nothing. So the one before is redone."""
    running, settings = running_deployments(app.APP_NAME), load_accepted_settings()
    if not (running and settings):
        raise RayServeException(reason) from None  # Serve shows this kind with no traceback
    refusal = serve.deployment(
        name="refused",
        ray_actor_options={"num_cpus": 0, "resources": HEAD_NODE},
        max_constructor_retry_count=1,
    )(Refusal)
    fleet = app.build_app(_on_the_head(unchecked_spec, settings), running, is_local=False)
    return refusal.bind(reason, fleet)


class Refusal:
    """Fails to start, which puts the reason in the application's status."""

    def __init__(self, reason: str, fleet: object) -> None:
        raise ConfigurationError(f"The fleet keeps its last accepted configuration. {reason}")


def _on_the_head(planner: Callable[[Settings], FleetSpec], settings: Settings) -> FleetSpec:
    """Serve may build on any node, and only the head has the secrets."""
    task = ray.remote(num_cpus=0, resources=HEAD_NODE, max_calls=1)(planner)
    try:
        return ray.get(task.remote(settings))
    except RayTaskError as error:
        if isinstance(error.cause, LorafleetError):
            raise error.cause from None
        raise


# Checks a configuration that was declared to Serve, and adds this node's secrets to it.


REDIS_PATIENCE_S = 300  # it may be starting too, and nothing tries a failed build again
RETRY_GAP_S = 1
MOST_LINES = 20  # of warnings in an error, which KubeRay copies into a Kubernetes object

log = logging.getLogger("ray.serve")


def unchecked_spec(settings: dict[str, Any]) -> FleetSpec:
    if "redis_url" in settings:
        raise ConfigurationError(
            "Serve shows its arguments in logs and in its status. Leave out `redis_url`, and set "
            "LORAFLEET_REDIS_URL on the head node."
        )
    config, key = validate_config(settings), spec.admin_key_from_env()
    if not (key and os.environ.get("LORAFLEET_REDIS_URL")):
        raise ConfigurationError(
            "Set LORAFLEET_REDIS_URL and LORAFLEET_ADMIN_KEY on the head node."
        )
    return replace(FleetSpec.of(config, shared_storage(config), key), build_id=uuid.uuid4().hex)


def checked_spec(settings: dict[str, Any]) -> FleetSpec:
    """Checked against the fleet's data."""
    plan = unchecked_spec(settings)
    deadline = time.monotonic() + REDIS_PATIENCE_S
    while True:
        try:
            _check(plan)
            return plan
        except UnavailableError as error:
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"Redis was not usable for {REDIS_PATIENCE_S} s. Check LORAFLEET_REDIS_URL, "
                    f"then change any setting to deploy again. ({error})"
                ) from None
            log.warning("Waiting for Redis: %s", error)
            time.sleep(RETRY_GAP_S)


def _check(plan: FleetSpec) -> None:
    lines: list[str] = []

    def say(warning: str) -> None:
        log.warning(warning)
        lines.extend(warning.splitlines())

    try:
        asyncio.run(preflight.check_for_cluster(plan, say))
    except ConfigurationError as error:
        if len(lines) > MOST_LINES:
            lines[MOST_LINES:] = [f"  and {len(lines) - MOST_LINES} more"]
        raise ConfigurationError("\n".join([*lines, str(error)])) from None
