"""`lorafleet bench`: measures a user's own fleet with the adapters it has. It changes nothing."""

import asyncio
import secrets
import sys
from collections.abc import Sequence

from lorafleet._http_endpoint import find_http_endpoint
from lorafleet.cli.output import echo, show_table
from lorafleet.client import Client
from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.bench.client import BenchClient
from lorafleet_cluster.bench.metrics import HEADINGS, RunMetrics, table_cells
from lorafleet_cluster.bench.workloads import (
    WORKLOADS,
    BenchRequest,
    BenchWorkload,
    select_workloads,
)

TOKEN_IDS = range(32, 96)  # every vocabulary has these


def run(
    url: str | None,
    base: str | None,
    adapters: Sequence[str],
    workload_names: Sequence[str],
    runs: int,
    as_json: bool,
) -> None:
    """Measure the workloads, and print a table. Progress goes to stderr."""
    target = find_target(url, base, adapters)
    workloads = choose_workloads(workload_names, target)
    results = measure(target, workloads, runs)
    rows = ([w.title, *table_cells(results[w.name])] for w in workloads)
    show_table(results, as_json, ["Work", *HEADINGS], rows, "")


def find_target(url: str | None, base: str | None, names: Sequence[str]) -> BenchClient:
    """Return a client for the fleet, with the named adapters or else all those of one base."""
    with Client() as client:
        bases = [each.id for each in client.bases()]
        adapters = [client.model(name).get() for name in names] if names else client.adapters()
        base_of = {each.name: each.current.base for each in adapters if each.current}
    if unpromoted := [name for name in names if name not in base_of]:
        raise InvalidRequestError(
            f"Name only adapters that have a promoted version: {unpromoted[0]}."
        )
    choices = bases if base or not names else sorted(set(base_of.values()))
    if base not in choices and (base or len(choices) != 1):
        raise InvalidRequestError(f"Choose one base with --base: {', '.join(choices)}.")
    base = base or choices[0]
    if of_other_bases := [name for name in names if base_of[name] != base]:
        raise InvalidRequestError(f"{of_other_bases[0]} is not an adapter of {base}. Leave it out.")

    endpoint = find_http_endpoint(url)
    own = [name for name in base_of if base_of[name] == base]
    return BenchClient(endpoint.url, base, own, endpoint.key, endpoint.ssl_context)


def choose_workloads(names: Sequence[str], target: BenchClient) -> list[BenchWorkload]:
    """Return the named workloads, or by default those that there are enough adapters for."""
    wanted = select_workloads(names) or [w for w in WORKLOADS.values() if w.group != "sweep"]
    count = len(target.adapters)
    if short := [w for w in wanted if w.num_adapters > count]:
        needs = ", ".join(f"{w.name} needs {w.num_adapters:,}" for w in short)
        cause = f"Too few adapters of {target.base} ({count}): {needs}."
        if names:
            raise InvalidRequestError(f"{cause} Push more, or choose another --workload.")
        echo(f"{cause} Those are left out.", file=sys.stderr)
    return [w for w in wanted if w not in short]


def measure(
    target: BenchClient, workloads: Sequence[BenchWorkload], runs: int
) -> dict[str, list[RunMetrics]]:
    """Run each workload `runs` times. They take turns, so that a slow minute affects them all."""
    asyncio.run(warm_up(target, workloads))
    results: dict[str, list[RunMetrics]] = {workload.name: [] for workload in workloads}
    for number in range(1, runs + 1):
        for workload in workloads:
            echo(f"Run {number} of {runs}: {workload.title}", file=sys.stderr)
            requests = workload.requests(secrets.token_hex(), TOKEN_IDS)  # never cached
            answers = asyncio.run(target.run(requests, workload.concurrency))
            results[workload.name].append(RunMetrics.of(answers))
    return results


async def warm_up(target: BenchClient, workloads: Sequence[BenchWorkload]) -> None:
    """Load the adapters, except the sweep's, whose loads are part of what it measures."""
    count = max((w.num_adapters for w in workloads if w.group != "sweep"), default=0)
    requests = [BenchRequest(adapter, list(TOKEN_IDS[:4]), 2) for adapter in [None, *range(count)]]
    await target.run(requests, min(w.concurrency for w in workloads))
