"""Runs the workloads on a user's own fleet, with the adapters that it has. It changes nothing."""

import asyncio
import os
import secrets
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path

from lorafleet._endpoint import DEFAULT_ADDRESS, Endpoint, find_endpoint
from lorafleet.client import Client
from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.bench.client import BenchClient
from lorafleet_cluster.bench.metrics import RunMetrics
from lorafleet_cluster.bench.workloads import (
    WORKLOADS,
    BenchRequest,
    BenchWorkload,
    select_workloads,
)

TOKEN_IDS = range(32, 96)  # every vocabulary has these

Say = Callable[[str], None]


def find_target(url: str | None, base: str | None, names: Sequence[str]) -> BenchClient:
    with Client() as client:
        bases = [each.id for each in client.bases()]
        adapters = [client.model(name).get() for name in names] if names else client.adapters()
        base_of = {each.name: each.current.base for each in adapters if each.current}
    if idle := [name for name in names if name not in base_of]:
        raise InvalidRequestError(f"Name only adapters that have a promoted version: {idle[0]}.")
    choices = bases if base or not names else sorted(set(base_of.values()))
    if base not in choices and (base or len(choices) != 1):
        raise InvalidRequestError(f"Choose one base with --base: {', '.join(choices)}.")
    base = base or choices[0]
    if strangers := [name for name in names if base_of[name] != base]:
        raise InvalidRequestError(f"{strangers[0]} is not an adapter of {base}. Leave it out.")

    endpoint = find_endpoint(None, None)
    host = endpoint.address.rpartition(":")[0]
    url = url or default_url(endpoint)
    if endpoint.credentials and not url.startswith("https:"):
        raise InvalidRequestError("LORAFLEET_TLS is set, so --url must start with https.")
    own = [name for name in base_of if base_of[name] == base]
    target = BenchClient(url, base, own, endpoint.key, _trust())
    if target.host != host.strip("[]").lower() and "LORAFLEET_API_KEY" not in os.environ:
        raise InvalidRequestError(
            f"The local fleet's key goes only to {host}. Use that in --url, or set "
            "LORAFLEET_API_KEY."
        )
    return target


def choose_workloads(names: Sequence[str], target: BenchClient, say: Say) -> list[BenchWorkload]:
    wanted = select_workloads(names) or [w for w in WORKLOADS.values() if w.group != "sweep"]
    count = len(target.adapters)
    if short := [w for w in wanted if w.num_adapters > count]:
        needs = ", ".join(f"{w.name} needs {w.num_adapters:,}" for w in short)
        cause = f"Too few adapters of {target.base} ({count}): {needs}."
        if names:
            raise InvalidRequestError(f"{cause} Push more, or choose another --workload.")
        say(f"{cause} Those are left out.")
    return [w for w in wanted if w not in short]


def measure(
    target: BenchClient, workloads: Sequence[BenchWorkload], runs: int, say: Say
) -> dict[str, list[RunMetrics]]:
    """Workloads take turns, so that a slow minute falls on all of them."""
    asyncio.run(warm_up(target, workloads))
    results: dict[str, list[RunMetrics]] = {workload.name: [] for workload in workloads}
    for run in range(runs):
        for workload in workloads:
            say(f"Run {run + 1} of {runs}: {workload.title}")
            asks = workload.asks(secrets.token_hex(), TOKEN_IDS)  # no prefix cache has seen them
            answers = asyncio.run(target.run(asks, workload.concurrency))
            results[workload.name].append(RunMetrics.of(answers))
    return results


async def warm_up(target: BenchClient, workloads: Sequence[BenchWorkload]) -> None:
    """Loads the adapters, except the sweep's, whose loads are part of what it measures."""
    count = max((w.num_adapters for w in workloads if w.group != "sweep"), default=0)
    asks = [BenchRequest(adapter, list(TOKEN_IDS[:4]), 2) for adapter in [None, *range(count)]]
    await target.run(asks, min(w.concurrency for w in workloads))


def default_url(endpoint: Endpoint) -> str:
    """Only for a fleet on the usual ports. Else the key would go to whatever has this one."""
    host, _, port = endpoint.address.rpartition(":")
    scheme = "https" if endpoint.credentials else "http"
    if not DEFAULT_ADDRESS.endswith(f":{port}"):
        raise InvalidRequestError(
            f"This fleet is not on the usual ports. Give --url, as in {scheme}://{host}:PORT/v1."
        )
    return f"{scheme}://{host}:8080/v1"


def _trust() -> ssl.SSLContext | None:
    setting = os.environ.get("LORAFLEET_TLS", "")
    if setting.lower() in ("", "true", "false"):
        return None
    return ssl.create_default_context(cafile=Path(setting).expanduser())
