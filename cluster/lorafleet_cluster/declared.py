"""Checks a configuration that was declared to Serve, and adds this node's secrets to it."""

import asyncio
import logging
import os
import time
import uuid
from dataclasses import replace
from typing import Any

from lorafleet.errors import ConfigurationError, UnavailableError
from lorafleet_cluster import admin_key, preflight
from lorafleet_cluster.config import validate
from lorafleet_cluster.plan import Plan, shared_storage

REDIS_PATIENCE_S = 300  # it may be starting too, and nothing tries a failed build again
RETRY_GAP_S = 1
MOST_LINES = 20  # of warnings in an error, which KubeRay copies into a Kubernetes object

log = logging.getLogger("ray.serve")


def unchecked_plan(settings: dict[str, Any]) -> Plan:
    if "redis_url" in settings:
        raise ConfigurationError(
            "Serve shows its arguments in logs and in its status. Leave out `redis_url`, and set "
            "LORAFLEET_REDIS_URL on the head node."
        )
    config, key = validate(settings), admin_key.configured()
    if not (key and os.environ.get("LORAFLEET_REDIS_URL")):
        raise ConfigurationError(
            "Set LORAFLEET_REDIS_URL and LORAFLEET_ADMIN_KEY on the head node."
        )
    return replace(Plan.of(config, shared_storage(config), key), build_id=uuid.uuid4().hex)


def make_plan(settings: dict[str, Any]) -> Plan:
    """Checked against the fleet's data."""
    plan = unchecked_plan(settings)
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


def _check(plan: Plan) -> None:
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
