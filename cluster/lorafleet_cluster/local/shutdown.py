"""Lets a local fleet's gateways finish their work and record its usage, before Ray is ended.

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
from lorafleet_cluster.local.processes import RAY, TICK_S, ProcessTree
from lorafleet_cluster.ray_compat import RunningDeployment, running_deployments
from lorafleet_cluster.serve.app import APP_NAME, CLEANUP_S

ANSWER_S = 3


def stop_gateways(
    settings: GatewayConfig,
    processes: ProcessTree,
    is_urgent: Callable[[], bool],
    say: Callable[[str], None],
) -> None:
    """Waits for open work until `is_urgent`, then cuts what is left."""
    # Unless it is asked for, since a local fleet seldom has a load balancer to tell.
    notice_s = settings.notice_s if "notice_s" in settings.model_fields_set else 0
    deadline = time.monotonic() + notice_s + settings.drain_s
    failures: list[object] = []

    def may_wait() -> bool:
        return time.monotonic() < deadline and not is_urgent() and not processes.gone()

    def stop() -> None:
        try:
            failures.extend(_drain_and_stop(notice_s, may_wait))
        except Exception as error:
            failures.append(error)

    logging.disable()  # a new handle probes in the background, and complains as the cluster ends
    thread = threading.Thread(target=stop, daemon=True)  # Serve waits for ever if Ray has died
    thread.start()
    while thread.is_alive() and may_wait():
        thread.join(TICK_S)
    last_call = time.monotonic() + ANSWER_S + CLEANUP_S
    while thread.is_alive() and time.monotonic() < last_call and not processes.gone() & RAY:
        thread.join(TICK_S)
    if thread.is_alive() or failures:
        cause = repr(failures[0]) if failures else "Ray gave no answer."
        say(f"The last second's usage may be lost: {cause}")


def _drain_and_stop(notice_s: float, may_wait: Callable[[], bool]) -> list[Exception]:
    """Returns the errors of gateways that did not stop in good order."""
    if notice_s and may_wait():
        with suppress(TimeoutError):
            _ask_gateways("fail_readiness", ANSWER_S)
        until = time.monotonic() + notice_s
        while time.monotonic() < until and may_wait():
            time.sleep(TICK_S)
    while may_wait():
        with suppress(TimeoutError):
            answers = _ask_gateways("drain", ANSWER_S)
            # One that has died has no work left. One that hangs is soon killed by Serve.
            if not any(each is False or isinstance(each, TimeoutError) for each in answers):
                break
    return [each for each in _ask_gateways("stop", CLEANUP_S) if isinstance(each, Exception)]


def _ask_gateways(method: str, timeout_s: float) -> list[Any]:
    if (
        not running_deployments(APP_NAME).get("gateway", RunningDeployment()).running
    ):  # Serve would wait for one
        return []
    asked = serve.get_app_handle(APP_NAME).broadcast(method)
    return asked.results(timeout_s=timeout_s, return_exceptions=True)
