"""Graceful shutdown of a local fleet: drains its gateways before Ray is killed.

Deleting the application would not do: Serve stops replicas under the gateways' queued requests.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray import serve

from lorafleet_cluster.config import GatewayConfig
from lorafleet_cluster.local.processes import POLL_S, RAY_CORE, ProcessTree
from lorafleet_cluster.ray_compat import RunningDeployment, running_deployments
from lorafleet_cluster.serve.app import APP_NAME, CLEANUP_S

CALL_TIMEOUT_S = 3


def stop_gateways(
    settings: GatewayConfig,
    processes: ProcessTree,
    is_urgent: Callable[[], bool],
    echo: Callable[[str], None],
) -> None:
    """Drain the gateways until `is_urgent` or `drain_s`, then abort the rest and flush usage."""
    # No notice unless it is configured, since a local fleet seldom has a load balancer to tell.
    notice_s = settings.notice_s if "notice_s" in settings.model_fields_set else 0
    deadline = time.monotonic() + notice_s + settings.drain_s
    failures: list[object] = []

    def may_wait() -> bool:
        return time.monotonic() < deadline and not is_urgent() and not processes.exited()

    def stop() -> None:
        try:
            failures.extend(_drain_and_stop(notice_s, may_wait))
        except Exception as error:
            failures.append(error)

    logging.disable()  # a new handle probes in the background, and complains as the cluster ends
    thread = threading.Thread(target=stop, daemon=True)  # Serve waits for ever if Ray has died
    thread.start()
    while thread.is_alive() and may_wait():
        thread.join(POLL_S)
    final_deadline = time.monotonic() + CALL_TIMEOUT_S + CLEANUP_S
    while (
        thread.is_alive()
        and time.monotonic() < final_deadline
        and not processes.exited() & RAY_CORE
    ):
        thread.join(POLL_S)
    if thread.is_alive() or failures:
        cause = repr(failures[0]) if failures else "Ray gave no answer."
        echo(f"The last second's usage may be lost: {cause}")


def _drain_and_stop(notice_s: float, may_wait: Callable[[], bool]) -> list[Exception]:
    """Fail readiness, drain and stop. Return the errors of gateways that did not stop cleanly."""
    if notice_s and may_wait():
        with suppress(TimeoutError):
            _broadcast("fail_readiness", CALL_TIMEOUT_S)
        until = time.monotonic() + notice_s
        while time.monotonic() < until and may_wait():
            time.sleep(POLL_S)
    while may_wait():
        with suppress(TimeoutError):
            results = _broadcast("drain", CALL_TIMEOUT_S)
            # One that has died has no work left. One that hangs is soon killed by Serve.
            if not any(each is False or isinstance(each, TimeoutError) for each in results):
                break
    return [each for each in _broadcast("stop", CLEANUP_S) if isinstance(each, Exception)]


def _broadcast(method: str, timeout_s: float) -> list[Any]:
    """Call a method on every gateway, and return each one's result or exception."""
    gateway = running_deployments(APP_NAME).get("gateway", RunningDeployment())
    if not gateway.running:  # Serve would wait for one
        return []
    responses = serve.get_app_handle(APP_NAME).broadcast(method)
    return responses.results(timeout_s=timeout_s, return_exceptions=True)
