"""Builds the application for a Serve config, such as KubeRay's, whose `import_path` names it."""

from collections.abc import Callable
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayTaskError
from ray.serve import Application
from ray.serve.exceptions import RayServeException

from lorafleet.errors import ConfigurationError, LorafleetError
from lorafleet_cluster import app
from lorafleet_cluster.declared import make_plan, unchecked_plan
from lorafleet_cluster.plan import Plan
from lorafleet_cluster.ray_internals import HEAD_NODE, accepted_settings, deployed, note_accepted

Settings = dict[str, Any]


def build(args: Settings) -> Application:
    """`args` is what `lorafleet serve --config` reads."""
    try:
        plan = _on_the_head(make_plan, args)
    except LorafleetError as error:
        return _as_before(str(error))
    fleet = app.build(plan, deployed(app.APP_NAME), is_local=False)
    note_accepted(args)
    return fleet


def _as_before(reason: str) -> Application:
    """After a build that fails, Serve scales and wakes nothing. So the one before is redone."""
    running, settings = deployed(app.APP_NAME), accepted_settings()
    if not (running and settings):
        raise RayServeException(reason) from None  # Serve shows this kind with no traceback
    refusal = serve.deployment(
        name="refused",
        ray_actor_options={"num_cpus": 0, "resources": HEAD_NODE},
        max_constructor_retry_count=1,
    )(Refusal)
    fleet = app.build(_on_the_head(unchecked_plan, settings), running, is_local=False)
    return refusal.bind(reason, fleet)


class Refusal:
    """Fails to start, which puts the reason in the application's status."""

    def __init__(self, reason: str, fleet: object) -> None:
        raise ConfigurationError(f"The fleet keeps its last accepted configuration. {reason}")


def _on_the_head(planner: Callable[[Settings], Plan], settings: Settings) -> Plan:
    """Serve may build on any node, and only the head has the secrets."""
    task = ray.remote(num_cpus=0, resources=HEAD_NODE, max_calls=1)(planner)
    try:
        return ray.get(task.remote(settings))
    except RayTaskError as error:
        if isinstance(error.cause, LorafleetError):
            raise error.cause from None
        raise
